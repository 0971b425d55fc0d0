"""Chooses each token's experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep_ops import _replicas
from ep_ops._exchange import is_dtensor
from ep_ops.meta import checks, sizes


class Routing(NamedTuple):
    """A router's decision. The first two keep the tokens' leading dimensions."""

    topk_ids: Tensor  # [..., K]
    topk_weights: Tensor  # [..., K], fp32
    aux_loss: Tensor  # [], to add to the training loss


class Router(nn.Module):
    """Softmax top-k routing, in fp32.

    Args:
        renormalize: make each token's weights sum to 1.
        balance_loss: the factor of the balance loss, which is 1 when all experts get the same load.
        per_sequence: balance each sequence of ``x [..., S, D]`` on its own, rather than the batch as a whole.
    """

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool = True,
        balance_loss: float = 0.01,
        per_sequence: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.integer("num_experts", num_experts, 1, sizes.MAX_EXPERTS)
        checks.integer("top_k", top_k, 1, min(num_experts, sizes.MAX_TOP_K))
        self.dim, self.num_experts, self.top_k = dim, num_experts, top_k
        self.renormalize, self.balance_loss, self.per_sequence = renormalize, balance_loss, per_sequence
        self.weight = nn.Parameter(torch.empty(num_experts, dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(self.dim, 1) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Routing:
        checks.size("x", x.shape[-1], "features", self.dim, "the router's dim is")
        if not is_dtensor(x):
            return self._route(x, self.weight, ())
        from ep_ops import _dtensor

        over = _dtensor.token_groups(x)
        weight = _dtensor.whole_parameter("The router's weight", self.weight, over)
        ids, weights, loss = self._route(x.to_local(), weight, over)  # type: ignore[attr-defined]
        return Routing(_dtensor.like_tokens(ids, x), _dtensor.like_tokens(weights, x), loss)

    def _route(self, x: Tensor, weight: Tensor, over: tuple[str, ...]) -> Routing:
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(x.float(), weight.float()).softmax(-1)
        weights, ids = scores.topk(self.top_k, -1)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        dims = -2 if self.per_sequence else tuple(range(x.dim() - 1))
        load = _replicas.sum_parts(torch.zeros_like(scores).scatter(-1, ids, 1.0).sum(dims), over)
        mass = _replicas.sum_parts(scores.sum(dims), over)
        routes = load.sum(-1).clamp(min=1)
        balance = (load * mass).sum(-1) * (self.num_experts * self.top_k) / routes.square()
        return Routing(ids, weights, self.balance_loss * balance.sum() / max(balance.numel(), 1))
