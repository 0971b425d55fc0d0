"""The configurations that are worth timing against the default: each changes a choice that only a GPU can settle."""

import dataclasses
import functools
from collections.abc import Iterator

from ep_ops.lowering.target import Method
from ep_ops.lowering.triton.heuristics.config import FEW_ROWS, GemmConfig, GemmDesc


def is_usable(config: GemmConfig) -> bool:
    # An accumulator of more than 128 registers a thread spills.
    return 32 <= config.n <= 256 and 16 <= config.k <= 512 and config.m * config.n <= 128 * 32 * config.warps


def _other(value: int, first: int, second: int) -> int:
    return second if value == first else first


def plain_variants(gemm: GemmDesc, config: GemmConfig) -> Iterator[GemmConfig]:
    change = functools.partial(dataclasses.replace, config)
    if gemm.packed and gemm.m >= 64 and gemm.dtype.itemsize == 2:
        yield change(swap=not config.swap and not config.scaled_dot, scaled_dot=False)
        yield change(k=2 * config.k, stages=3)
    if config.tma:
        simple = functools.partial(change, flatten=False, specialize=False, prefetch=False)
        yield simple()
        # Two programs of one warp group each, whose epilogues and MMAs alternate.
        m, n = min(config.m, 128), min(config.n, 64 if gemm.is_derivative else 128)
        yield simple(m=m, n=n, warps=4, stages=3, per_processor=2, tma_store=False)
        yield from (change(specialize=False), change(prefetch=False), simple(tma=False, tma_store=False))
        if gemm.is_derivative:
            yield simple(n=2 * config.n)
            return
        yield change(m=m, n=128 if config.m * config.n > 128 * 128 else 256, stages=5, per_processor=1)
        yield change(k=config.k // 2, stages=8)
    elif gemm.m == FEW_ROWS and gemm.kind != "wgrad":
        yield from (change(n=_other(config.n, 32, 64)), change(k=config.k // 2, stages=6))
        yield from (change(warps=2), change(n=128, k=64))
    else:
        yield from (change(n=config.n // 2), change(n=config.n * 2, per_processor=1), change(k=config.k // 2, stages=6))
        yield from (change(warps=_other(config.warps, 4, 8), per_processor=1), change(stages=config.stages + 1))


def fp8_variants(gemm: GemmDesc, config: GemmConfig) -> Iterator[GemmConfig]:
    change = functools.partial(dataclasses.replace, config)
    if config.separate:
        return
    if gemm.has_activation:
        yield change(separate=True)
    if config.m == FEW_ROWS:
        yield from (change(n=_other(config.n, 32, 64)), change(stages=4))
        return
    if gemm.method is Method.NATIVE and not gemm.is_derivative:
        yield change(m=128, warps=8, per_processor=1) if config.m == 64 else change(m=64, warps=4, per_processor=2)
    yield from (change(tma=False), change(stages=3 if config.per_processor > 1 else 6))
