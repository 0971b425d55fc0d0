"""Tiles, by rules that can be read. Nothing here is timed, so the same call gives the same bits.

TMA needs one contiguous dimension, with the start and the other strides in multiples of 16 bytes; other tensors are
loaded by threads. A graph for training with a dynamic T has the tiles for many rows, unless T has a known bound. So
does every call in deterministic mode, because a tile decides the order of a sum. The Inductor of torch 2.11 drops
``kpack``. With a stacked gate whose F is no multiple of 128, FP8's activating GEMM spills outside its main loop. So
may sm_100's activating GEMM in inference, by up to 16 bytes a tile.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.target import Method, Target, target_of
from ep_ops.lowering.triton.launch import size_hint
from ep_ops.meta.sizes import COLUMN_TILE, cdiv

FEW_ROWS = 16  # in a group. Reading the weights is then the whole cost, and the smallest tile wastes least
EDGE = COLUMN_TILE  # of a tile that is quantized as it is computed
_MANY_ROWS = 2**20  # stands in for a row count that depends on the routing


class Site(NamedTuple):
    """A GEMM ``[m, k] @ [k, n]`` in each group, with all that its tile may depend on.

    A group's rows count by their class: :func:`row_class` as ``m``, or :func:`depth_class` as a ``"wgrad"``'s ``k``.
    """

    kind: str  # "wgrad", or the epilogue: "store", "activate" or "differentiate"
    dtype: torch.dtype  # of the operands; uint8 for FP8
    m: int
    n: int
    k: int
    gathered: str = ""  # the operand that holds tokens: "left" or "right"
    groups: int = 0  # of few rows: how many may have any
    method: Method | None = None
    block: int = 0  # of FP8: the stretch of k over which no scale changes, or 0 if none ever does
    heavy: bool = False  # the activation has an interleaved gate, or follows a bias
    long: bool = False  # its code is not ``is_brief``
    packed: str = ""  # the element of a packed weight, then " turned" if its codes run along n
    updated: bool = False  # LoRA adds a second term

    def __str__(self) -> str:
        operands = str(self.dtype).removeprefix("torch.") if self.method is None else f"fp8 {self.method.value}"
        notes = {f"blocks of {self.block}": self.block, f"{self.gathered} gathered": self.gathered}
        notes |= {f"{self.groups} groups": self.groups, "heavy": self.heavy, "long": self.long}
        notes |= {f"packed {self.packed}": self.packed, "updated": self.updated}
        return ", ".join([f"{self.kind} {self.m}x{self.n}x{self.k}", operands, *filter(notes.get, notes)])


@dataclasses.dataclass(frozen=True)
class Tile:
    """A GEMM's block sizes, and the form of its kernel."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    per_processor: int = 1  # programs that fit on one multiprocessor together
    tma: bool = False  # load through descriptors, where the strides allow
    tma_store: bool = False  # and store through them
    flatten: bool = False  # one loop over tiles and steps, so that a tile's first loads overlap the last epilogue
    specialize: bool = False  # loads, MMAs and the epilogue each get warps of their own
    prefetch: bool = False  # the derivative loads the pre-activation a tile ahead
    separate: bool = False  # FP8: the epilogue runs as kernels of its own
    mfma: int = 0  # AMD: the edge of a matrix instruction
    kpack: int = 1  # AMD: matrix instructions that one read of shared memory feeds
    chiplets: int = 1  # dies that programs are dealt to in turn, each with an L2 of its own
    swap: bool = False  # a packed weight is the left operand, which alone can come from registers
    scaled_dot: bool = False  # Triton's own scaled dot widens mxfp4

    def options(self) -> dict[str, int]:
        sizes = {"BM": self.m, "BN": self.n, "BK": self.k, "num_warps": self.warps, "num_stages": self.stages}
        return sizes | ({"matrix_instr_nonkdim": self.mfma, "kpack": self.kpack} if self.mfma else {})

    def __str__(self) -> str:
        if self.separate:
            return "separate kernels"
        changed = [f for f in dataclasses.fields(self)[5:] if getattr(self, f.name) != f.default]
        forms = [f.name if f.default is False else f"{f.name}={getattr(self, f.name)}" for f in changed]
        return ", ".join([f"{self.m}x{self.n}x{self.k}", f"{self.warps} warps", f"{self.stages} stages", *forms])


def _fit(size: int, largest: int, smallest: int = 16) -> int:
    """The tile edge for ``size``: no larger than it needs, and no smaller than a matrix instruction."""
    return max(min(1 << (size - 1).bit_length(), largest), smallest)


