"""The inner loop of a GEMM in bf16, fp16 or fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton.gemm.descriptors import load_step, suits_output, suits_rows, weight_layout
from ep_ops.lowering.triton.gemm.problem import Gemm
from ep_ops.lowering.triton.heuristics.config import GemmConfig
from ep_ops.lowering.triton.launch import Arguments
from ep_ops.lowering.triton.tiles import column_slices
from ep_ops.meta.sizes import static


@triton.jit
def _with_four_warps(token):
    """Returns ``token``, in a way that gives a specialized gather four warps. Two would hold 64 tokens each, and spill.

    Triton has no option for this. It counts the warps from their largest tensor, so this passes through a large one,
    whose copies LLVM drops. A reduction would do too, but Triton 3.6 cannot specialize one.
    """
    return tl.reshape(column_slices(tl.broadcast_to(token[:, None], [token.shape[0], 64]), 1)[0], token.shape)


@triton.jit
def plain_product(
    a_tile, a_blocks, b_tile, b_blocks, source, routed, exists, group, top, tile_n, stride_a_k, stride_b_k,
    K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATHERED: tl.constexpr, PRECISION: tl.constexpr,
    A_TMA: tl.constexpr, B_TMA: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """A tile of ``a @ b``, from the operands that :func:`load_step` takes."""
    token = tl.where(routed, source, -1) if GATHERED else None
    if SPECIALIZE and GATHERED:
        token = _with_four_warps(token)
    acc, inner = tl.zeros([a_tile.shape[0], BN], tl.float32), tl.arange(0, BK).to(tl.int64)
    for k in range(0, K, BK):
        left, right = load_step(
            a_tile, a_blocks, b_tile, b_blocks, token, routed, exists, group, top, tile_n * BN, inner, k,
            stride_a_k, stride_b_k, K, BN, BK, A_TMA, B_TMA,
        )  # fmt: skip
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    return acc


def dot_precision(like: Tensor) -> str:
    """fp32 GEMMs follow torch's own TF32 setting."""
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and not target_of(like.device).is_amd else "ieee"


def plain_arguments(gemm: Gemm, config: GemmConfig) -> Arguments:
    """Of the techniques that ``config`` asks for, those that the operands' layouts allow."""
    a, b, out, pre = gemm.a.tensor, gemm.b.tensor, gemm.epilogue.out, gemm.epilogue.pre
    if not config.tma:
        return {"PRECISION": dot_precision(a)}
    a_tma = suits_rows(a) and (gemm.routes is None or config.specialize)  # a gather by TMA needs a warp to itself
    b_tma = weight_layout(b, paired=gemm.epilogue.gate == "stacked")
    return {
        "PRECISION": dot_precision(a),
        "A_TMA": a_tma,
        "B_TMA": b_tma,
        "OUT_TMA": config.tma_store and out is not None and suits_output(out, static(out.shape[1])),
        "FLATTEN": config.flatten,
        "SPECIALIZE": config.specialize and a_tma and b_tma != "none",
        "PREFETCH": config.prefetch and static(b.shape[2]) % 8 == 0 and pre is not None and suits_rows(pre),
    }
