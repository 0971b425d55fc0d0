"""Blackwell for data centres. Its accumulators lie in tensor memory, so the epilogue can have warps of its own.

In inference, the activating GEMM may spill up to 16 bytes a tile.
"""

from dataclasses import replace

from ep_ops.lowering.target import Method
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc, tile_edge
from ep_ops.lowering.triton.heuristics.tma import TmaHeuristics
from ep_ops.meta.packing import E2M1, ELEMENTS


class Heuristics(TmaHeuristics):
    def can_flatten(self, gemm: GemmDesc) -> bool:
        """Triton specializes no epilogue that has branches between its slices, or a matrix product of its own."""
        return not (gemm.long_activation or gemm.has_lora)

    def fp8_epilogue_fits(self, gemm: GemmDesc) -> bool:
        return gemm.method is Method.SCALED or not gemm.is_derivative

    def many_rows(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        # Triton 3.6 cannot specialize the derivative's sum after a single step, which has no loads to overlap anyway.
        if gemm.is_derivative and gemm.k <= config.k and not gemm.long_activation:
            return config
        if gemm.m != 128 or not self.can_flatten(gemm):
            return super().many_rows(gemm, config)
        # The other warps leave the epilogue about 200 registers. Each thing that needs more halves the tile.
        n = tile_edge(gemm.n, 256 >> (gemm.is_derivative + gemm.bias_or_interleaved), 32)
        return replace(config, n=n, tma=True, tma_store=not gemm.is_derivative, flatten=True, specialize=True)

    def packed_many_rows(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        element = ELEMENTS[gemm.packed]
        is_e2m1 = element.dtype == E2M1.dtype and not element.high_first
        return replace(config, scaled_dot=is_e2m1 and not gemm.packed_transposed and gemm.m == 128)

    def wgrad(self, gemm: GemmDesc) -> GemmConfig:
        config = super().wgrad(gemm)
        return replace(config, specialize=config.flatten and config.m == 128)
