"""The rules that suit any GPU with matrix instructions. An architecture's file overrides those that it can better."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ep_ops.lowering.target import Method, Target
from ep_ops.lowering.triton.heuristics.config import FEW_ROWS, GemmConfig, GemmDesc, tile_edge
from ep_ops.lowering.triton.heuristics.variants import fp8_variants, plain_variants
from ep_ops.meta.sizes import COLUMN_TILE, cdiv


class BaseHeuristics:
    """Each rule asks for the stages and programs that it would like. :meth:`fit_shared_memory` then cuts them down."""

    fp8_needs_k_contiguous = False  # whether the FP8 matrix instructions cannot transpose a weight

    def __init__(self, gpu: Target) -> None:
        self.gpu = gpu

    def choose(self, gemm: GemmDesc) -> GemmConfig:
        if gemm.method is not None:
            return self.fp8(gemm)
        if gemm.kind == "wgrad":
            return self.wgrad(gemm)
        return self.packed(gemm) if gemm.packed else self.plain(gemm)

    def plain(self, gemm: GemmDesc) -> GemmConfig:
        """For operands in bf16, fp16 or fp32."""
        m, n, k = gemm.m, gemm.n, gemm.k
        if gemm.dtype == torch.float32:
            warps = 8 if m == 64 and gemm.is_derivative else 4
            return GemmConfig(m, tile_edge(n, 64, 32), tile_edge(k, 32), warps, stages=3)
        if m == FEW_ROWS:
            return self.few_rows(gemm, 128)
        config = GemmConfig(m, tile_edge(n, 128, 32), tile_edge(k, 64), warps=m // 16, stages=4)
        if n % 8 or k % 8:  # rows are not 16-byte aligned, so values are loaded singly, and each takes an address
            return replace(config, n=tile_edge(n, 64 if gemm.is_derivative else 128, 32), k=tile_edge(k, 32))
        return self.many_rows(gemm, config)

    def many_rows(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        """Improve ``config`` for the case that matters most in training: many aligned rows of 16-bit values."""
        return config

    def few_rows(self, gemm: GemmDesc, step: int) -> GemmConfig:
        """For decoding. The tile is narrow and deep where wider ones would leave processors with nothing to read."""
        if gemm.groups * cdiv(gemm.n, 64) >= 2 * self.gpu.processors:
            n, k = tile_edge(gemm.n, 64, 32), tile_edge(gemm.k, step)
            return GemmConfig(FEW_ROWS, n, k, warps=4, stages=4, per_processor=2)
        if 4 * step < gemm.k <= 6 * step:  # three long steps would be unrolled, and their addresses would spill
            return GemmConfig(FEW_ROWS, 32, step, warps=4, stages=7, per_processor=3)
        return GemmConfig(FEW_ROWS, 32, tile_edge(gemm.k, 2 * step), warps=4, stages=4, per_processor=3)

    def packed(self, gemm: GemmDesc) -> GemmConfig:
        """For a packed weight. Its codes are widened in registers, so neither TMA nor flattening applies."""
        config = self.plain(gemm)
        if gemm.m == FEW_ROWS or gemm.dtype == torch.float32:
            # A derivative and the widened codes together need more registers than four warps have.
            warps = 8 if gemm.is_derivative and config.m == 128 else config.warps
            return replace(config, k=min(config.k, 128), warps=warps)
        return self.packed_many_rows(gemm, GemmConfig(config.m, min(config.n, 128), config.k, config.warps, stages=4))

    def packed_many_rows(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        """As :meth:`many_rows`, for a packed weight."""
        return config

    def wgrad(self, gemm: GemmDesc) -> GemmConfig:
        """For a weight gradient, whose ``k`` counts a group's rows."""
        if gemm.dtype == torch.float32:
            return GemmConfig(tile_edge(gemm.m, 64), tile_edge(gemm.n, 64), min(gemm.k, 32), warps=4, stages=3)
        m, n = tile_edge(gemm.m, 128), tile_edge(gemm.n, 128)
        # With short groups, writing the result is the cost. With two stages, programs share a processor and so
        # overlap their stores.
        return GemmConfig(m, n, min(gemm.k, 64), warps=8 if m * n >= 128 * 128 else 4, stages=4 if gemm.k > 256 else 2)

    def fp8(self, gemm: GemmDesc) -> GemmConfig:
        """For FP8 operands, in a weight gradient too. An activation runs in kernels of its own."""
        # The partial sums that are promoted to fp32 take a second accumulator, which rules out 256 columns.
        m, n, k = gemm.m, tile_edge(gemm.n, 128, 32), gemm.block or 128
        if gemm.method is Method.SCALED:
            m, n, k = 128, 128, 128
        elif gemm.method is Method.DEQUANTIZED:
            n, k = min(n, 64), 32
        elif gemm.method is Method.WIDENED:  # both operands are widened in registers
            k = min(k, 64)
        if gemm.kind in ("wgrad", "differentiate"):
            m = 128
        if gemm.has_activation:  # its result is quantized tile by tile, so a tile must hold whole blocks
            n = COLUMN_TILE
        elif m == FEW_ROWS:
            return replace(self.few_rows(gemm, k), k=k, stages=5)
        warps, programs = (8, 1) if m == 128 else (4, 2)
        return GemmConfig(m, n, k, warps, 4 if k > 32 else 6, programs, separate=gemm.has_activation)

    def variants(self, gemm: GemmDesc, config: GemmConfig) -> Iterator[GemmConfig]:
        """What the tuner may try in place of ``config``."""
        return fp8_variants(gemm, config) if gemm.method else plain_variants(gemm, config)

    def stages_in_registers(self, config: GemmConfig) -> int:
        """The stages that take no shared memory. ``mma.sync`` holds the current step's operands in registers."""
        return 1

    def fit_shared_memory(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        """``config`` with as many of its stages, and then of its programs, as a multiprocessor holds."""
        stage_bytes = (config.m + config.n) * (config.k * gemm.dtype.itemsize + (4 if gemm.block else 0))
        # Results pass through shared memory on their way out, 128 bytes of a row at a time or, without TMA, 256.
        epilogue_bytes = config.m * (128 if config.tma_store else 256)
        if config.flatten or config.tma_store:  # the operands' buffers are in use meanwhile
            available = (self.gpu.shared_memory + 1024) // config.per_processor - 2048 - epilogue_bytes
        else:
            available, epilogue_bytes = self.gpu.shared_memory // config.per_processor - 1024, 0
        in_registers = self.stages_in_registers(config)
        stages = max(min(config.stages, available // stage_bytes + in_registers), 2)
        resident = self.gpu.resident(config.warps, 128, (stages - in_registers) * stage_bytes + epilogue_bytes)
        return replace(config, stages=stages, per_processor=max(min(resident, config.per_processor), 1))
