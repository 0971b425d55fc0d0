"""A router and its experts."""

from typing import Any

import torch
from torch import Tensor, nn

from ep_ops._exchange import is_dtensor
from ep_ops._moe import ActivationLike
from ep_ops.nn._experts import Experts
from ep_ops.nn._router import Router


class MoE(nn.Module):
    """A Mixture-of-Experts layer, ``[..., D] -> [..., D]``, with ``.router`` and ``.experts``.

    ``activation``, ``bias`` and ``recompute`` go to :class:`Experts`, and any other option to :class:`Router`.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationLike = "swiglu",
        bias: bool = False,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **router_options: Any,
    ) -> None:
        super().__init__()
        self.router = Router(dim, num_experts, top_k, device=device, dtype=dtype, **router_options)
        self.experts = Experts(
            num_experts,
            dim,
            hidden_dim,
            activation=activation,
            bias=bias,
            recompute=recompute,
            device=device,
            dtype=dtype,
        )

    def forward(self, x: Tensor, *, return_routing: bool = False) -> Any:
        """With ``return_routing`` the result is ``(y, routing)``; add ``routing.aux_loss`` to the training loss."""
        routing = self.router(x)
        if is_dtensor(x):
            from ep_ops import _dtensor

            flat = self.experts(*[_dtensor.flat_tokens(value) for value in (x, routing.topk_ids, routing.topk_weights)])
            y = _dtensor.like_tokens(flat.to_local().view(x.to_local().shape), x)  # type: ignore[attr-defined]
        else:
            flat = self.experts(*[value.reshape(-1, value.shape[-1]) for value in (x, *routing[:2])])
            y = flat.view(x.shape)
        return (y, routing) if return_routing else y