def row_class(dtype: torch.dtype, rows: int, groups: int) -> int:
    """A group's rows, rounded to the height of a tile. All the GEMMs over one set of groups share it.

    The tile decides the order of a sum. So in deterministic mode, where a token's result must have the same bits in
    any batch, it does not depend on ``rows``.
    """
    invariant = torch.are_deterministic_algorithms_enabled()
    per_group = _MANY_ROWS if invariant else size_hint(rows, _MANY_ROWS) // max(groups, 1)
    if dtype == torch.float32:
        return _fit(per_group, 64)
    return FEW_ROWS if per_group <= FEW_ROWS else _fit(per_group, 128, 64)  # wgmma needs 64 rows


def busy_groups(height: int, rows: int, groups: int) -> int:
    """``Site.groups``. More than 32 fill any GPU."""
    return _fit(min(size_hint(rows, _MANY_ROWS), groups), 32, 1) if height == FEW_ROWS else 0


def depth_class(rows: int, groups: int) -> int:
    """A group's rows, as the ``k`` of a weight gradient."""
    per_group = size_hint(rows, _MANY_ROWS) // max(groups, 1)
    return 512 if per_group > 256 else _fit(per_group, 64)


@functools.cache
def rule(gpu: Target, site: Site) -> Tile:
    """The tile of ``site``, unless a timing has found a better one."""
    plain = _wgrad_tile if site.kind == "wgrad" else _packed_tile if site.packed else _gemm_tile
    tile = (_fp8_tile if site.method else plain)(gpu, site)
    if gpu.name == "gfx942":
        # 16 x 16 instructions draw less power than 32 x 32, and kpack makes reads of shared memory 16 bytes wide.
        tile = dataclasses.replace(
            tile, mfma=16, kpack=2 if site.dtype.itemsize == 2 and tile.k > 16 else 1, chiplets=8
        )
    return fitted(gpu, site, tile)


