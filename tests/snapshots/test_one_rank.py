"""The project's own graphs. ``EXPECTTEST_ACCEPT=1 pytest tests/snapshots`` records a change that is meant."""

# ruff: noqa: E501

import torch
import torch._inductor.config
from expecttest import assert_expected_inline

import ep_ops
from ep_ops.testing import capture
from tests.lowering.triton.shapes import layer, meta
from tests.support.oracle import composed, fused

LAYER = layer(8192, 2048, 768, 32, 4)


def test_fused_ops():
    assert_expected_inline(
        str(capture(fused, *LAYER)),
        """\
# forward
input_0: bf16[32, 1536, 2048]
input_1: i64[8192, 4]
input_2: bf16[8192, 2048]
input_3: f32[8192, 4]
input_4: bf16[32, 2048, 768]
sort_routes: (i64[32], i32[32], i32[8192, 4], i32[32768]) = ep_ops.sort_routes(input_1, 32, 1, False, 32768, 'auto')
moe_forward: (bf16[8192, 2048], bf16[32768, 1536]) = ep_ops.moe_forward(input_2, input_3, input_0, input_4, None, None, sort_routes[0], sort_routes[1], sort_routes[2], sort_routes[3], 'swiglu', True, 'auto')
return moe_forward[0], input_0, input_2, input_3, input_4, sort_routes[0], sort_routes[1], sort_routes[2], sort_routes[3], moe_forward[1]

# backward
input_0: bf16[32, 1536, 2048]
input_2: bf16[8192, 2048]
input_3: f32[8192, 4]
input_4: bf16[32, 2048, 768]
sort_routes[0]: i64[32]
sort_routes[1]: i32[32]
sort_routes[2]: i32[8192, 4]
sort_routes[3]: i32[32768]
moe_forward[1]: bf16[32768, 1536]
grad_0: bf16[8192, 2048]
moe_backward: (bf16[8192, 2048], f32[8192, 4], bf16[32, 1536, 2048], bf16[32, 2048, 768], bf16[0], bf16[0]) = ep_ops.moe_backward(grad_0, moe_forward[1], input_2, input_3, input_0, input_4, None, None, sort_routes[0], sort_routes[1], sort_routes[2], sort_routes[3], 'swiglu', [True, True, True, True, False, False], [False, False], 'auto')
return moe_backward[2], moe_backward[0], moe_backward[1], moe_backward[3]

# saved_bytes: 134611328
""",
    )


def test_fused_on_sm_90():
    assert_expected_inline(
        str(capture(fused, *LAYER, stage="lowered", target="sm_90")),
        """\
# forward
count_routes_kernel[257](E=32, BLOCK=128, num_warps=4, num_stages=1)
scan_chunks_kernel[5](E=32, BC=128, BE=8)
lay_out_groups_kernel[1](E=32, ALIGN=1, LEAST=0, BLOCK=256)
place_routes_kernel[64](E=32, BLOCK=512)
schedule_kernel[3](E=32, BM=128, BG=16)
grouped_gemm_kernel[132](E=32, N=1536, K=2048, BM=128, BN=256, BK=64, TOP_K=4, EPILOGUE='activate', ZERO_TAIL=True, GATE='stacked', ACTIVATION='swiglu', B_TMA='paired', OUT_TMA=True, FLATTEN=True, num_warps=8, num_stages=4)
grouped_gemm_kernel[132](E=32, N=2048, K=768, BM=128, BN=256, BK=64, A_TMA=True, B_TMA='k', OUT_TMA=True, FLATTEN=True, num_warps=8, num_stages=4)
gather_sum_kernel[8192, 2](K=4, D=2048, BT=1, BD=1024, UNROLL=4, num_warps=4, num_stages=3)

# backward
schedule_kernel[3](E=32, BM=128, BG=16)
grouped_gemm_kernel[132](E=32, N=768, K=2048, BM=128, BN=128, BK=64, TOP_K=4, EPILOGUE='differentiate', GATE='stacked', ACTIVATION='swiglu', B_TMA='n', FLATTEN=True, PREFETCH=True, num_warps=8, num_stages=4)
grouped_wgrad_kernel[1536](E=32, M=2048, N=768, BM=128, BN=256, BK=64, TEAM=48, GATHERED='left', TOP_K=4, B_TMA=True, OUT_TMA=True, num_warps=8, num_stages=4)
inductor.pointwise(moe_backward) -> f32[32768, 1]
gather_sum_kernel[256](K=1, D=1, BT=128, BD=1, UNROLL=1, num_warps=4, num_stages=3)
inductor.pointwise(moe_backward) -> f32[8192, 4]
grouped_gemm_kernel[132](E=32, N=2048, K=1536, BM=128, BN=256, BK=64, A_TMA=True, B_TMA='n', OUT_TMA=True, FLATTEN=True, num_warps=8, num_stages=4)
gather_sum_kernel[8192, 2](K=4, D=2048, BT=1, BD=1024, UNROLL=4, num_warps=4, num_stages=3)
grouped_wgrad_kernel[1536](E=32, M=1536, N=2048, BM=256, BN=128, BK=64, TEAM=48, GATHERED='right', TOP_K=4, A_TMA=True, OUT_TMA=True, num_warps=8, num_stages=4)

# saved_bytes: 134611328
""",
    )


