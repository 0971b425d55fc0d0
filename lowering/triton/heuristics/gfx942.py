"""The MI300 series. The Inductor of torch 2.11 does not pass ``kpack`` on to Triton."""

from collections.abc import Iterator
from dataclasses import replace

from ep_ops.lowering.triton.heuristics import amd
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc


class Heuristics(amd.Heuristics):
    def choose(self, gemm: GemmDesc) -> GemmConfig:
        config = super().choose(gemm)
        # 16 x 16 instructions draw less power than 32 x 32, and kpack makes reads of shared memory 16 bytes wide.
        return replace(config, mfma=16, kpack=2 if gemm.dtype.itemsize == 2 and config.k > 16 else 1, chiplets=8)

    def variants(self, gemm: GemmDesc, config: GemmConfig) -> Iterator[GemmConfig]:
        yield from super().variants(gemm, config)
        if not config.separate:
            mfma = 32 if min(config.m, config.n) >= 32 else 16
            yield from (replace(config, kpack=1), replace(config, chiplets=1), replace(config, mfma=mfma))
