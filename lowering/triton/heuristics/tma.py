"""What Hopper and Blackwell share: TMA, matrix instructions that read shared memory, and 227 KiB of that."""

from dataclasses import replace

import torch

from ep_ops.lowering.target import Method
from ep_ops.lowering.triton.heuristics.base import BaseHeuristics
from ep_ops.lowering.triton.heuristics.config import FEW_ROWS, GemmConfig, GemmDesc, tile_edge


class TmaHeuristics(BaseHeuristics):
    def can_flatten(self, gemm: GemmDesc) -> bool:
        """A long derivative needs branches between the epilogue's slices, and Triton flattens no loop that has one."""
        return not (gemm.is_derivative and gemm.long_activation)

    def fp8_epilogue_fits(self, gemm: GemmDesc) -> bool:
        """Whether the registers hold an FP8 GEMM's activation, or its derivative, beside the accumulators."""
        return True

    def many_rows(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        config = replace(config, tma=True, tma_store=not gemm.is_derivative, flatten=self.can_flatten(gemm))
        if gemm.is_derivative:  # it holds several values for each one of the accumulator, which rules out 256 columns
            return replace(config, prefetch=config.flatten)
        if gemm.m == 128 and gemm.n > 128 and (gemm.k > 512 or gemm.kind == "activate"):
            return replace(config, n=256)
        # After a short inner loop, the epilogue is much of the time. Two narrower programs hide each other's.
        return replace(config, stages=3, per_processor=2 if gemm.kind == "store" or gemm.m == 64 else 1)

    def wgrad(self, gemm: GemmDesc) -> GemmConfig:
        config = super().wgrad(gemm)
        if gemm.dtype == torch.float32 or gemm.k <= 256 or config.m < 64 or gemm.m % 8 or gemm.n % 8:
            return config
        # A gathered operand takes an address for each 16 bytes, so it gets the narrow side of the tile.
        m, n = config.m, config.n
        if gemm.gathered == "right" and n == 128:
            m = tile_edge(gemm.m, 256)
        elif m == 128:
            n = tile_edge(gemm.n, 256)
        flatten = not gemm.gathered  # in a flattened loop, Triton does not pipeline the gathered loads
        return replace(
            config, m=m, n=n, warps=8 if m * n >= 128 * 128 else 4, tma=True, tma_store=True, flatten=flatten
        )

    def fp8(self, gemm: GemmDesc) -> GemmConfig:
        config = super().fp8(gemm)
        if gemm.method not in (Method.NATIVE, Method.SCALED) or (config.m == FEW_ROWS and not gemm.has_activation):
            return config
        # With few rows, tiles that are a whole block wide would not fill the GPU.
        fused = gemm.m != FEW_ROWS and config.k == 128 and self.fp8_epilogue_fits(gemm)
        return replace(config, tma=True, separate=gemm.has_activation and not fused)

    def stages_in_registers(self, config: GemmConfig) -> int:
        return 0 if config.m >= 64 else 1  # smaller tiles use mma.sync
