"""LoRA on experts, built from ``dispatch``, ``grouped_mm`` and ``combine``.

    python examples/lora.py
    torchrun --standalone --nproc-per-node 2 examples/lora.py     # each rank holds half of the experts

Frozen experts learn to imitate a teacher whose weights differ from theirs by a low-rank term.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ep_ops


class LoRAExperts(nn.Module):
    """Frozen SwiGLU experts ``w_in [E, 2F, D]`` and ``w_out [E, D, F]``, each plus ``alpha / rank * b @ a``.

    With a ``mesh`` the experts and their factors are divided over its ranks, and a factor's gradient is the sum over
    all the ranks' tokens.
    """

    def __init__(self, w_in: Tensor, w_out: Tensor, rank: int, alpha: float, mesh: DeviceMesh | None = None) -> None:
        super().__init__()
        self.num_experts, self.mesh = w_in.shape[0], mesh
        self.up, self.down = (LoRAProduct(weight, rank, alpha, mesh) for weight in (w_in, w_out))

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        plan = ep_ops.make_plan(topk_ids, self.num_experts, group=self.mesh)
        gate, up = self.up(ep_ops.dispatch(x, plan), plan.offsets).chunk(2, dim=1)
        return ep_ops.combine(self.down(F.silu(gate) * up, plan.offsets), plan, topk_weights)


class LoRAProduct(nn.Module):
    """One of an expert's two products. The ``[out, in]`` update is never formed, and neither is its gradient."""

    def __init__(self, weight: Tensor, rank: int, alpha: float, mesh: DeviceMesh | None) -> None:
        super().__init__()
        experts, outputs, inputs = weight.shape

        def placed(whole: Tensor) -> Tensor:
            return whole if mesh is None else distribute_tensor(whole, mesh, [Shard(0)])

        self.scale = alpha / rank
        self.weight = nn.Parameter(placed(weight.detach()), requires_grad=False)
        self.a = nn.Parameter(placed(weight.new_empty(experts, rank, inputs).normal_(std=inputs**-0.5)))
        self.b = nn.Parameter(placed(weight.new_zeros(experts, outputs, rank)))

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        narrow = ep_ops.grouped_mm(rows, self.a.mT, offsets) * self.scale
        return ep_ops.grouped_mm(rows, self.weight.mT, offsets) + ep_ops.grouped_mm(narrow, self.b.mT, offsets)

    @torch.no_grad()
    def merged(self) -> Tensor:
        """The weight with the update added, to serve with ``fused_moe``."""
        return self.weight + self.scale * self.b @ self.a


def train(mesh: DeviceMesh | None = None, steps: int = 100) -> list[float]:
    """This rank's loss at each step."""
    torch.manual_seed(0)
    teacher = ep_ops.nn.MoE(dim=32, hidden_dim=16, num_experts=4, top_k=2).requires_grad_(False)
    student = LoRAExperts(teacher.experts.w_in.clone(), teacher.experts.w_out.clone(), rank=4, alpha=8, mesh=mesh)
    for weight in (teacher.experts.w_in, teacher.experts.w_out):
        weight += 0.1 * torch.randn_like(weight[:, :, :1]) @ torch.randn_like(weight[:, :1])
    optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], lr=0.01)
    torch.manual_seed(1 if mesh is None else 1 + mesh.get_local_rank())
    losses = []
    for _ in range(steps):
        x = torch.randn(128, 32)
        target, routing = teacher(x, return_routing=True)
        loss = F.mse_loss(student(x, routing.topk_ids, routing.topk_weights), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    history = train(init_device_mesh("cpu", (ranks,)) if ranks > 1 else None)
    print(f"loss {history[0]:.2e} -> {history[-1]:.2e}")
    if ranks > 1:
        dist.destroy_process_group()
