"""Every size formula, once. Each takes ints, symbolic ints or, where it says so, tensors."""

import math
from typing import TypeVar

import torch

Size = TypeVar("Size", int, torch.Tensor)

MAX_ROWS = 2**31 - 2**16  # indices are int32, and a kernel's last tile looks past the last row
MAX_EXPERTS = 2**16
MAX_TOP_K = 2**10
MAX_ALIGN = 2**16
MAX_CHUNKS = 64  # each is a layer of its own in the graph

COLUMN_TILE = 128  # the rows in a tile of a columnwise operand: every recipe's block divides it

# The least size that follows the routing. torch.compile specializes on 0 and 1, so an idle rank would recompile.
MIN_ROUTED_SIZE = 2


def cdiv(size: Size, divisor: int) -> Size:
    """Divide, rounding up."""
    return (size + (divisor - 1)) // divisor


def round_up(size: Size, multiple: int) -> Size:
    """The least multiple of ``multiple`` that is at least ``size``."""
    return cdiv(size, multiple) * multiple


def padded_counts(counts: torch.Tensor, align: int, pad_empty: bool) -> torch.Tensor:
    """The rows that groups of ``counts`` real rows take."""
    return round_up(counts.clamp(min=1) if pad_empty else counts, align)


def max_rows(routes: int, groups: int, align: int, pad_empty: bool) -> int:
    """R: a multiple of ``align`` that holds ``routes`` real rows however they fall into padded groups."""
    if pad_empty:
        return (routes // align + groups) * align
    if align == 1:
        return routes
    # Dynamo turns min into sym_min, and in torch 2.11 cannot trace sym_min of two ints.
    filled = min(routes, groups) if torch.compiler.is_dynamo_compiling() else torch.sym_min(routes, groups)
    return (routes + filled * (align - 1)) // align * align


def max_row_tiles(rows: int, groups: int, tile: int) -> int:
    """The most tiles that ``rows`` can need, when no tile spans two groups and the tail is one more group."""
    return rows // tile + least(rows, groups + 1)


def least(a: int, b: int) -> int:
    """``min``, with no guard on a symbolic size. ``torch.sym_min`` takes ten times as long for plain ints."""
    return min(a, b) if type(a) is int and type(b) is int else torch.sym_min(a, b)


def route_capacity(capacity_factor: float, max_tokens: int, top_k: int, ranks: int) -> int:
    """In bounded mode, the most routes that one rank sends to another."""
    return min(math.ceil(min(capacity_factor, ranks) * max_tokens * top_k / ranks), max_tokens * top_k)


def token_capacity(routes: int, max_tokens: int) -> int:
    """In bounded mode, the most tokens that one rank sends to another: each carries at least one route."""
    return min(routes, max_tokens)


def max_sends(tokens: int, top_k: int, ranks: int, tokens_per_rank: int | None) -> int:
    """The most sends of a rank: a token goes once to each rank that it chose."""
    return tokens * min(top_k, ranks) if tokens_per_rank is None else ranks * tokens_per_rank


def static(size: int | torch.SymInt) -> int:
    """Make the compiled graph specialize on a size.

    Widths, top-k and expert counts go through here: a symbolic width loses its divisibility by 16, and with it a
    kernel's vector loads and pipelining.
    """
    return int(size)