def _gemm_tile(gpu: Target, site: Site) -> Tile:
    m, n, k, derivative = site.m, site.n, site.k, site.kind == "differentiate"
    if site.dtype == torch.float32:
        return Tile(m, _fit(n, 64, 32), _fit(k, 32), warps=8 if m == 64 and derivative else 4, stages=3)
    if m == FEW_ROWS:
        return _few_rows_tile(gpu, site, 128)
    tile = Tile(m, _fit(n, 128, 32), _fit(k, 64), warps=m // 16, stages=4)
    if n % 8 or k % 8:  # rows are not 16-byte aligned, so values are loaded singly, and each takes an address
        return dataclasses.replace(tile, n=_fit(n, 64 if derivative else 128, 32), k=_fit(k, 32))
    # Triton 3.6 cannot specialise the derivative's sum after a single step, which has no loads to overlap anyway.
    if not gpu.has_tma or (gpu.has_tensor_memory and derivative and k <= tile.k and not site.long):
        return tile
    # Long code needs branches between the epilogue's slices, and Triton can neither flatten nor specialise those.
    # Nor does it specialise an epilogue that has a matrix product of its own.
    plain = (site.long and derivative) or ((site.long or site.updated) and gpu.has_tensor_memory)
    tile = dataclasses.replace(tile, tma=True, tma_store=not derivative, flatten=not plain)
    if m == 128 and gpu.has_tensor_memory and not plain:
        widest = 256 >> (derivative + site.heavy)  # the other warps leave the epilogue about 200 registers
        return dataclasses.replace(tile, n=_fit(n, widest, 32), specialize=True)
    if derivative:  # it holds several values for each one of the accumulator, which rules out 256 columns
        return dataclasses.replace(tile, prefetch=not plain)
    if m == 128 and n > 128 and (k > 512 or site.kind == "activate"):
        return dataclasses.replace(tile, n=256)
    # After a short inner loop, the epilogue is much of the time. Two narrower programs hide each other's.
    return dataclasses.replace(tile, stages=3, per_processor=2 if site.kind == "store" or m == 64 else 1)


def _packed_tile(gpu: Target, site: Site) -> Tile:
    """The codes pass through registers on their way to the MMAs, so no form of TMA or of flattening applies."""
    tile = _gemm_tile(gpu, site)
    if site.m == FEW_ROWS or site.dtype == torch.float32:
        # A derivative and the widened codes together pass the registers of four warps.
        warps = 8 if site.kind == "differentiate" and tile.m == 128 and not gpu.is_amd else tile.warps
        return dataclasses.replace(tile, k=min(tile.k, 128), warps=warps)
    scaled_dot = gpu.has_tensor_memory and site.packed == "e2m1" and site.m == 128
    # mma.sync keeps both operands in registers, which leaves too few for nf4's table and LoRA's addresses.
    crowded = site.packed.startswith("nf4") and site.updated and not gpu.has_tma and not gpu.is_amd
    k = min(tile.k, 32) if crowded else tile.k
    return Tile(tile.m, min(tile.n, 128), k, tile.warps, stages=4, scaled_dot=scaled_dot)


def _few_rows_tile(gpu: Target, site: Site, step: int) -> Tile:
    """Narrow and deep where wider tiles would leave processors with nothing to read."""
    if site.groups * cdiv(site.n, 64) >= 2 * gpu.processors:
        return Tile(FEW_ROWS, _fit(site.n, 64, 32), _fit(site.k, step), warps=4, stages=4, per_processor=2)
    if 4 * step < site.k <= 6 * step:  # three long steps are unrolled, and their addresses spill
        return Tile(FEW_ROWS, 32, step, warps=4, stages=7, per_processor=3)
    return Tile(FEW_ROWS, 32, _fit(site.k, 2 * step), warps=4, stages=4, per_processor=3)


def _wgrad_tile(gpu: Target, site: Site) -> Tile:
    k = min(site.k, 64)
    if site.dtype == torch.float32:
        return Tile(_fit(site.m, 64), _fit(site.n, 64), min(k, 32), warps=4, stages=3)
    # With few rows a group, writing the result is the cost. Small programs share a processor and overlap their stores.
    long, m, n = site.k > 256, _fit(site.m, 128), _fit(site.n, 128)
    fast = long and gpu.has_tma and m >= 64 and site.m % 8 == site.n % 8 == 0
    # A gathered operand takes an address for each 16 bytes, so it gets the narrow side.
    if fast and site.gathered == "right" and n == 128:
        m = _fit(site.m, 256)
    elif fast and m == 128:
        n = _fit(site.n, 256)
    warps = 8 if m * n >= 128 * 128 else 4
    flatten = fast and not site.gathered  # in a flattened loop, Triton does not pipeline the gathered loads
    specialize = flatten and m == 128 and gpu.has_tensor_memory
    return Tile(m, n, k, warps, 4 if long else 2, tma=fast, tma_store=fast, flatten=flatten, specialize=specialize)


def _fp8_tile(gpu: Target, site: Site) -> Tile:
    how, fused = site.method, site.kind in ("activate", "differentiate")
    k = 128 if how is Method.SCALED else 32 if how is Method.DEQUANTIZED else site.block or 128
    k = min(k, 64) if how is Method.WIDENED else k  # widening holds both operands in registers
    m = 128 if how is Method.SCALED or site.kind in ("wgrad", "differentiate") else site.m
    # Promotion holds a second accumulator, which rules out 256 columns.
    n = EDGE if fused or how is Method.SCALED else _fit(site.n, 64 if how is Method.DEQUANTIZED else 128, 32)
    stages, native = 4 if k > 32 else 6, how in (Method.NATIVE, Method.SCALED)
    # From few rows, tiles of a whole block would not fill the GPU. Elsewhere, an epilogue may find no registers.
    roomy = how is Method.SCALED or gpu.capability == 90 or site.kind == "activate"
    separate = fused and not (site.m != FEW_ROWS and gpu.has_tma and native and k == 128 and roomy)
    if m == FEW_ROWS and not fused:
        return dataclasses.replace(_few_rows_tile(gpu, site, k), k=k, stages=5)
    tile = Tile(m, n, k, warps=8 if m == 128 else 4, stages=stages, tma=native and gpu.has_tma, separate=separate)
    if how is Method.NATIVE and gpu.capability == 90 and site.kind != "differentiate" and m != FEW_ROWS:
        # Promotion waits for a step's MMAs. Two programs share a processor, so that one's MMAs run meanwhile.
        tile = dataclasses.replace(tile, m=64, warps=4, per_processor=2)
        if site.kind == "activate":  # it has no register to spare for stages that a short loop never fills
            return dataclasses.replace(tile, stages=min(stages, cdiv(site.k, k)))
        return tile
    return tile if m == 128 else dataclasses.replace(tile, per_processor=2)


def fitted(gpu: Target, site: Site, tile: Tile) -> Tile:
    """``tile`` with as many of its stages, and then of its programs, as a multiprocessor holds."""
    stage = (tile.m + tile.n) * (tile.k * site.dtype.itemsize + (4 if site.block else 0))
    # Results pass through shared memory on their way out, 128 bytes of a row at a time or, without TMA, 256.
    epilogue = tile.m * (128 if tile.tma_store else 256)
    if tile.flatten or tile.tma_store:  # the operands' buffers are in use meanwhile
        room = (gpu.shared_memory + 1024) // tile.per_processor - 2048 - epilogue
    else:
        room, epilogue = gpu.shared_memory // tile.per_processor - 1024, 0
    spare = 0 if tile.m >= 64 and gpu.has_tma else 1  # mma.sync holds one step in registers
    stages = 2 if gpu.is_amd else max(min(tile.stages, room // stage + spare), 2)
    resident = gpu.resident(tile.warps, 128, (stages - spare) * stage + epilogue)
    return dataclasses.replace(tile, stages=stages, per_processor=max(min(resident, tile.per_processor), 1))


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
