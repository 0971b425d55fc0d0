"""Where a module's experts live. :class:`ep_ops.parallel.ExpertParallel` replaces the default."""

import contextlib

import torch
from torch import Tensor, nn

from ep_ops._distributed.deferred import AnyPlan
from ep_ops._experts import Parameters
from ep_ops._grad_into import GradInto
from ep_ops._planning import make_plan
from ep_ops._weights import writes
from ep_ops.meta.checks import BadId


class Layout:
    """The default layout, in which this rank holds every expert, in order."""

    def make_plan(self, topk_ids: Tensor, num_experts: int) -> AnyPlan:
        """The plan, perhaps deferred, of one forward pass."""
        return make_plan(topk_ids, num_experts)

    def explained(self, error: BadId) -> BadId:
        """``error``, reworded to give the caller's number of experts if the plan counts replicas too."""
        return error

    def operands(self, given: Parameters, into: GradInto | None, plan: AnyPlan) -> tuple[Parameters, GradInto | None]:
        """Both, for one forward pass. A sharded layout scales the gradients, and sums them over replicas."""
        return given, into

    def replicated(self, experts: nn.Module, plan: AnyPlan) -> contextlib.AbstractContextManager[None]:
        """A context in which the gradients of an activation's parameters are summed over the ranks that hold them."""
        return contextlib.nullcontext()

    def watch(self, result: Tensor, *operands: Tensor | None) -> None:
        """Make the backward pass of ``result`` raise if an operand is written to, or the experts move, before it."""
        writes.watch_dtensors(result, *operands)

    def expert_of_slot(self) -> list[int] | None:
        """The expert at each index of the parameters, -1 for an empty slot. None if that is the index itself."""
        return None

    def placed(self, name: str, like: Tensor, weight: Tensor) -> Tensor:
        """Zeros for a new parameter ``name``, shaped as the meta tensor ``like``, and placed to go with ``weight``."""
        return torch.zeros_like(like, device=weight.device)
