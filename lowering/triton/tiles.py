"""Tile sizes, by rules that can be read. Nothing here is timed, so the same call gives the same bits."""

import dataclasses
import functools

import torch
from torch import Tensor
from triton import next_power_of_2

from ep_ops.lowering.target import Target, target_of
from ep_ops.lowering.triton.launch import size_hint

_MANY_ROWS = 2**20  # stands in for a row count that depends on the routing


@dataclasses.dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    per_processor: int = 1  # programs that fit on one multiprocessor together
    tma: bool = False  # load the weights through a descriptor, where their strides allow

    def options(self) -> dict[str, int]:
        return {"BM": self.m, "BN": self.n, "BK": self.k, "num_warps": self.warps, "num_stages": self.stages}


def _fit(size: int, largest: int, smallest: int = 16) -> int:
    """The tile edge for ``size``: no larger than it needs, and no smaller than a matrix instruction."""
    return max(min(next_power_of_2(size), largest), smallest)


def row_tile(dtype: torch.dtype, rows: int, groups: int) -> int:
    """BM, which all the GEMMs over one set of groups share, so that one schedule serves them.

    The tile decides the order of a sum. So in deterministic mode, where a token's result must have the same bits in
    any batch, it does not depend on ``rows``.
    """
    invariant = torch.are_deterministic_algorithms_enabled()
    per_group = _MANY_ROWS if invariant else size_hint(rows, _MANY_ROWS) // max(groups, 1)
    if dtype == torch.float32:
        return _fit(per_group, 64)
    # wgmma needs 64 rows. Below 16 rows a group, reading the weights is the whole cost and a small tile wastes least.
    return 16 if per_group <= 16 else _fit(per_group, 128, 64)


def gemm_tile(like: Tensor, m: int, n: int, k: int, *, epilogue: str = "store") -> Tile:
    """The tile of ``[m, k] @ [k, n]``."""
    target = target_of(like.device)
    if like.dtype == torch.float32:
        warps = 8 if m == 64 and epilogue == "differentiate" else 4
        return _fitted(like, Tile(m, _fit(n, 64, 32), _fit(k, 32), warps, stages=3))
    if m == 16:
        return _fitted(like, Tile(m, _fit(n, 64, 32), _fit(k, 128), warps=4, stages=4))
    tile = Tile(m, _fit(n, 128, 32), _fit(k, 64), warps=m // 16, stages=4, tma=m == 128 and _is_hopper_like(target))
    if epilogue == "differentiate":  # it holds several values for each one of the accumulator
        return _fitted(like, tile)
    if m == 128 and n > 128 and k > 512 and _is_hopper_like(target):
        return _fitted(like, dataclasses.replace(tile, n=256))
    # A short inner loop cannot hide its own prologue and epilogue. Two narrower programs hide each other's.
    lean = epilogue == "store" and _is_hopper_like(target)
    return _fitted(like, dataclasses.replace(tile, stages=3 if lean else 4), registers=128 if lean else 255)


def wgrad_tile(like: Tensor, m: int, n: int, rows: int, groups: int) -> Tile:
    """The tile of ``[rows, m].T @ [rows, n]``; its k runs over a group's rows."""
    per_group = size_hint(rows, _MANY_ROWS) // max(groups, 1)
    k = _fit(per_group, 64)
    if like.dtype == torch.float32:
        return _fitted(like, Tile(_fit(m, 64), _fit(n, 64), min(k, 32), warps=4, stages=3))
    # With few rows a group, writing the result is the cost. Small programs share a processor and overlap their stores.
    long = per_group > 256
    wide = long and m >= 128 and _is_hopper_like(target_of(like.device))
    m, n = _fit(m, 128), _fit(n, 256 if wide else 128)
    return _fitted(like, Tile(m, n, k, warps=8 if m * n >= 128 * 128 else 4, stages=4 if long else 2))


def alternatives(like: Tensor, tile: Tile) -> list[Tile]:
    """``tile``, then the tiles worth timing against it. They keep its rows, which a schedule fixes."""
    change = functools.partial(dataclasses.replace, tile)
    others = [change(n=tile.n // 2), change(n=tile.n * 2), change(k=tile.k // 2, stages=6), change(k=tile.k * 2)]
    others += [change(warps=12 - tile.warps), change(stages=tile.stages - 1), change(stages=tile.stages + 1)]
    others += [change(n=tile.n // 2, warps=4, stages=3), change(tma=False)]
    usable = (each for each in others if min(tile.n, 32) <= each.n <= 256 and 16 <= each.k <= 256)
    # An accumulator of more than 128 registers a thread spills.
    fitted = [_fitted(like, each, registers=128) for each in usable if each.m * each.n <= 128 * 32 * each.warps]
    return list(dict.fromkeys([tile, *fitted]))


def _is_hopper_like(target: Target) -> bool:
    """Whether it has TMA, matrix instructions that read shared memory, and 227 KiB of that."""
    return target.capability // 10 in (9, 10)


def _fitted(like: Tensor, tile: Tile, *, registers: int = 255) -> Tile:
    """``tile`` with as many of its stages as the target holds, for a kernel of at most ``registers`` a thread."""
    target = target_of(like.device)
    stage = (tile.m + tile.n) * tile.k * like.element_size()
    epilogue = tile.m * min(tile.n, 128) * 2  # results pass through shared memory on their way to coalesced stores
    stages = 2 if target.is_amd else max(min(tile.stages, (target.shared_memory - epilogue) // stage), 2)
    resident = target.resident(tile.warps, registers, max(stages * stage, epilogue))
    return dataclasses.replace(tile, stages=stages, per_processor=max(min(resident, 2), 1))


def mover_tile(width: int, elements: int) -> tuple[int, int]:
    """Rows and columns of a row mover's tile of ``elements``: enough for several 16-byte accesses a thread."""
    columns = _fit(width, 1024, 1)
    while columns > 128 and -width % columns > width // 8:  # a last tile that is mostly empty wastes its program
        columns //= 2
    return max(min(elements // columns, 128), 1), columns


def dot_precision(like: Tensor) -> str:
    """fp32 GEMMs follow torch's own TF32 setting."""
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and not target_of(like.device).is_amd else "ieee"
