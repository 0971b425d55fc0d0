"""Hopper. With a stacked gate whose F is no multiple of 128, FP8's activating GEMM spills outside its main loop."""

from dataclasses import replace

from ep_ops.lowering.target import Method
from ep_ops.lowering.triton.heuristics.config import FEW_ROWS, GemmConfig, GemmDesc
from ep_ops.lowering.triton.heuristics.tma import TmaHeuristics
from ep_ops.meta.sizes import cdiv


class Heuristics(TmaHeuristics):
    fp8_needs_k_contiguous = True

    def fp8(self, gemm: GemmDesc) -> GemmConfig:
        config = super().fp8(gemm)
        if gemm.method is not Method.NATIVE or gemm.is_derivative or config.m == FEW_ROWS:
            return config
        # Promotion to fp32 waits for a step's MMAs. Two programs share a processor, so that one's MMAs run meanwhile.
        config = replace(config, m=64, warps=4, per_processor=2)
        if gemm.kind == "activate":  # it has no register to spare for stages that a short loop never fills
            return replace(config, stages=min(config.stages, cdiv(gemm.k, config.k)))
        return config
