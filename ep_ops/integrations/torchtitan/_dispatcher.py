"""The token dispatcher, as far as torchtitan's releases agree on it."""

import dataclasses
import importlib
from typing import Any

import torch
from torch import Tensor

from ep_ops._plan import Plan
from ep_ops._planning import make_plan
from ep_ops._tokens import combine, dispatch
from ep_ops.integrations._require import require
from ep_ops.lowering.transport import check_transport
from ep_ops.meta import checks, sizes

_PACKAGE = "torchtitan.models.common" + (".moe" if require("torchtitan", (0, 3)) >= (0, 4) else "")
BaseEPTokenDispatcher: Any = importlib.import_module(f"{_PACKAGE}.token_dispatcher").BaseEPTokenDispatcher


class TokenDispatcher(BaseEPTokenDispatcher):
    """Sends each token once to each rank that it chose. With EP = 1 it only sorts."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        """``pad_multiple`` is :func:`ep_ops.make_plan`'s ``align``; the others are its arguments of the same names."""

        pad_multiple: int | None = None
        capacity_factor: float | None = None
        max_tokens: int | None = None
        transport: str = "auto"

        def __post_init__(self) -> None:
            if self.pad_multiple is not None:
                checks.integer("pad_multiple", self.pad_multiple, 1, sizes.MAX_ALIGN)
            checks.capacity(self.capacity_factor, self.max_tokens, has_group=True)
            check_transport(self.transport)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._align = config.pad_multiple or 1
        self._capacity_factor, self._max_tokens = config.capacity_factor, config.max_tokens
        self._transport = config.transport

    def dispatch(
        self, x_TD: Tensor, topk_scores_TK: Tensor, topk_expert_ids_TK: Tensor, num_local_tokens_per_expert_E: Tensor
    ) -> tuple[Tensor, Tensor, tuple[Plan, Tensor]]:
        """The rows, each local expert's count with its padding, and the metadata for :meth:`combine`."""
        plan = self._make_plan(topk_expert_ids_TK)
        counts = torch.diff(plan.offsets, prepend=plan.offsets.new_zeros(1)).long()
        return self._region("dispatch", dispatch)(x_TD, plan), counts, (plan, topk_scores_TK)

    def combine(self, routed_output_RD: Tensor, metadata: tuple[Plan, Tensor], x_TD: Tensor) -> Tensor:
        """Each token's weighted sum, back on its own rank."""
        y: Tensor = self._region("combine", combine)(routed_output_RD, *metadata)
        return y.to(x_TD.dtype)

    def _make_plan(self, topk_ids: Tensor) -> Plan:
        # torchao's quantized GEMMs need every group to have rows, which is why it pads.
        align, mesh = self._align, self.ep_mesh
        if mesh is None:
            return make_plan(topk_ids, self.num_experts, align=align, pad_empty=align > 1)
        return make_plan(
            topk_ids,
            self.num_experts,
            align=align,
            pad_empty=align > 1,
            group=mesh,
            capacity_factor=self._capacity_factor,
            max_tokens=self._max_tokens,
            transport=self._transport,
        )

    def _region(self, name: str, function: Any) -> Any:
        """``function``, as a unit that the release's activation checkpointing can save."""
        return function
