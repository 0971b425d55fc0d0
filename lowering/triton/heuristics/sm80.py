"""Ampere, and the later NVIDIA GPUs that also multiply with ``mma.sync``, such as sm_89 and sm_120."""

from dataclasses import replace

from ep_ops.lowering.triton.heuristics.base import BaseHeuristics
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.meta.packing import ELEMENTS


class Heuristics(BaseHeuristics):
    def packed_many_rows(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        # mma.sync keeps both operands in registers, which leaves too few for a table of levels and LoRA's addresses.
        has_table = ELEMENTS[gemm.packed].dtype is None
        return replace(config, k=min(config.k, 32)) if has_table and gemm.has_lora else config
