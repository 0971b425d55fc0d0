"""The layout of experts that are divided over a mesh."""

import dataclasses
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ep_ops._distributed import collectives, dtensor
from ep_ops._distributed.deferred import AnyPlan, Options
from ep_ops._distributed.planning import defer_plan
from ep_ops._experts import Parameters
from ep_ops._grad_into import GradInto
from ep_ops._ops.collectives import sum_replicas
from ep_ops._ops.transforms import one_rank_only
from ep_ops._weights import writes
from ep_ops.lowering.placement import Order, digest, shard_range
from ep_ops.lowering.torch_private import patches
from ep_ops.meta import checks
from ep_ops.meta.sharding import HIDDEN_DIM
from ep_ops.nn._layout import Layout
from ep_ops.parallel._placement import ExpertPlacement, assign, lookup_table

# The layouts that are, or have been, out of expert order. Optimizers and clipping are given only parameters, and look
# up their layouts here.
_REORDERED: "weakref.WeakValueDictionary[int, Sharded]" = weakref.WeakValueDictionary()
_MOVED = "The experts have moved since this forward pass. Call place_experts and rebalance between steps."


@dataclasses.dataclass(eq=False)
class Sharded(Layout):
    """Rank r of ``mesh`` holds the experts ``placement.slots[r]``.

    A forward pass sees the placement only through tensors of fixed shape, so a new one recompiles nothing. "Logical
    order" is expert order: that of a ``Shard(0)`` tensor whose index i is expert i. Pickles store these attributes.
    """

    mesh: DeviceMesh
    capacity_factor: float | None
    max_tokens: int | None
    transport: str
    grad_reduce: str
    placement: ExpertPlacement
    # The module's own table, which shows replaced parameters. A reference to the module would make a cycle.
    module_parameters: Mapping[str, Tensor | None]
    chunks: int = 1
    ranks_per_node: int | None = None
    layer: Tensor | None = None

    def __post_init__(self) -> None:
        self.num_experts, self.num_slots = self.placement.num_experts, self.placement.num_slots
        self.rank = self.mesh.get_local_rank()
        self.first_order = self.placement.slots
        ranks = self.mesh.size()
        self.logical_order = tuple(tuple(shard_range(self.num_experts, ranks, rank)) for rank in range(ranks))
        self._stored: dict[str, DTensor] = {}
        self.mesh_dims = self.parameters()["w_in"].device_mesh.ndim
        self._make_tensors(self.mesh.device_type)

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._make_tensors(self.table.device)

    def _make_tensors(self, device: torch.device | str) -> None:
        """The placement as tensors. They are not buffers, which ``to_empty`` would erase and DDP would broadcast."""
        with torch.inference_mode(False):  # a later move writes to them
            self.table: Tensor = lookup_table(self.placement).to(device)
            self.order = torch.tensor(self.placement.slots, device="cpu")
            self.digest = self.table.new_full((), digest(self.placement.slots), dtype=torch.int64)
        self.note_order(self.placement.slots)

    @property
    def is_logical(self) -> bool:
        """Whether index i of the parameters is expert i."""
        return self.placement.slots == self.logical_order

    def adopt(self, placement: ExpertPlacement) -> None:
        """Send routes by ``placement`` from now on. The caller moves the weights."""
        self.placement = placement
        self.table.copy_(lookup_table(placement))
        self.order.copy_(torch.tensor(placement.slots, device="cpu"))
        self.digest.fill_(digest(placement.slots))
        self.note_order(self.placement.slots)

    def parameters(self) -> dict[str, DTensor]:
        """The parameters that an optimizer holds, even while the module has FSDP's gathered ones, on a smaller mesh."""
        for name, new in self.module_parameters.items():
            if isinstance(new, DTensor) and new.device_mesh.ndim >= self._stored.get(name, new).device_mesh.ndim:
                self._stored[name] = new
        self._stored = {name: each for name, each in self._stored.items() if name in self.module_parameters}
        return self._stored

    def expert_of_slot(self) -> list[int]:
        return [expert for experts in self.placement.slots for expert in experts]

    def placed(self, name: str, like: Tensor, weight: Tensor) -> Tensor:
        assert isinstance(weight, DTensor)
        along_hidden = Shard(HIDDEN_DIM[name]) if name in HIDDEN_DIM else Replicate()
        placements = [each if each.is_shard(0) else along_hidden for each in weight.placements]
        shard = distribute_tensor(like, weight.device_mesh, placements, src_data_rank=None).to_local()
        zeros = torch.zeros_like(shard, device=weight.device)
        return DTensor.from_local(zeros, weight.device_mesh, placements, shape=like.shape, stride=like.stride())

    def make_plan(self, topk_ids: Tensor, num_experts: int) -> AnyPlan:
        one_rank_only()
        checks.integral("topk_ids", topk_ids, "T, K")
        if isinstance(topk_ids, DTensor):
            # Ranks that hold the same tokens must send each to the same replica.
            local, _, exchanged, _ = dtensor.local_ids(topk_ids, self.mesh)
            slots = dtensor.like_tokens(self._assign(local, self.rank if exchanged else 0), topk_ids)
        else:
            slots = self._assign(topk_ids, self.rank)
        options = Options(
            self.num_slots,
            capacity_factor=self.capacity_factor,
            max_tokens=self.max_tokens,
            transport=self.transport,
            ranks_per_node=self.ranks_per_node,
            chunks=self.chunks,
        )
        return defer_plan(slots, self.mesh, options, self.layer)

    def explained(self, error: checks.BadId) -> checks.BadId:
        if self.num_slots == self.num_experts:
            return error
        return checks.BadId(f"On some rank, {checks.bad_id_message(self.num_experts)}.")

    def operands(self, given: Parameters, into: GradInto | None, plan: AnyPlan) -> tuple[Parameters, GradInto | None]:
        if plan._ranks == 1:
            return given, into
        # The gradient is scaled here, not by FSDP's divide factor, so that it is right with or without FSDP.
        factor = dtensor.mean_factor(plan) if self.grad_reduce == "mean" else 1.0
        named = given._asdict()
        if into is not None and self.num_slots != self.num_experts:
            named, into = {name: into.after_autograd(name, each) for name, each in named.items()}, None
        for name, each in named.items():
            if each is not None and each.requires_grad and (into is None or name not in into.buffers):
                named[name] = self._reduced(each, plan, factor)
        return Parameters(**named), None if into is None else GradInto(into.buffers, factor)

    def _reduced(self, parameter: Tensor, plan: AnyPlan, factor: float) -> Tensor:
        if self.num_slots == self.num_experts:
            return collectives.scale_gradient(parameter, factor)
        assert isinstance(parameter, DTensor)
        arguments = self.order, factor, plan._group, plan._layer, self.digest
        local = collectives.on_gradient(parameter.to_local(), sum_replicas, *arguments)
        mesh, placements = parameter.device_mesh, parameter.placements
        return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())

    def replicated(self, experts: nn.Module, plan: AnyPlan) -> AbstractContextManager[None]:
        # If the experts are an FSDP unit, nothing else reduces these gradients over the expert-parallel ranks.
        # Otherwise DDP or an outer unit may, and a mean here leaves the result of that reduction unchanged.
        summed = self.grad_reduce == "sum" and isinstance(experts, FSDPModule)
        return dtensor.summed_over_tokens(experts, plan, 1.0 if summed else dtensor.mean_factor(plan))

    def watch(self, result: Tensor, *operands: Tensor | None) -> None:
        super().watch(result, *operands)
        # Even where backward holds copies of the weights, their gradients would go to the old slots.
        writes.forbid_writes(result, self.order, _MOVED)

    def _assign(self, ids: Tensor, turn: int) -> Tensor:
        # Each rank starts at another replica, so that one-token steps spread too.
        return assign(ids, self.table.to(ids.device), self.num_slots, turn)

    def note_order(self, order: Order) -> None:
        """The parameters or their optimizer's state are in ``order``. Any but the logical one needs our hooks."""
        if order != self.logical_order:
            _REORDERED[id(self)] = self
            writes.watch_optimizers()
            patches.hook_optimizer_state_dicts()


def reordered_layouts() -> list[Sharded]:
    """The layouts that are, or have been, out of logical order."""
    references = _REORDERED.valuerefs()  # a snapshot, because another thread may add one
    return [layout for each in references if (layout := each()) is not None]
