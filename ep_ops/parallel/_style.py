"""``ExpertParallel``: shards a module's experts over a mesh."""

import weakref
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle
from torch.utils.weak import WeakIdKeyDictionary

from ep_ops._distributed.planning import set_up_layer
from ep_ops._weights.operand import is_packed
from ep_ops._weights.packed import PackedTensor
from ep_ops.lowering.torch_private.versions import version
from ep_ops.lowering.transport import check_transport
from ep_ops.meta import checks
from ep_ops.meta.sharding import HIDDEN_DIM
from ep_ops.nn import Experts, MoE, Router
from ep_ops.parallel import _state
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._placement import ExpertPlacement

# parallelize_module gives a style one module at a time, so a later layer that shares a parameter looks it up here. Each
# unsharded parameter leads to the layer that sharded it (weakly), its name there, and its version at that time.
_sharded_by = WeakIdKeyDictionary()
_styles: "weakref.WeakKeyDictionary[Experts, tuple[ExpertParallel, DeviceMesh]]" = weakref.WeakKeyDictionary()


class ExpertParallel(ParallelStyle):
    """A style for ``parallelize_module``: the expert weights of ``Experts`` or ``MoE`` become ``Shard(0)`` DTensors.

    Apply it before ``fully_shard``, and to the same layers in the same order on every rank. Layers that share a weight
    still share it afterwards.

    Args:
        capacity_factor, max_tokens, transport, ranks_per_node: as in :func:`ep_ops.make_plan`.
        grad_reduce: ``"mean"`` or ``"sum"`` of the ranks' losses. Ranks that divide a DTensor have one between them.
        weight_mesh: a 2-D mesh that also shards F, over ranks with the same tokens. Not for packed weights.
        slots_per_rank: space for this many experts a rank, for replicas or an E that W does not divide. Parameters and
            counts are then by slot.
        chunks: up to 64 pieces, whose exchanges and GEMMs overlap.
    """

    def __init__(
        self,
        capacity_factor: float | None = None,
        max_tokens: int | None = None,
        transport: str = "auto",
        grad_reduce: str = "mean",
        *,
        weight_mesh: DeviceMesh | None = None,
        slots_per_rank: int | None = None,
        chunks: int = 1,
        ranks_per_node: int | None = None,
    ) -> None:
        super().__init__()
        checks.capacity(capacity_factor, max_tokens, has_group=True)
        check_transport(transport)
        checks.levels(chunks, ranks_per_node)
        if grad_reduce not in ("mean", "sum"):
            raise ValueError(f"grad_reduce is {grad_reduce!r}; use 'mean' or 'sum'.")
        self.capacity_factor, self.max_tokens, self.transport = capacity_factor, max_tokens, transport
        self.grad_reduce, self.weight_mesh, self.slots_per_rank = grad_reduce, weight_mesh, slots_per_rank
        self.chunks, self.ranks_per_node = chunks, ranks_per_node

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        experts = module.experts if isinstance(module, MoE) else module
        if not isinstance(experts, Experts):
            raise TypeError(f"ExpertParallel applies to ep_ops.nn.Experts or MoE, not to {type(module).__name__}.")
        if _styles.get(experts) == (self, device_mesh):  # a model may use a module twice
            return module
        if any(isinstance(parameter, DTensor) for parameter in experts.parameters(recurse=False)):
            raise ValueError("These experts are already sharded. Apply ExpertParallel once, and before fully_shard.")
        ranks = device_mesh.size()
        checks.levels(self.chunks, self.ranks_per_node, ranks)
        if self.slots_per_rank is None and experts.num_experts % ranks != 0:
            raise ValueError(
                f"num_experts is {experts.num_experts}, which does not divide evenly over {ranks} ranks. "
                f"ExpertParallel(slots_per_rank={-(-experts.num_experts // ranks)}) places them anyway."
            )
        slots = ExpertPlacement.in_order(experts.num_experts, ranks, self.slots_per_rank)
        mesh = device_mesh if self.weight_mesh is None else self.weight_mesh
        wholes = dict(experts.named_parameters(recurse=False, remove_duplicate=False))
        placements = {name: self._placements(name, experts, device_mesh) for name in wholes}
        tied = {name: _tied_shard(name, whole, mesh, placements[name], slots) for name, whole in wholes.items()}
        layer = set_up_layer(device_mesh, self.ranks_per_node)
        for name, whole in wholes.items():
            parameter = tied[name]
            if parameter is None:
                in_slots = _in_slots(whole.detach(), slots)
                shard = distribute_tensor(in_slots, mesh, placements[name], src_data_rank=self.src_data_rank)
                parameter = nn.Parameter(shard, whole.requires_grad)
                _sharded_by[whole] = weakref.ref(experts), name, version(whole)
            experts.register_parameter(name, parameter)
        device = experts.w_in.device
        experts.recv_counts = torch.zeros(slots.num_slots // ranks, ranks, dtype=torch.int64, device=device)
        experts.dropped = torch.zeros((), dtype=torch.int64, device=device)
        experts._repair_buffers()
        experts._weights_changed()
        experts._layout = Sharded(
            device_mesh,
            self.capacity_factor,
            self.max_tokens,
            self.transport,
            self.grad_reduce,
            slots,
            experts._parameters,
            self.chunks,
            self.ranks_per_node,
            layer,
        )
        _styles[experts] = self, device_mesh
        _state.watch_module(experts)
        return module

    def _placements(self, name: str, experts: Experts, mesh: DeviceMesh) -> list[Placement]:
        if self.weight_mesh is None:
            return [Shard(0)]
        names = self.weight_mesh.mesh_dim_names or ()
        own = mesh.mesh_dim_names[0] if mesh.mesh_dim_names else None
        if len(names) != 2 or own not in names:
            raise ValueError(f"weight_mesh has dimensions {names}; it needs two, and one of them must be {own!r}.")
        slices = self.weight_mesh.size() // mesh.size()
        if isinstance(getattr(experts, name), PackedTensor):
            raise ValueError(f"{name} is packed, so it is sharded by expert only. Leave out weight_mesh.")
        if experts.hidden_dim % slices != 0:
            raise ValueError(f"hidden_dim is {experts.hidden_dim}, which does not divide evenly over {slices} ranks.")
        along_hidden = Shard(HIDDEN_DIM[name]) if name in HIDDEN_DIM else Replicate()
        return [Shard(0) if dimension == own else along_hidden for dimension in names]


def _tied_shard(
    name: str, whole: Tensor, mesh: DeviceMesh, placements: list[Placement], slots: ExpertPlacement
) -> nn.Parameter | None:
    """The sharded parameter that already replaces ``whole`` in another layer, or None."""
    layer, its_name, written = _sharded_by.get(whole, (lambda: None, "", 0))
    if (other := layer()) is None or written != version(whole):
        return None
    shard = getattr(other, its_name)
    if (shard.device_mesh, list(shard.placements), other._layout.placement.slots) != (mesh, placements, slots.slots):
        raise ValueError(
            f"{name} is shared with a layer whose experts are placed differently. Give both layers the same mesh, "
            "weight_mesh and slots_per_rank, and shard both before moving any expert."
        )
    return cast(nn.Parameter, shard)


def _in_slots(whole: Tensor, placement: ExpertPlacement) -> Tensor:
    """``[E, ...] -> [slots, ...]`` for a placement that keeps the experts' order. Empty slots are zeros."""
    if placement.num_slots == whole.shape[0]:
        return whole
    ids = torch.tensor(placement.slots, device="cpu").flatten()
    slots = whole.index_select(0, ids.clamp(min=0).to(whole.device))
    for empty in (ids < 0).nonzero().flatten().tolist():
        slots[empty].zero_()
    return slots


def local_state_names(model: nn.Module) -> list[str]:
    """The names of ``model``'s parameters and buffers that DDP must ignore.

    They are those that differ by rank, and experts in torchao's tensors, which DDP cannot broadcast. Pass them to
    ``DistributedDataParallel._set_params_and_buffers_to_ignore_for_model``.
    """
    names = []
    for prefix, module in model.named_modules():
        if isinstance(module, Experts):
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if isinstance(module._layout, Sharded) or (
                    is_packed(parameter) and not isinstance(parameter, PackedTensor)
                ):
                    names.append(name)
            names += [name for name, _ in module.named_buffers(prefix, recurse=False)]
        elif isinstance(module, Router) and module.counts is not None:
            names.append(f"{prefix}.counts" if prefix else "counts")
    return names
