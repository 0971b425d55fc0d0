"""AMD GPUs that have no file of their own."""

from dataclasses import replace

from ep_ops.lowering.triton.heuristics.base import BaseHeuristics
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc


class Heuristics(BaseHeuristics):
    def packed(self, gemm: GemmDesc) -> GemmConfig:
        """The register file is twice NVIDIA's, so the widened codes need no more warps."""
        return replace(super().packed(gemm), warps=self.plain(gemm).warps)

    def fit_shared_memory(self, gemm: GemmDesc, config: GemmConfig) -> GemmConfig:
        """Every tile gets two stages, as shared memory is small."""
        return super().fit_shared_memory(gemm, replace(config, stages=2))
