"""``ep_implementation="ep_ops"``: transformers shards the experts, and this brings them their tokens."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation
from transformers.integrations import moe

from ep_ops._arguments import is_dtensor
from ep_ops._distributed.deferred import Options
from ep_ops._distributed.planning import complete_plan, defer_plan, set_up_layer
from ep_ops._ops.transforms import one_rank_only
from ep_ops._plan import PlanBase
from ep_ops._tokens import combine, dispatch
from ep_ops.integrations.transformers._experts import (
    EXCHANGE,
    expert_of_row,
    replicated_parameters,
    routes,
    run_experts,
)
from ep_ops.integrations.transformers._selection import NAME
from ep_ops.lowering.padding import fill_padding
from ep_ops.lowering.transport import groups
from ep_ops.meta import checks, sizes


def has_interface_forward(experts: Any) -> bool:
    """By where it is defined: the interface's forward has the name of the one that it wraps."""
    return getattr(experts.forward, "__globals__", None) is vars(moe)


class ExpertParallel(EPImplementation):
    """A dropless exchange. The ranks of a tensor-parallel group hold one batch, and each sends its part of it."""

    registered: ClassVar[tuple[int, int | None]] = 1, None
    chunks: int = 1
    ranks_per_node: int | None = None

    def __init__(self, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self.experts, (self.chunks, self.ranks_per_node) = experts, self.registered
        checks.levels(self.chunks, self.ranks_per_node, ep_mesh.size())
        self._layer = set_up_layer(ep_mesh, self.ranks_per_node)
        vars(experts)[EXCHANGE] = self
        self._has_interface_forward = has_interface_forward(experts)
        self._sharded = [name for name, weight in experts.named_parameters(recurse=False) if is_dtensor(weight)]
        self._loaded = [(module, name) for module in experts.modules() for name in module._parameters]

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        replicated = replicated_parameters(self.experts, self._sharded)
        try:
            for module, name, parameter in replicated:
                module._parameters[name] = self._own_copy(module, name, parameter)  # type: ignore[assignment]
            return self._exchange(hidden_states, top_k_index, top_k_weights)
        finally:
            for module, name, parameter in replicated:
                module._parameters[name] = parameter

    def _own_copy(self, module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        """This rank's rows give only a part of the gradient, so backward adds up the parts of all ranks."""
        copies = parameter.expand(self.ep_mesh.size(), *parameter.shape)
        # FSDP divides by the number of batches, but it manages only what the model had when it was loaded.
        loaded = any(module is owner and name == known for owner, known in self._loaded)
        return self.own_experts(copies, average=not loaded)[0]

    def _exchange(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, weights, num_experts = hidden_states, top_k_weights, self.num_local_experts * self.ep_mesh.size()
        ids = routes(top_k_index, num_experts)
        # Other implementations fail on no rows at all, so they get a row of padding for each idle expert.
        options = Options(num_experts, 1, not self.runs_ours(), ranks_per_node=self.ranks_per_node, chunks=self.chunks)
        if self.shares_batch and not torch.is_grad_enabled():
            # Every rank has every token already, so one sum replaces three collectives and a host read. Training
            # exchanges all the same: here each rank would keep a pre-activation sized for all ranks' routes.
            return self._run(x, defer_plan(ids, self.ep_mesh, options, self._layer, replicated=True), weights)
        if self.tp_mesh.size() > 1:
            x, ids, weights = self._own_tokens(x, 0), self._own_tokens(ids, -1), self._own_tokens(weights, 0)
        y = self._run(x, defer_plan(ids, self.ep_mesh, options, self._layer), weights)
        if self.tp_mesh.size() == 1:
            return y
        # FSDP hooks the result for backward, and a view would lose that hook when the model adds to it in place.
        joined: Tensor = _Join.apply(y, self.tp_mesh)
        return joined[: hidden_states.shape[0]].clone()

    def own_experts(self, whole: Tensor, average: bool = True) -> Tensor:
        """This rank's part of a parameter ``[E, ...]`` that every rank holds.

        Every rank gets the whole gradient, of the mean or the sum of the losses of the ranks that it exchanges with.
        """
        one_rank_only(whole)
        own: Tensor = _Split.apply(whole, self.ep_mesh, self.tp_mesh.size() / self.ep_mesh.size() if average else 1.0)
        return own

    def runs_ours(self) -> bool:
        """False if the user chose other kernels, or the module has a forward of its own."""
        experts: Any = self.experts
        return self._has_interface_forward and experts.config._experts_implementation in (NAME, "auto")

    def _run(self, x: Tensor, plan: PlanBase, weights: Tensor) -> Tensor:
        if self.runs_ours():
            return run_experts(self.experts, x, plan, weights)
        plan = complete_plan(plan, "these experts run other kernels")
        rows = fill_padding(dispatch(x, plan), plan._route_of_row >= 0)
        out = self.experts_forward(rows, expert_of_row(plan)[:, None], rows.new_ones(rows.shape[0], 1))
        return combine(out, plan, weights)

    def _own_tokens(self, value: Tensor, filler: int) -> Tensor:
        one_rank_only(value)
        ranks, tokens = self.tp_mesh.size(), value.shape[0]
        padded = F.pad(value, (0, 0, 0, sizes.cdiv(tokens, ranks) * ranks - tokens), value=filler)
        own: Tensor = _Split.apply(padded, self.tp_mesh, 1.0)
        return own


def _own_part(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    return whole.unflatten(0, (mesh.size(), whole.shape[0] // mesh.size()))[mesh.get_local_rank()]


def _all_parts(part: Tensor, mesh: DeviceMesh) -> Tensor:
    return groups.functional_collective("all_gather_into_tensor", part, mesh.size(), mesh.get_group().group_name)


class _Split(torch.autograd.Function):
    """This rank's part of a tensor that every rank holds. Every rank gets the whole gradient, times ``factor``."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, mesh: DeviceMesh, factor: float) -> Tensor:
        ctx.mesh, ctx.factor = mesh, factor
        return _own_part(whole, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _all_parts(grad if ctx.factor == 1 else grad * ctx.factor, ctx.mesh), None, None


class _Join(torch.autograd.Function):
    """The inverse of :class:`_Split`."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return _all_parts(part, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _own_part(grad, ctx.mesh), None
