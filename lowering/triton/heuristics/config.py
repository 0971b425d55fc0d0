"""The description of a GEMM, and the configuration that it runs with."""

import dataclasses
from typing import NamedTuple

import torch

from ep_ops.lowering.target import Method
from ep_ops.lowering.triton.launch import size_hint

FEW_ROWS = 16  # With this few in a group, reading the weights is the whole cost, and the smallest tile wastes least.
_MANY_ROWS = 2**20  # stands in for a symbolic number of rows that has no known bound


class GemmDesc(NamedTuple):
    """A GEMM ``[m, k] @ [k, n]`` in each group, with all that its configuration may depend on.

    A group's rows are rounded: by :func:`tile_height` as ``m``, or by :func:`wgrad_depth` as a weight gradient's ``k``.
    """

    kind: str  # "wgrad", or the epilogue: "store", "activate" or "differentiate"
    dtype: torch.dtype  # of the operands; uint8 for FP8
    m: int
    n: int
    k: int
    gathered: str = ""  # which operand holds tokens that are gathered into rows: "left", "right" or neither
    groups: int = 0  # see :func:`busy_groups`
    method: Method | None = None  # how FP8 operands are multiplied
    block: int = 0  # FP8: the stretch of k over which no scale changes, or 0 if none ever does
    bias_or_interleaved: bool = False  # the activation follows a bias or has an interleaved gate; both take registers
    long_activation: bool = False  # see ``activation.is_short``
    packed: str = ""  # the element type of a packed weight
    packed_transposed: bool = False  # its codes run along n, and not along k
    has_lora: bool = False

    @property
    def has_activation(self) -> bool:
        return self.kind in ("activate", "differentiate")

    @property
    def is_derivative(self) -> bool:
        return self.kind == "differentiate"

    def __str__(self) -> str:
        """Users' tuning tables are stored under this text, so its words must stay as they are."""
        operands = str(self.dtype).removeprefix("torch.") if self.method is None else f"fp8 {self.method.value}"
        notes = {
            f"blocks of {self.block}": self.block,
            f"{self.gathered} gathered": self.gathered,
            f"{self.groups} groups": self.groups,
            "heavy": self.bias_or_interleaved,
            "long": self.long_activation,
            f"packed {self.packed}{' turned' * self.packed_transposed}": self.packed,
            "updated": self.has_lora,
        }
        return ", ".join([f"{self.kind} {self.m}x{self.n}x{self.k}", operands, *filter(notes.get, notes)])


@dataclasses.dataclass(frozen=True)
class GemmConfig:
    """A GEMM's tile, and which of the kernel's optional techniques it uses. Tuning tables store these fields."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    per_processor: int = 1  # programs that fit on one multiprocessor together
    tma: bool = False  # load through TMA descriptors, where the strides allow it
    tma_store: bool = False  # and store through them
    flatten: bool = False  # fuse the loops over tiles and steps, so that a tile's first loads overlap the last epilogue
    specialize: bool = False  # warp specialization: loads, MMAs and the epilogue each get warps of their own
    prefetch: bool = False  # the derivative loads the pre-activation a tile ahead
    separate: bool = False  # FP8: the epilogue runs as kernels of its own
    mfma: int = 0  # AMD: the edge of a matrix instruction
    kpack: int = 1  # AMD: matrix instructions that one read of shared memory feeds
    chiplets: int = 1  # dies that programs are dealt to in turn, each with an L2 of its own
    swap: bool = False  # a packed weight is the left operand of the MMA, which alone can come from registers
    scaled_dot: bool = False  # Triton's own scaled dot widens mxfp4

    def options(self) -> dict[str, int]:
        """What every GEMM kernel takes of this."""
        tile = {"BM": self.m, "BN": self.n, "BK": self.k, "CHIPLETS": self.chiplets}
        amd = {"matrix_instr_nonkdim": self.mfma, "kpack": self.kpack} if self.mfma else {}
        return tile | {"num_warps": self.warps, "num_stages": self.stages} | amd

    def __str__(self) -> str:
        if self.separate:
            return "separate kernels"
        changed = [f for f in dataclasses.fields(self) if f.default not in (dataclasses.MISSING, getattr(self, f.name))]
        notes = [f.name if f.default is False else f"{f.name}={getattr(self, f.name)}" for f in changed]
        return ", ".join([f"{self.m}x{self.n}x{self.k}", f"{self.warps} warps", f"{self.stages} stages", *notes])


def tile_edge(size: int, largest: int, smallest: int = 16) -> int:
    """A power of two for ``size``: no larger than it needs, and by default no smaller than a matrix instruction."""
    return max(min(1 << (size - 1).bit_length(), largest), smallest)


def tile_height(dtype: torch.dtype, rows: int, groups: int) -> int:
    """A group's mean number of rows, rounded to the height of a tile. All GEMMs over one set of groups share it.

    The tile decides the order of a sum. So in deterministic mode, where a token's result must have the same bits in
    any batch, it does not depend on ``rows``.
    """
    invariant = torch.are_deterministic_algorithms_enabled()
    per_group = _MANY_ROWS if invariant else size_hint(rows, _MANY_ROWS) // max(groups, 1)
    if dtype == torch.float32:
        return tile_edge(per_group, 64)
    return FEW_ROWS if per_group <= FEW_ROWS else tile_edge(per_group, 128, 64)  # wgmma needs 64 rows


def busy_groups(height: int, rows: int, groups: int) -> int:
    """With few rows, how many groups may have any, up to the 32 that fill any GPU. With many it does not matter: 0."""
    return tile_edge(min(size_hint(rows, _MANY_ROWS), groups), 32, 1) if height == FEW_ROWS else 0


def wgrad_depth(rows: int, groups: int) -> int:
    """A group's mean number of rows, rounded, as the ``k`` of a weight gradient."""
    per_group = size_hint(rows, _MANY_ROWS) // max(groups, 1)
    return 512 if per_group > 256 else tile_edge(per_group, 64)
