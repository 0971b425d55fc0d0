"""``ExpertParallel``: shards a module's experts over a mesh."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from ep_ops._plan import Plan
from ep_ops._planning import make_plan
from ep_ops.meta import checks
from ep_ops.nn import Experts, MoE
from ep_ops.nn._layout import Layout

_HIDDEN_DIM = {"w_in": 1, "b_in": 1, "w_out": 2}


class ExpertParallel(ParallelStyle):
    """Makes the weights of an ``Experts`` or ``MoE`` module ``Shard(0)`` DTensors, and sends tokens to them.

    Args:
        capacity_factor: with ``max_tokens`` and ``transport``, as in :func:`ep_ops.make_plan`.
        grad_reduce: ``"mean"`` if the ranks are data-parallel: an expert's gradient is that of the mean of their
            losses, as under DDP and FSDP. ``"sum"`` if they split one loss's tokens.
        weight_mesh: also shards F. It is a 2-D mesh: one dimension is the experts', and the ranks along the other
            hold the same tokens and a slice of F each.
    """

    def __init__(
        self,
        capacity_factor: float | None = None,
        max_tokens: int | None = None,
        transport: str = "auto",
        grad_reduce: str = "mean",
        *,
        weight_mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        checks.capacity(capacity_factor, max_tokens, has_group=True)
        checks.transport(transport)
        if grad_reduce not in ("mean", "sum"):
            raise ValueError(f"grad_reduce is {grad_reduce!r}; use 'mean' or 'sum'.")
        self.capacity_factor, self.max_tokens, self.transport = capacity_factor, max_tokens, transport
        self.grad_reduce, self.weight_mesh = grad_reduce, weight_mesh

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        experts = module.experts if isinstance(module, MoE) else module
        if not isinstance(experts, Experts):
            raise TypeError(f"ExpertParallel applies to ep_ops.nn.Experts or MoE, not to {type(module).__name__}.")
        if isinstance(experts.w_in, DTensor):
            raise ValueError("These experts are already sharded. Apply ExpertParallel once, and before fully_shard.")
        ranks = device_mesh.size()
        checks.even_experts(experts.num_experts, ranks)
        placements = {
            name: self._placements(name, experts, device_mesh) for name, _ in experts.named_parameters(recurse=False)
        }
        for name, placement in placements.items():
            whole = getattr(experts, name)
            mesh = device_mesh if self.weight_mesh is None else self.weight_mesh
            shard = distribute_tensor(whole.detach(), mesh, placement, src_data_rank=self.src_data_rank)
            experts.register_parameter(name, nn.Parameter(shard, whole.requires_grad))
        device = experts.w_in.device
        experts.recv_counts = torch.zeros(experts.num_experts // ranks, ranks, dtype=torch.int64, device=device)
        experts.dropped = torch.zeros((), dtype=torch.int64, device=device)
        experts._layout = Sharded(device_mesh, self.capacity_factor, self.max_tokens, self.transport, self.grad_reduce)
        return module

    def _placements(self, name: str, experts: Experts, mesh: DeviceMesh) -> list[Placement]:
        if self.weight_mesh is None:
            return [Shard(0)]
        names = self.weight_mesh.mesh_dim_names or ()
        own = mesh.mesh_dim_names[0] if mesh.mesh_dim_names else None
        if len(names) != 2 or own not in names:
            raise ValueError(f"weight_mesh has dimensions {names}; it needs two, and one of them must be {own!r}.")
        slices = self.weight_mesh.size() // mesh.size()
        if experts.hidden_dim % slices != 0:
            raise ValueError(f"hidden_dim is {experts.hidden_dim}, which does not divide evenly over {slices} ranks.")
        along_hidden = Shard(_HIDDEN_DIM[name]) if name in _HIDDEN_DIM else Replicate()
        return [Shard(0) if dimension == own else along_hidden for dimension in names]


@dataclasses.dataclass(frozen=True)
class Sharded(Layout):
    """Rank r of ``mesh`` holds experts ``[r * e, (r + 1) * e)``."""

    mesh: DeviceMesh
    capacity_factor: float | None
    max_tokens: int | None
    transport: str
    grad_reduce: str

    def make_plan(self, experts: object, topk_ids: Tensor, num_experts: int) -> Plan:
        return make_plan(
            topk_ids,
            num_experts,
            group=self.mesh,
            capacity_factor=self.capacity_factor,
            max_tokens=self.max_tokens,
            transport=self.transport,
        )

    def operand(self, experts: object, parameter: Tensor, plan: Plan) -> Tensor:
        # Here, not in FSDP's divide factor, because this is right with or without FSDP, on a mesh of any size.
        # Replicated tokens have one loss, which is its own mean.
        if self.grad_reduce == "sum" or plan._slot_of_token is None or plan._ranks == 1 or not parameter.requires_grad:
            return parameter
        scaled: Tensor = _ScaleGradient.apply(parameter, 1 / plan._ranks)
        return scaled


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad * ctx.factor, None


def local_state_names(model: nn.Module) -> list[str]:
    """The names of the parameters and buffers that ``ExpertParallel`` has made differ by rank.

    DDP must leave these alone: pass them to ``DistributedDataParallel._set_params_and_buffers_to_ignore_for_model``.
    """
    return [
        name
        for prefix, module in model.named_modules()
        if isinstance(module, Experts) and isinstance(module._layout, Sharded)
        for name, _ in (*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False))
    ]
