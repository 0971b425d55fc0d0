"""The plan and the expert layer for a few tokens, as in decoding.

Each weight that streams past evicts the interpreter from the cache, which makes every small op slow. So here all the
experts share each step but the products.
"""

import itertools

import torch
from torch import Tensor

from ep_ops.lowering.cpu.products import FEW_ROWS, Scratch, product_dtype, weight_dtype
from ep_ops.lowering.reference import plan
from ep_ops.lowering.reference.activation import activate
from ep_ops.meta.activation import Activation

_FEW_ROUTES = 128  # up to here, Python's lists beat the general sort's three dozen ops
_MOST_ROWS = 256  # all of them are in memory at once
_MOST_16_BIT_ROWS = 1024  # where the processor multiplies in 16 bits, the other steps weigh more
_LARGE_WEIGHT = 2**17  # elements, from which a weight evicts the interpreter


def sort_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    few = 0 < ids.numel() == rows <= _FEW_ROUTES and align == 1 and not pad_empty
    keys = [key for token in ids.tolist() for key in token] if few else []
    if not few or min(keys) < 0 or max(keys) >= groups:
        return plan.sort_routes(ids, groups, align, pad_empty, rows)
    route_of_row = sorted(range(rows), key=keys.__getitem__)
    row_of_route = sorted(range(rows), key=route_of_row.__getitem__)
    counts = [0] * groups
    for key in keys:
        counts[key] += 1
    return (
        torch.tensor(counts, device="cpu"),
        torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device="cpu"),
        torch.tensor(row_of_route, dtype=torch.int32, device="cpu").view(ids.shape),
        torch.tensor(route_of_row, dtype=torch.int32, device="cpu"),
    )


def has_few_rows(counts: list[int], w_in: Tensor) -> bool:
    most = max(counts, default=0)
    limit = _MOST_ROWS if product_dtype(w_in.dtype) == torch.float32 else _MOST_16_BIT_ROWS
    return most > 0 and (most <= FEW_ROWS or (sum(counts) <= limit and w_in[0].numel() >= _LARGE_WEIGHT))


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
    routes, slots = [route for route in route_of_row.tolist() if route >= 0], weights.tolist()
    places = [divmod(route, weights.shape[1]) for route in routes]
    tokens = None if x.shape[0] == 1 else torch.tensor([token for token, _ in places], device="cpu")
    scale = torch.tensor([[slots[token][slot]] for token, slot in places], dtype=torch.float32, device="cpu")
    pre = _product(x.expand(len(routes), -1) if tokens is None else x.index_select(0, tokens), w_in, busy)
    if b_in is not None:
        pre.add_(b_in.repeat_interleave(counts, 0))
    out = _product(activate(pre.float(), curve).mul_(scale).to(x.dtype), w_out, busy).float()
    if b_out is not None:
        out.addcmul_(scale, b_out.repeat_interleave(counts, 0))
    kept = x.new_zeros((route_of_row.shape[0], w_in.shape[1]) if keep_pre else (0,))
    if keep_pre:
        kept[route_of_row >= 0] = pre
    y = out.sum(0, keepdim=True) if tokens is None else out.new_zeros(x.shape).index_add_(0, tokens, out)
    return y.to(x.dtype), kept


def _product(rows: Tensor, weight: Tensor, busy: dict[int, int]) -> Tensor:
    out, heights = rows.new_empty(rows.shape[0], weight.shape[1]), list(busy.values())
    matrices = [weight[expert] for expert in busy]  # all the views first, so that nothing runs between two products
    # With 16-bit instructions, torch's mv is up to twice as slow as its mm of one row.
    by_vector = product_dtype(rows.dtype) == torch.float32 and weight_dtype(1, matrices[0].T) == rows.dtype
    if by_vector and len(busy) == rows.shape[0]:
        for vector, matrix, result in zip(rows.unbind(), matrices, out.unbind(), strict=True):
            torch.mv(matrix, vector, out=result)
        return out
    scratch = Scratch()
    for a, b, c in zip(rows.split_with_sizes(heights), matrices, out.split_with_sizes(heights), strict=True):
        scratch.linear(a, scratch.weight("weight", b.T, a.shape[0]), None, out=c)
    return out
