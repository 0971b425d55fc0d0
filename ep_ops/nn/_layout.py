"""Where a module's experts live. :class:`ep_ops.parallel.ExpertParallel` replaces the default."""

import contextlib

import torch
from torch import Tensor, nn

from ep_ops._plan import PlanBase
from ep_ops._planning import make_plan
from ep_ops._weights import writes
from ep_ops.meta.checks import BadId


class Layout:
    """Every expert on this rank."""

    def make_plan(self, experts: object, topk_ids: Tensor, num_experts: int) -> PlanBase:
        """The plan, perhaps deferred, of one forward pass of the module ``experts``."""
        return make_plan(topk_ids, num_experts)

    def explained(self, error: BadId) -> BadId:
        """The plan's ``error``, in terms of the experts that the caller knows."""
        return error

    def operand(self, experts: object, parameter: Tensor, plan: PlanBase) -> Tensor:
        """A parameter as the layer uses it, with whatever its gradient needs on the way back."""
        return parameter

    def replicated(self, experts: nn.Module, plan: PlanBase) -> contextlib.AbstractContextManager[None]:
        """A context that does the same for the parameters that every rank holds: those of an activation module."""
        return contextlib.nullcontext()

    def watch(self, result: Tensor, *operands: Tensor | None) -> None:
        """Have the backward pass of ``result`` fail if what it relies on changes before then."""
        writes.watch_dtensors(result, *operands)

    def expert_of_slot(self) -> list[int] | None:
        """The expert at each index of the parameters, -1 for an empty slot. None if that is the index itself."""
        return None

    def placed(self, name: str, like: Tensor, weight: Tensor) -> Tensor:
        """Zeros for a new parameter ``name``, shaped as the meta tensor ``like``, and placed to go with ``weight``."""
        return torch.zeros_like(like, device=weight.device)
