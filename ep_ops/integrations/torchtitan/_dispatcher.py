"""The token dispatcher, for torchtitan 0.3 and 0.4."""

import dataclasses
from collections.abc import Callable

import spmd_types as spmd
import torch
from torch import Tensor
from torchtitan.config import Configurable
from torchtitan.config.override import derive

from ep_ops._distributed.deferred import AnyPlan, Options
from ep_ops._distributed.planning import complete_plan, defer_plan, set_up_layer
from ep_ops._plan import Plan
from ep_ops._planning import make_plan
from ep_ops._tokens import combine, dispatch
from ep_ops.integrations._require import require
from ep_ops.lowering.transport import check_transport
from ep_ops.meta import checks, sizes

# 0.4 rebuilt the MoE layer, and its trainer needs torch 2.15; with an older torch people run 0.3.
IS_V04 = require("torchtitan", (0, 3)) >= (0, 4)
if IS_V04:
    import torch_remat as remat
    from torchtitan.models.common.moe.token_dispatcher import BaseEPTokenDispatcher
else:
    from torchtitan.models.common.token_dispatcher import BaseEPTokenDispatcher

# Fields of torchtitan's dispatchers that only describe their buffers, and those that ask for static shapes.
_BUFFER_FIELDS = ("hidden_dim", "num_max_tokens_per_rank", "dtype", "device")
_STATIC_FIELDS = ("non_blocking_capacity_factor", "cudagraphable", "cuda_graph_compatible")
_EXCHANGE_FIELDS = ("capacity_factor", "max_tokens", "transport", "chunks", "ranks_per_node")
_WHY_NO_CHUNKS = "only the override `experts` on torchtitan 0.4 runs that, and these experts take dispatched rows"


class TokenDispatcher(BaseEPTokenDispatcher):
    """Sends a token once to each rank that it chose. In 0.4 its remat regions are ``dispatch`` and ``combine``.

    ``Config`` has ``pad_multiple``, which is ``align``, and ``ExpertParallel``'s ``capacity_factor``, ``max_tokens``,
    ``transport``, ``ranks_per_node`` and, for 0.4's :func:`experts`, ``chunks``.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        """``pad_multiple`` is :func:`ep_ops.make_plan`'s ``align``; the others are as in ``ExpertParallel``."""

        pad_multiple: int | None = None
        capacity_factor: float | None = None
        max_tokens: int | None = None
        transport: str = "auto"
        chunks: int = 1
        ranks_per_node: int | None = None

        def __post_init__(self) -> None:
            if self.pad_multiple is not None:
                checks.integer("pad_multiple", self.pad_multiple, 1, sizes.MAX_ALIGN)
            checks.capacity(self.capacity_factor, self.max_tokens, has_group=True)
            check_transport(self.transport)
            checks.levels(self.chunks, self.ranks_per_node)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        align = config.pad_multiple or 1
        exchange = {name: getattr(config, name) for name in _EXCHANGE_FIELDS}
        # torchao's quantized GEMMs, for which torchtitan pads, need every group to have rows.
        self._options = Options(self.num_experts, align, pad_empty=align > 1, **exchange)
        self._layer: Tensor | None = None

    def init_buffer(self) -> None:
        """torchtitan calls this on every rank, once the experts' mesh is known."""
        mesh = self.ep_mesh
        self._layer = None if mesh is None else set_up_layer(mesh, self._options.ranks_per_node)

    def dispatch(
        self, x_TD: Tensor, topk_scores_TK: Tensor, topk_expert_ids_TK: Tensor, num_local_tokens_per_expert_E: Tensor
    ) -> tuple[Tensor, Tensor, tuple[Plan, Tensor]]:
        """The rows, each local expert's count with its padding, and the metadata for :meth:`combine`."""
        plan = complete_plan(self._make_plan(topk_expert_ids_TK), _WHY_NO_CHUNKS)
        counts = torch.diff(plan.offsets, prepend=plan.offsets.new_zeros(1)).long()
        return remat_region(self, "dispatch", dispatch)(x_TD, plan), counts, (plan, topk_scores_TK)

    def combine(self, routed_output_RD: Tensor, metadata: tuple[Plan, Tensor], x_TD: Tensor) -> Tensor:
        """Each token's weighted sum, back on its own rank."""
        return remat_region(self, "combine", combine)(routed_output_RD, *metadata).to(x_TD.dtype)

    def _make_plan(self, topk_ids: Tensor) -> AnyPlan:
        """The plan of a microbatch. Across ranks it is deferred."""
        if IS_V04:
            remat.recompute_needs_tensor(topk_ids)  # a region returns only tensors, so a plan is made outside any
        if spmd.is_type_checking():
            raise NotImplementedError(
                "debug.spmd_typechecking is on, but ep_ops' ops have no SPMD types. Turn it off, or check the model "
                "without the override."
            )
        options = self._options
        if self.ep_mesh is not None:
            return defer_plan(topk_ids, self.ep_mesh, options, self._layer)
        factor, max_tokens = options.capacity_factor, options.max_tokens
        plan = make_plan(
            topk_ids, options.num_experts, align=options.align, pad_empty=options.pad_empty, max_tokens=max_tokens
        )
        if factor is None or max_tokens is None:
            return plan
        # One rank has static shapes without bounded mode, so the two differ only where that mode would drop routes.
        tokens, top_k = topk_ids.shape
        if tokens * top_k > (capacity := sizes.route_capacity(factor, max_tokens, top_k, 1)):
            raise ValueError(
                f"capacity_factor={factor} and max_tokens={max_tokens} allow {capacity} routes, but the batch has "
                f"{tokens * top_k}, and with EP = 1 none can be dropped. Raise them, or leave both out."
            )
        return plan


def remat_region(module: Configurable, name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """``function`` as a region that activation checkpointing can save. Only torchtitan 0.4 has regions."""
    if not IS_V04:
        return function
    return remat.region(function, module.remat_region_name(name), recompute=module.remat_should_recompute(name))


def replace_dispatcher(old: Configurable.Config, options: dict[str, object]) -> TokenDispatcher.Config:
    """The config of a :class:`TokenDispatcher` that stands in for the dispatcher config ``old``."""
    if issubclass(old._owner, TokenDispatcher):
        return derive(old, type(old), **options)
    if old._owner.__module__ != BaseEPTokenDispatcher.__module__:
        raise ValueError(
            f"token_dispatcher is a {old._owner.__name__}, whose code this override would discard. Derive it from "
            "ep_ops.integrations.torchtitan.TokenDispatcher, or use one of torchtitan's own dispatchers."
        )
    # derive carries the shared fields over, such as a quantization converter's pad_multiple, and drops the others.
    new = derive(old, TokenDispatcher.Config, **options)
    for field in dataclasses.fields(old):
        name, value = field.name, getattr(old, field.name)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if hasattr(new, name) or name in _BUFFER_FIELDS or value == default:
            continue
        if name not in _STATIC_FIELDS:
            remedy = "Leave it at its default, or run without the override."
        elif new.capacity_factor is None:
            remedy = "For static shapes, give the override capacity_factor and max_tokens."
        else:
            continue
        raise ValueError(f"token_dispatcher has {name}={value!r}, which this override would discard. {remedy}")
    return new
