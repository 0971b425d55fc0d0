"""Describes a grouped GEMM to the heuristics, and launches it, whatever its operands are."""

from torch import Tensor

from ep_ops.lowering.target import Target
from ep_ops.lowering.triton.activation import is_short
from ep_ops.lowering.triton.fp8.dots import describe_fp8
from ep_ops.lowering.triton.gemm.fp8_loop import fp8_arguments
from ep_ops.lowering.triton.gemm.kernel import grouped_gemm_kernel
from ep_ops.lowering.triton.gemm.packed_loop import describe_packed, packed_arguments
from ep_ops.lowering.triton.gemm.plain_loop import plain_arguments
from ep_ops.lowering.triton.gemm.problem import Epilogue, Gemm
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.lowering.triton.launch import Arguments, launch_by_name, named_strides
from ep_ops.lowering.triton.schedule import Schedule, gather_arguments
from ep_ops.meta.sizes import cdiv, least, static


def describe(gemm: Gemm, gpu: Target, height: int, busy_groups: int) -> GemmDesc:
    a, b, epilogue = gemm.a, gemm.b, gemm.epilogue
    _, depth, width = map(static, b.tensor.shape)
    gathered, has_lora = "" if gemm.routes is None else "left", epilogue.lora is not None
    desc = GemmDesc(epilogue.kind, a.tensor.dtype, height, width, depth, gathered, busy_groups, has_lora=has_lora)
    if a.format is not None and b.format is not None:
        return describe_fp8(desc, a.format, b.format.transposed(), gpu)
    if epilogue.activation is not None:
        options = epilogue.activation_options()
        desc = desc._replace(
            bias_or_interleaved=epilogue.bias is not None or options["GATE"] == "interleaved",
            long_activation=not is_short(options["ACTIVATION"]),
        )
    return desc if b.data is None else describe_packed(desc, b)


def grouped_gemm(gemm: Gemm, gpu: Target, config: GemmConfig, schedule: Schedule, active: int = 1) -> None:
    """Where a symbolic ``active`` is 0 at run time, nothing is launched."""
    a, b = gemm.a.tensor, gemm.b.tensor if gemm.b.data is None else gemm.b.data
    groups, depth, width = map(static, gemm.b.tensor.shape)
    if gemm.a.format is not None:
        inner_loop = fp8_arguments(gemm, gpu, config)
    elif gemm.b.data is not None:
        inner_loop = packed_arguments(gemm, gpu, config)
    else:
        inner_loop = plain_arguments(gemm, config)
    # As many programs as run at once. Any more would start late, with a full share of the tiles still to do.
    tiles = schedule.capacity * cdiv(width, gemm.passes * config.n)
    launch_by_name(
        grouped_gemm_kernel,
        (least(tiles, gpu.free_processors * config.per_processor) * active,),
        a=a,
        b=b,
        a_rows=a.shape[0],
        **named_strides(a, "stride_a_m", "stride_a_k"),
        **named_strides(b, "stride_b_e", "stride_b_k", "stride_b_n"),
        E=groups,
        N=width,
        K=depth,
        **inner_loop,
        **schedule.arguments(),
        **gather_arguments(gemm.routes),
        **_epilogue_arguments(gemm.epilogue),
        **config.options(),
    )


def _epilogue_arguments(epilogue: Epilogue) -> Arguments:
    arguments: Arguments = {
        "EPILOGUE": epilogue.kind,
        "ZERO_TAIL": epilogue.zero_tail,
        **epilogue.activation_options(),
        **named_strides(epilogue.bias, "stride_bias_e", "stride_bias_n"),
    }
    for name in ("out", "bias", "pre", "captured", "d_captured", "topk_weights", "scaled_hidden", "dots"):
        arguments[name] = getattr(epilogue, name)
    if isinstance(epilogue.alpha, Tensor):
        # With a dimension: Inductor passes a CPU tensor that has none as a number, which the interpreter cannot load.
        arguments["alpha"] = epilogue.alpha.view(1)
    else:
        arguments["ALPHA"] = epilogue.alpha
    if epilogue.lora is not None:
        factor = epilogue.lora.factor
        arguments |= {"lora_rows": epilogue.lora.narrow, "lora_factor": factor, "RANK": static(factor.shape[1])}
        arguments |= zip(("FACTOR_E", "FACTOR_K", "FACTOR_N"), map(static, factor.stride()), strict=True)
    return arguments
