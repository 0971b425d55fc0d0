"""``ep_implementation="ep_ops"``: transformers shards the experts, and this brings them their tokens."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation
from transformers.integrations import moe

from ep_ops._arguments import is_dtensor
from ep_ops._distributed import collectives
from ep_ops._distributed.deferred import AnyPlan, Options
from ep_ops._distributed.planning import complete_plan, defer_plan, set_up_layer
from ep_ops._ops.transforms import one_rank_only
from ep_ops._tokens import combine, dispatch
from ep_ops.integrations.transformers._experts import (
    EXCHANGE,
    expert_of_row,
    replicated_parameters,
    routes,
    run_experts,
)
from ep_ops.integrations.transformers._selection import NAME, InterfaceExperts
from ep_ops.lowering.padding import fill_padding
from ep_ops.lowering.torch_private.compat import reparametrized
from ep_ops.lowering.transport import groups
from ep_ops.meta import checks, sizes

_GATHER, _SPLIT = True, False  # the directions of _Reshard


def has_interface_forward(experts: nn.Module | type[nn.Module]) -> bool:
    """Tells the interface's forward by the module that defines it, because it takes the name of the one it wraps."""
    return getattr(experts.forward, "__globals__", None) is vars(moe)


class ExpertParallel(EPImplementation):
    """A dropless exchange. The ranks of a tensor-parallel group hold one batch, and each sends its part of it."""

    registered: ClassVar[tuple[int, int | None]] = 1, None  # the chunks and ranks_per_node that register() was given

    def __init__(self, experts: InterfaceExperts, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self.experts = experts
        self.chunks, self.ranks_per_node = self.registered
        checks.levels(self.chunks, self.ranks_per_node, ep_mesh.size())
        self._layer = set_up_layer(ep_mesh, self.ranks_per_node)
        vars(experts)[EXCHANGE] = self
        self._has_interface_forward = has_interface_forward(experts)
        self._sharded = [name for name, weight in experts.named_parameters(recurse=False) if is_dtensor(weight)]
        # The module of each parameter that the experts have as they are loaded.
        paths = [path for path, _ in experts.named_parameters(remove_duplicate=False)]
        self._loaded = {path: experts.get_submodule(path.rpartition(".")[0]) for path in paths}

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # This rank's rows give only a part of a replicated parameter's gradient, so backward sums those of all ranks.
        summed = {}
        for path, module, parameter in replicated_parameters(self.experts, self._sharded):
            # FSDP divides by the number of batches, but only for the parameters that the model had when it was loaded.
            scaled = parameter if self._loaded.get(path) is module else self._averaged(parameter)
            summed[path] = collectives.copy_to_groups(scaled, (self.ep_mesh.get_group().group_name,), self._layer)
        with reparametrized(self.experts, summed):
            return self._exchange(hidden_states, top_k_index, top_k_weights)

    def _averaged(self, value: Tensor) -> Tensor:
        """``value``, with its gradient divided by the number of batches that the expert-parallel group holds."""
        return collectives.scale_gradient(value, self.tp_mesh.size() / self.ep_mesh.size())

    def _exchange(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, weights, num_experts = hidden_states, top_k_weights, self.num_local_experts * self.ep_mesh.size()
        ids = routes(top_k_index, num_experts)
        # Other implementations fail on no rows at all, so they get a row of padding for each idle expert.
        options = Options(num_experts, 1, not self.runs_ours(), ranks_per_node=self.ranks_per_node, chunks=self.chunks)
        if self.shares_batch and not torch.is_grad_enabled():
            # Every rank has every token already, so one sum replaces three collectives and a host read. Training does
            # not do this, because each rank would keep a pre-activation that is sized for all ranks' routes.
            return self._run(x, defer_plan(ids, self.ep_mesh, options, self._layer, replicated=True), weights)
        if self.tp_mesh.size() > 1:
            x, ids, weights = self._own_tokens(x, 0), self._own_tokens(ids, -1), self._own_tokens(weights, 0)
        y = self._run(x, defer_plan(ids, self.ep_mesh, options, self._layer), weights)
        if self.tp_mesh.size() == 1:
            return y
        # A clone, because FSDP hooks the result for backward, and a view loses that hook if the model adds to it.
        return _Reshard.apply(y, self.tp_mesh, _GATHER)[: hidden_states.shape[0]].clone()

    def own_experts(self, replicated: Tensor) -> Tensor:
        """This rank's part of a parameter ``[E, ...]`` that every rank holds.

        Every rank gets the gradient of all of it, for the mean of the losses of the ranks that it exchanges with.
        """
        one_rank_only(replicated)
        return self._averaged(_Reshard.apply(replicated, self.ep_mesh, _SPLIT))

    def runs_ours(self) -> bool:
        """False if the user chose other kernels, or the module has a forward of its own."""
        return self._has_interface_forward and self.experts.config._experts_implementation in (NAME, "auto")

    def _run(self, x: Tensor, plan: AnyPlan, weights: Tensor) -> Tensor:
        if self.runs_ours():
            return run_experts(self.experts, x, plan, weights)
        plan = complete_plan(plan, "these experts run other kernels")
        rows = fill_padding(dispatch(x, plan), plan._route_of_row >= 0)
        out = self.experts_forward(rows, expert_of_row(plan)[:, None], rows.new_ones(rows.shape[0], 1))
        return combine(out, plan, weights)

    def _own_tokens(self, value: Tensor, filler: int) -> Tensor:
        """This rank's share of the batch that its tensor-parallel group holds, padded with ``filler``."""
        one_rank_only(value)
        ranks, tokens = self.tp_mesh.size(), value.shape[0]
        padded = F.pad(value, (0, 0, 0, sizes.cdiv(tokens, ranks) * ranks - tokens), value=filler)
        return _Reshard.apply(padded, self.tp_mesh, _SPLIT)


class _Reshard(torch.autograd.Function):
    """Gathers dimension 0 from the ranks of ``mesh``, or takes this rank's part of it. Backward does the opposite."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, mesh: DeviceMesh, gather: bool) -> Tensor:
        ctx.mesh, ctx.gather = mesh, gather
        return _reshard(value, mesh, gather)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _reshard(grad, ctx.mesh, not ctx.gather), None, None


def _reshard(value: Tensor, mesh: DeviceMesh, gather: bool) -> Tensor:
    if gather:
        return groups.functional_collective("all_gather_into_tensor", value, mesh.size(), mesh.get_group().group_name)
    return value.unflatten(0, (mesh.size(), value.shape[0] // mesh.size()))[mesh.get_local_rank()]
