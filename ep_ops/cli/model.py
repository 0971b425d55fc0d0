"""The small byte-level MoE transformer that ``train`` trains."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep_ops.nn import MoE

HEAD_WIDTH = 32


@dataclasses.dataclass(frozen=True)
class ModelShape:
    layers: int
    dim: int
    hidden_dim: int
    experts: int
    top_k: int
    seq_len: int


class Block(nn.Module):
    def __init__(self, shape: ModelShape, fp8: str | None) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(shape.dim), nn.RMSNorm(shape.dim)
        self.qkv = nn.Linear(shape.dim, 3 * shape.dim, bias=False)
        self.out = nn.Linear(shape.dim, shape.dim, bias=False)
        # With per_sequence, the balance loss does not depend on how the batch is divided among ranks.
        self.moe = MoE(shape.dim, shape.hidden_dim, shape.experts, shape.top_k, per_sequence=True, fp8=fp8)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``x [B, S, D]`` after this block, and the balance loss."""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y, routing = self.moe(self.moe_norm(x), return_routing=True)
        return x + y, routing.aux_loss


class Transformer(nn.Module):
    def __init__(self, shape: ModelShape, fp8: str | None) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, shape.dim), nn.Embedding(shape.seq_len, shape.dim)
        self.blocks = nn.ModuleList(Block(shape, fp8) for _ in range(shape.layers))
        self.norm, self.head = nn.RMSNorm(shape.dim), nn.Linear(shape.dim, 256, bias=False)
        for embedding in (self.bytes, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def moe_layers(self) -> list[MoE]:
        return [block.moe for block in self.blocks if isinstance(block, Block)]

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each next byte of ``text [B, S + 1]``, and the sum of the balance losses."""
        x = self.bytes(text[:, :-1]) + self.positions.weight
        balance = []
        for block in self.blocks:
            x, loss = block(x)
            balance.append(loss)
        logits = self.head(self.norm(x)).float()
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()), torch.stack(balance).sum()
