"""Tile sizes, by rules that can be read. Nothing here is timed at run time, so the same call gives the same bits."""

import dataclasses

import torch
from torch import Tensor
from triton import next_power_of_2

from ep_ops.lowering.target import Target, target_of
from ep_ops.lowering.triton.launch import typical

_MANY_ROWS = 2**20  # stands in for a row count that depends on the routing


@dataclasses.dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    per_processor: int = 1  # programs that fit on one multiprocessor together

    def options(self) -> dict[str, int]:
        return {"BM": self.m, "BN": self.n, "BK": self.k, "num_warps": self.warps, "num_stages": self.stages}


def _fit(size: int, largest: int, smallest: int = 16) -> int:
    """The tile edge for ``size``: no larger than it needs, and no smaller than a matrix instruction."""
    return max(min(next_power_of_2(size), largest), smallest)


def row_tile(like: Tensor, rows: int, groups: int) -> int:
    """BM, which all the products over one set of groups share, so that one schedule serves them."""
    per_group = typical(rows, _MANY_ROWS) // max(groups, 1)
    if like.dtype == torch.float32:
        return _fit(per_group, 64)
    # wgmma needs 64 rows. Below 16 rows a group, reading the weights is the whole cost and a small tile wastes least.
    return 16 if per_group <= 16 else _fit(per_group, 128, 64)


def gemm_tile(like: Tensor, m: int, n: int, k: int, *, heavy_epilogue: bool = False) -> Tile:
    """The tile of ``[m, k] @ [k, n]``. A heavy epilogue holds several values for each one of the accumulator."""
    target = target_of(like.device)
    if like.dtype == torch.float32:
        return _pipelined(target, like, m, _fit(n, 64, 32), _fit(k, 32), warps=8 if m == 64 else 4, stages=3)
    if m == 16:
        return _pipelined(target, like, m, _fit(n, 64, 32), _fit(k, 128), warps=4, stages=4, per_processor=2)
    if heavy_epilogue:
        return _pipelined(target, like, m, _fit(n, 64, 32), _fit(k, 64), warps=m // 16, stages=4, per_processor=2)
    # A short inner loop cannot hide its own prologue and epilogue. Two narrower programs hide each other's.
    if m == 128 and n > 128 and k > 512 and target.capability in (90, 100):
        return _pipelined(target, like, m, 256, 64, warps=8, stages=4)
    return _pipelined(target, like, m, _fit(n, 128, 32), _fit(k, 64), warps=m // 16, stages=3, per_processor=2)


def wgrad_tile(like: Tensor, m: int, n: int, rows: int, groups: int) -> Tile:
    """The tile of ``[rows, m].T @ [rows, n]``; its k runs over a group's rows."""
    target = target_of(like.device)
    k = _fit(typical(rows, _MANY_ROWS) // max(groups, 1), 64)
    if like.dtype == torch.float32:
        return _pipelined(target, like, _fit(m, 64), _fit(n, 64), min(k, 32), warps=8, stages=3)
    wide = m >= 128 and target.capability in (90, 100)
    m, n = _fit(m, 128), _fit(n, 256 if wide else 128)
    return _pipelined(target, like, m, n, k, warps=8 if m * n >= 128 * 128 else 4, stages=4)


def _pipelined(
    target: Target, like: Tensor, m: int, n: int, k: int, *, warps: int, stages: int, per_processor: int = 1
) -> Tile:
    """The tile with as many of ``stages`` as the target's shared memory holds."""
    stage = (m + n) * k * like.element_size()
    epilogue = m * min(n, 128) * 2  # results pass through shared memory on their way to coalesced stores
    stages = 2 if target.is_amd else max(min(stages, (target.shared_memory - epilogue) // stage), 2)
    return Tile(m, n, k, warps, stages, max(min(per_processor, target.shared_memory // (stages * stage)), 1))


def mover_tile(width: int, elements: int) -> tuple[int, int]:
    """Rows and columns of a row mover's tile of ``elements``: enough for several 16-byte accesses a thread."""
    columns = _fit(width, 1024, 1)
    while columns > 128 and -width % columns > width // 8:  # a last tile that is mostly empty wastes its program
        columns //= 2
    return max(min(elements // columns, 128), 1), columns


def dot_precision(like: Tensor) -> str:
    """fp32 products follow torch's own TF32 setting."""
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and not target_of(like.device).is_amd else "ieee"
