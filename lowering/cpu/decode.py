"""The expert layer when each expert has a few rows at most, as in decoding.

Each weight that streams past evicts the interpreter from the cache, which makes every small op slow. So here all the
experts share each step but the products.
"""

import torch
from torch import Tensor

from ep_ops.lowering.reference.activation import activate
from ep_ops.meta.activation import Activation


def few_rows_forward(
    x: Tensor,
    weights: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    counts: Tensor,
    route_of_row: Tensor,
    curve: Activation,
    keep_pre: bool,
) -> tuple[Tensor, Tensor]:
    """``moe_forward``, for a plan with at least one real row."""
    w_in, w_out, b_in, b_out = parameters
    busy = {expert: count for expert, count in enumerate(counts.tolist()) if count}
    real = slice(None) if sum(busy.values()) == route_of_row.shape[0] else route_of_row >= 0
    routes = route_of_row[real].long()
    tokens, scale = routes // weights.shape[1], weights.take(routes).float()[:, None]
    pre = _product(x.index_select(0, tokens), w_in, busy)
    if b_in is not None:
        pre.add_(b_in.repeat_interleave(counts, 0))
    out = _product(activate(pre.float(), curve).mul_(scale).to(x.dtype), w_out, busy).float()
    if b_out is not None:
        out.addcmul_(scale, b_out.repeat_interleave(counts, 0))
    kept = x.new_zeros((route_of_row.shape[0], w_in.shape[1]) if keep_pre else (0,))
    if keep_pre:
        kept[real] = pre
    return out.new_zeros(x.shape).index_add_(0, tokens, out).to(x.dtype), kept


def _product(rows: Tensor, weight: Tensor, busy: dict[int, int]) -> Tensor:
    out, weight, heights = rows.new_empty(rows.shape[0], weight.shape[1]), weight.mT, list(busy.values())
    matrices = [weight[expert] for expert in busy]  # all the views first, so that nothing runs between two products
    for a, b, c in zip(rows.split_with_sizes(heights), matrices, out.split_with_sizes(heights), strict=True):
        torch.mm(a, b, out=c)
    return out