def test_decode_on_sm_100():
    graphs = capture(fused, *layer(4, 2048, 768, 32, 4, grad=False), stage="lowered", target="sm_100")
    assert_expected_inline(
        str(graphs),
        """\
# forward
sort_few_routes_kernel[8](E=32, ALIGN=1, LEAST=0, BINS=64, BE=4, BLOCK=256)
grouped_gemm_kernel[296](E=32, N=1536, K=2048, BM=16, BN=64, BK=128, TOP_K=4, EPILOGUE='activate', GATE='stacked', ACTIVATION='swiglu', num_warps=4, num_stages=4)
grouped_gemm_kernel[296](E=32, N=2048, K=768, BM=16, BN=64, BK=128, num_warps=4, num_stages=4)
gather_sum_kernel[4, 2](K=4, D=2048, BT=1, BD=1024, UNROLL=4, num_warps=4, num_stages=3)
""",
    )


@torch._inductor.config.patch(reorder_for_peak_memory=False)  # each release orders the last two steps in its own way
def test_composed_on_cpu():
    assert_expected_inline(
        str(capture(composed, *LAYER, stage="lowered")),
        """\
# forward
ep_ops.sort_routes
inductor.loops(gather) -> bf16[32768, 2048]
ep_ops.grouped_mm
inductor.loops(mul_silu_split) -> bf16[32768, 768]
ep_ops.grouped_mm
inductor.loops(gather_sum) -> bf16[8192, 2048]

# backward
inductor.loops(combine_backward) -> f32[8192, 4], bf16[32768, 2048]
ep_ops.grouped_mm
ep_ops.grouped_wgrad
inductor.loops(mul_silu_silu_backward_split) -> bf16[32768, 768], bf16[32768, 768]
ep_ops.grouped_mm
ep_ops.grouped_wgrad
inductor.loops(gather_sum) -> bf16[8192, 2048]

# saved_bytes: 419823744
""",
    )


