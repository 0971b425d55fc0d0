"""A router and its experts."""

from typing import Any

import torch
from torch import Tensor, nn

from ep_ops._arguments import is_dtensor
from ep_ops._distributed.shared_parameters import summed_over
from ep_ops._experts import ActivationLike, Function
from ep_ops._moe import OnLocalTokens
from ep_ops._weights import writes
from ep_ops.fp8 import Recipe
from ep_ops.lowering.padding import fill_padding
from ep_ops.lowering.torch_private.compat import has_forward_hooks
from ep_ops.meta import checks, sizes
from ep_ops.nn._experts import Experts
from ep_ops.nn._router import Router, Routing
from ep_ops.nn._shared import SharedExpert
from ep_ops.nn._tokens import flat, local_part, reshaped, without_padding


class MoE(nn.Module):
    """A layer of ``.router``, ``.experts`` and ``.shared``, on ``device`` in ``dtype``.

    Args:
        dim, hidden_dim, num_experts, activation, bias, fp8, recompute, main_grad: go to :class:`Experts`.
        top_k, router_options: go to :class:`Router`.
        shared_hidden_dim: the shared expert's width, ``n * F`` for n of them. It never uses FP8.
        shared_gate: scale it by a learnt sigmoid gate.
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
        fp8: str | Recipe | None = None,
        recompute: bool = False,
        shared_hidden_dim: int = 0,
        shared_gate: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        main_grad: bool = False,
        **router_options: Any,
    ) -> None:
        super().__init__()
        checks.integer("shared_hidden_dim", shared_hidden_dim, 0, sizes.MAX_ROWS)
        if shared_gate and not shared_hidden_dim:
            raise ValueError("shared_gate needs a shared expert. Give shared_hidden_dim too.")
        self.router = Router(dim, num_experts, top_k, device=device, dtype=dtype, **router_options)
        self.experts = Experts(
            num_experts,
            dim,
            hidden_dim,
            activation=activation,
            bias=bias,
            fp8=fp8,
            recompute=recompute,
            device=device,
            dtype=dtype,
            main_grad=main_grad,
        )
        self.shared = None
        if shared_hidden_dim:
            self.shared = SharedExpert(
                dim, shared_hidden_dim, self.experts.activation, bias, shared_gate, device, dtype
            )

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, replay: Tensor | None = None, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """Returns ``y``, shaped like ``x [..., D]``, or with ``return_routing``, ``(y, routing)``.

        ``mask`` and ``replay`` are as in :meth:`Router.forward`; padding gives zeros. For a DTensor,
        ``routing.topk_weights`` is detached.
        """
        router, tokens = self.router, x
        if return_routing or not _is_unread(router, x):
            routing = router(x, mask=mask, replay=replay)
        else:
            tokens = flat(x) if mask is None and replay is None and not router.per_sequence else x
            routing = router(tokens, mask=mask, replay=replay, losses=False)
        mask = None if mask is None else local_part("mask", mask, x)
        per_token = tokens, routing.topk_ids, routing.topk_weights
        if is_dtensor(x):
            from ep_ops._distributed import dtensor

            parts = [dtensor.flat_tokens(value) for value in per_token]  # type: ignore[arg-type]
            local = self.experts(*parts, shared=self._shared_layer(mask, dtensor.token_groups(x))).to_local()
            y = writes.watch_dtensors(dtensor.like_tokens(local.view(x.to_local().shape), x), x)
            # torch cannot compile a DTensor result that wants a gradient and then gets none.
            routing = Routing(**{**routing._asdict(), "topk_weights": routing.topk_weights.detach()})
        else:
            y = reshaped(self.experts(*map(flat, per_token), shared=self._shared_layer(mask, ())), x.shape)
        return (y, routing) if return_routing else y

    def refresh_fp8_cache(self) -> None:
        """As :meth:`Experts.refresh_fp8_cache`."""
        self.experts.refresh_fp8_cache()

    def _shared_layer(self, mask: Tensor | None, over: tuple[str, ...]) -> Function | None:
        """The shared expert, as a function of this rank's tokens. The process groups ``over`` hold the others."""
        shared = self.shared
        if shared is None:
            return None

        def run(tokens: Tensor) -> Tensor:
            filled = tokens if mask is None else fill_padding(tokens, mask.reshape(-1).bool())
            # The routed experts sum the gradients of their own activation.
            with summed_over(None if shared.activation is self.experts.activation else shared.activation, over):
                return without_padding(shared(filled, over), mask)

        return OnLocalTokens(run)


def _is_unread(router: Router, x: Tensor) -> bool:
    """Whether no hook, wrapper or other rank depends on the router's losses. A compiler drops unread ones by itself."""
    plain = type(router) is Router and type(x) is Tensor and x.dim() > 0 and not torch.compiler.is_compiling()
    return plain and router._replicas[0] is None and not has_forward_hooks(router) and "forward" not in vars(router)
