"""``FlatView``: what ``view(-1)`` gives for a quantized tensor whose blocks allow no true flat view."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from ep_ops._weights.base import Op
from ep_ops.lowering.torch_private.compat import without_storage


class FlatView(Tensor):
    """Stands for ``pieces`` laid end to end, but only keeps the list of them. It supports what DDP and FSDP need.

    DDP flattens and joins a model's parameters, broadcasts the result, and cuts it apart again. FSDP keeps a flat view
    of each shard, and asks it only for its size, dtype and device.
    """

    pieces: list[Tensor]

    def __new__(cls, *pieces: Tensor) -> Self:
        size = sum(piece.numel() for piece in pieces)
        self = without_storage(cls, (size,), dtype=pieces[0].dtype, device=pieces[0].device)
        self.pieces = [each for piece in pieces for each in getattr(piece, "pieces", [piece])]
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Sequence[type], args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        match op.name(), args:
            case "aten::cat", [list(tensors), *_]:
                return cls(*tensors)
            case "c10d::broadcast_", [[FlatView() as flat], *options]:
                for piece in flat.pieces:
                    _, work = op([piece], *options)
                    wait(work)
                return [flat], work
            case "aten::slice.Tensor", [FlatView() as flat, _, start, end]:
                ends = itertools.accumulate(piece.numel() for piece in flat.pieces)
                for piece, piece_end in zip(flat.pieces, ends, strict=True):
                    if (start, end) == (piece_end - piece.numel(), piece_end):
                        return cls(piece)
            case "aten::view", [FlatView(pieces=[piece]), size]:
                return op(piece, size)
        raise NotImplementedError(f"A flat view of quantized values does not support {op}. Call dequantize() first.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatView({self.pieces})"


def wait(work: torch.ScriptObject | None) -> None:
    """Wait for a collective that was started as a ``c10d`` op."""
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