def test_composed_and_summed_with_dynamic_shapes_on_gfx942():
    graphs = capture(lambda *args: composed(*args).sum(), *LAYER, stage="lowered", target="gfx942", dynamic=True)
    assert_expected_inline(
        str(graphs),
        """\
# forward
sort_few_routes_kernel[8 * min(1, max(0, 2049 + -4 * s0))](E=32, ALIGN=1, LEAST=0, BINS=64, BE=4, BLOCK=256)
count_routes_kernel[min(1, max(0, -2048 + 4 * s0)) * min(512, 1 + s0 // 32)](E=32, BLOCK=128, num_warps=4, num_stages=1)
scan_chunks_kernel[5 * min(1, max(0, -2048 + 4 * s0))](E=32, BC=128, BE=8)
lay_out_groups_kernel[min(1, max(0, -2048 + 4 * s0))](E=32, ALIGN=1, LEAST=0, BLOCK=256)
place_routes_kernel[(511 + 4 * s0) // 512 * min(1, max(0, -2048 + 4 * s0))](E=32, BLOCK=512)
ep_ops.opaque_assert
gather_kernel[s0, 2](K=4, D=2048, BR=4, BD=1024)
schedule_kernel[3](E=32, BM=128, BG=16)
ep_ops.opaque_assert
grouped_gemm_kernel[min(304, 12 * (s0 // 32) + 12 * min(33, 4 * s0))](E=32, N=1536, K=2048, BM=128, BN=128, BK=64, ZERO_TAIL=True, CHIPLETS=8, matrix_instr_nonkdim=16, kpack=2, num_warps=8, num_stages=2)
inductor.pointwise(mul_silu_split) -> bf16[4 * s0, 768]
grouped_gemm_kernel[min(304, 16 * (s0 // 32) + 16 * min(33, 4 * s0))](E=32, N=2048, K=768, BM=128, BN=128, BK=64, ZERO_TAIL=True, CHIPLETS=8, matrix_instr_nonkdim=16, kpack=2, num_warps=8, num_stages=2)
gather_sum_kernel[s0, 2](K=4, D=2048, BT=1, BD=1024, UNROLL=4, num_warps=2, num_stages=3)
inductor.reduction(sum) -> f32[512]
inductor.reduction(sum) -> bf16[]

# backward
combine_backward_kernel[s0](K=4, D=2048, BK=4, BD=1024)
zero_padding_kernel[(31 + 4 * s0) // 32](D=2048, BR=32, BD=128)
schedule_kernel[3](E=32, BM=128, BG=16)
ep_ops.opaque_assert
grouped_gemm_kernel[min(304, 6 * (s0 // 32) + 6 * min(33, 4 * s0))](E=32, N=768, K=2048, BM=128, BN=128, BK=64, ZERO_TAIL=True, CHIPLETS=8, matrix_instr_nonkdim=16, kpack=2, num_warps=8, num_stages=2)
grouped_wgrad_kernel[3072](E=32, M=2048, N=768, BM=128, BN=128, BK=64, TEAM=96, CHIPLETS=8, matrix_instr_nonkdim=16, kpack=2, num_warps=8, num_stages=2)
inductor.pointwise(cat_mul_silu_silu_backward_split) -> bf16[4 * s0, 1536]
grouped_gemm_kernel[min(304, 16 * (s0 // 32) + 16 * min(33, 4 * s0))](E=32, N=2048, K=1536, BM=128, BN=128, BK=64, ZERO_TAIL=True, CHIPLETS=8, matrix_instr_nonkdim=16, kpack=2, num_warps=8, num_stages=2)
grouped_wgrad_kernel[6144](E=32, M=1536, N=2048, BM=128, BN=128, BK=64, TEAM=192, CHIPLETS=8, matrix_instr_nonkdim=16, kpack=2, num_warps=8, num_stages=2)
gather_sum_kernel[s0, 2](K=4, D=2048, BT=1, BD=1024, UNROLL=4, num_warps=2, num_stages=3)

# saved_bytes: 419823744
""",
    )


def test_padded_product_on_sm_80():
    def padded_product(rows, weight, offsets):
        padded, padded_offsets = ep_ops.pad_groups(rows, offsets, 128)
        return ep_ops.unpad_groups(ep_ops.grouped_mm(padded, weight, padded_offsets), offsets, 128, rows.shape[0])

    args = meta(8192, 2048), meta(32, 768, 2048).mT, meta(32, dtype=torch.int32)
    assert_expected_inline(
        str(capture(padded_product, *args, stage="lowered", target="sm_80")),
        """\
# forward
ep_ops.index_padding
gather_kernel[3040, 2](K=1, D=2048, BR=4, BD=1024)
schedule_kernel[3](E=32, BM=128, BG=16)
grouped_gemm_kernel[108](E=32, N=768, K=2048, BM=128, BN=128, BK=64, ZERO_TAIL=True, num_warps=8, num_stages=4)
gather_kernel[512, 3](K=1, D=768, BR=16, BD=256)

# backward
gather_sum_kernel[3040, 3](K=1, D=768, BT=4, BD=256, UNROLL=1, num_warps=4, num_stages=3)
schedule_kernel[3](E=32, BM=128, BG=16)
grouped_gemm_kernel[108](E=32, N=2048, K=768, BM=128, BN=128, BK=64, ZERO_TAIL=True, num_warps=8, num_stages=4)
grouped_wgrad_kernel[3072](E=32, M=768, N=2048, BM=128, BN=128, BK=64, TEAM=96, num_warps=8, num_stages=4)
gather_sum_kernel[8192, 2](K=1, D=2048, BT=1, BD=1024, UNROLL=1, num_warps=4, num_stages=3)

# saved_bytes: 49888896
""",
    )
