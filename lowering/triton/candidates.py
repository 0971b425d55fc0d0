"""The tiles worth timing against a rule's: where only a GPU can decide between two forms, the other one."""

import dataclasses
import functools
from collections.abc import Iterator

from ep_ops.lowering.target import Method, Target
from ep_ops.lowering.triton.tiles import FEW_ROWS, Site, Tile, fitted, rule


def candidates(gpu: Target, site: Site) -> list[Tile]:
    """The rule's tile, then the others, the most promising first."""
    tile = rule(gpu, site)
    others = [*(_fp8_forms if site.method else _plain_forms)(site, tile), *_amd_forms(tile)]
    return list(dict.fromkeys([tile, *(fitted(gpu, site, each) for each in others if _is_usable(each))]))


def _is_usable(tile: Tile) -> bool:
    # An accumulator of more than 128 registers a thread spills.
    return 32 <= tile.n <= 256 and 16 <= tile.k <= 512 and tile.m * tile.n <= 128 * 32 * tile.warps


def _plain_forms(site: Site, tile: Tile) -> Iterator[Tile]:
    change = functools.partial(dataclasses.replace, tile)
    if site.packed and site.m >= 64 and site.dtype.itemsize == 2:
        yield from (
            change(swap=not tile.swap and not tile.scaled_dot, scaled_dot=False),
            change(k=2 * tile.k, stages=3),
        )
    if tile.tma:
        simple = functools.partial(change, flatten=False, specialize=False, prefetch=False)
        yield simple()
        # Two programs of one warp group each, whose epilogues and MMAs alternate.
        m, n = min(tile.m, 128), min(tile.n, 64 if site.kind == "differentiate" else 128)
        yield simple(m=m, n=n, warps=4, stages=3, per_processor=2, tma_store=False)
        yield from (change(specialize=False), change(prefetch=False), simple(tma=False, tma_store=False))
        if site.kind == "differentiate":
            yield simple(n=2 * tile.n)
            return
        yield change(m=m, n=128 if tile.m * tile.n > 128 * 128 else 256, stages=5, per_processor=1)
        yield change(k=tile.k // 2, stages=8)
    elif site.m == FEW_ROWS and site.kind != "wgrad":
        yield from (change(n=96 - tile.n), change(k=tile.k // 2, stages=6), change(warps=2), change(n=128, k=64))
    else:
        yield from (change(n=tile.n // 2), change(n=tile.n * 2, per_processor=1), change(k=tile.k // 2, stages=6))
        yield from (change(warps=12 - tile.warps, per_processor=1), change(stages=tile.stages + 1))


def _fp8_forms(site: Site, tile: Tile) -> Iterator[Tile]:
    change, fused = functools.partial(dataclasses.replace, tile), site.kind in ("activate", "differentiate")
    if tile.separate:
        return
    if fused:
        yield change(separate=True)
    if tile.m == FEW_ROWS:
        yield from (change(n=96 - tile.n), change(stages=4))
        return
    if site.method is Method.NATIVE and site.kind != "differentiate":
        yield change(m=192 - tile.m, warps=12 - tile.warps, per_processor=1 if tile.m == 64 else 2)
    yield from (change(tma=False), change(stages=3 if tile.per_processor > 1 else 6))


def _amd_forms(tile: Tile) -> Iterator[Tile]:
    if tile.mfma and not tile.separate:
        change = functools.partial(dataclasses.replace, tile)
        yield from (change(kpack=1), change(chiplets=1), change(mfma=32 if min(tile.m, tile.n) >= 32 else 16))
