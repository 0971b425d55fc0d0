"""What a grouped GEMM is asked to compute, its description for the heuristics, and its launch, in any precision."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.steps import Update
from ep_ops.lowering.target import Target, inner_step, method
from ep_ops.lowering.triton.activation import activation_options, is_short
from ep_ops.lowering.triton.fp8.numbers import format_constant
from ep_ops.lowering.triton.fp8.rows import result_arguments
from ep_ops.lowering.triton.gemm.kernel import grouped_gemm_kernel
from ep_ops.lowering.triton.gemm.packed_loop import describe_packed, packed_arguments
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.lowering.triton.launch import Arguments, dot_precision, launch, named_strides
from ep_ops.lowering.triton.schedule import Schedule, gather_arguments
from ep_ops.lowering.triton.tiles import suits_output, suits_rows, weight_layout
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Operand, Routes
from ep_ops.meta.sizes import cdiv, least, static


class Epilogue(NamedTuple):
    """What becomes of a tile of ``alpha * (a @ b + lora) + bias``. All results are contiguous.

    - ``"store"``: it is ``out``.
    - ``"activate"``: it is ``pre``, and ``out`` is its activation.
    - ``"differentiate"``: the GEMM is ``dy @ w_out``. ``out`` is the gradient of ``pre``, ``scaled_hidden`` the
      activation times ``topk_weights``, and ``dots [R, column tiles]`` sums to the gradient of ``topk_weights``.
      ``d_captured [row tiles, n, F]``, which must start as zeros, sums to the gradient of ``captured``.

    An FP8 GEMM with an activation quantizes its results. ``rowwise`` and ``columnwise``, in the format of ``a``, then
    take the place of ``out``, and ``columnwise_hidden`` that of ``scaled_hidden``. Unwanted results are left out.
    """

    kind: str
    out: Tensor | None = None
    bias: Tensor | None = None
    lora: Update | None = None
    alpha: Tensor | float = 1.0
    zero_tail: bool = False  # clear the rows past the last group, of ``out`` or, when activating, of ``pre``
    activation: str | None = None
    pre: Tensor | None = None
    captured: Tensor | None = None  # the vectors that the activation reads
    d_captured: Tensor | None = None
    topk_weights: Tensor | None = None
    scaled_hidden: Tensor | None = None
    dots: Tensor | None = None
    rowwise: Quantized | None = None
    columnwise: Quantized | None = None
    columnwise_hidden: Quantized | None = None

    def activation_options(self) -> dict[str, str]:
        return activation_options(self.activation, self.kind == "differentiate")

    @property
    def gate(self) -> str:
        """How the GEMM's own columns hold a gate and its up values: "stacked", "interleaved" or "none"."""
        return self.activation_options()["GATE"] if self.kind == "activate" else "none"


class Gemm(NamedTuple):
    """``a [R, K] @ b [e, K, N]`` by groups. With ``routes``, ``a`` holds tokens, which are gathered as they load."""

    a: Operand  # if it has a format, both operands are FP8
    b: Operand  # if it alone has one, it is packed
    routes: Routes | None
    epilogue: Epilogue

    @property
    def passes(self) -> int:
        """The runs of the inner loop that make one tile.

        FP8 quantizes 128 features of an activation at a time. With a gate they take 256 columns, which would leave no
        registers for the second accumulator of FP8.
        """
        return 2 if self.a.format is not None and self.epilogue.gate != "none" else 1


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


def describe_fp8(gemm: GemmDesc, a: Format, b: Format, gpu: Target) -> GemmDesc:
    """``gemm``, for operands of these formats. The columns of both run along the dimension that is summed."""
    block = 0 if a.columns == b.columns == WHOLE else inner_step(a, b) or 0
    return gemm._replace(dtype=torch.uint8, method=method(a, b, gpu), block=block)


def grouped_gemm(gemm: Gemm, gpu: Target, config: GemmConfig, schedule: Schedule, active: int = 1) -> None:
    """Where a symbolic ``active`` is 0 at run time, nothing is launched."""
    a, b = gemm.a.tensor, gemm.b.tensor if gemm.b.data is None else gemm.b.data
    groups, depth, width = map(static, gemm.b.tensor.shape)
    if gemm.a.format is not None:
        inner_loop = _fp8_arguments(gemm, gpu, config)
    elif gemm.b.data is not None:
        inner_loop = packed_arguments(a, gemm.b, gemm.epilogue.gate == "stacked", gpu, config)
    else:
        inner_loop = _plain_arguments(gemm, config)
    # As many programs as run at once. Any more would start late, with a full share of the tiles still to do.
    tiles = schedule.capacity * cdiv(width, gemm.passes * config.n)
    launch(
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


def _plain_arguments(gemm: Gemm, config: GemmConfig) -> Arguments:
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


def dot_arguments(a: Format, b: Format, gpu: Target, config: GemmConfig) -> Arguments:
    """How to multiply FP8 operands, with formats as in :func:`describe_fp8`."""
    formats = {"A_FORMAT": format_constant(a, gpu), "B_FORMAT": format_constant(b, gpu)}
    return {**formats, "METHOD": method(a, b, gpu).value, "STAGES": config.stages}


def _fp8_arguments(gemm: Gemm, gpu: Target, config: GemmConfig) -> Arguments:
    """The scales, and the quantized results."""
    a, b, epilogue = gemm.a, gemm.b, gemm.epilogue
    assert a.format is not None and b.format is not None
    arguments: Arguments = {
        "a_scales": a.scale,
        "b_scales": b.scale,
        **named_strides(a.scale, "stride_as_m", "stride_as_k"),
        **named_strides(b.scale, "stride_bs_e", "stride_bs_k", "stride_bs_n"),
        **dot_arguments(a.format, b.format.transposed(), gpu, config),
        **result_arguments(row=epilogue.rowwise, column=epilogue.columnwise, hidden=epilogue.columnwise_hidden),
    }
    if config.tma:
        layout = weight_layout(b.tensor, paired=False)
        # The second pass may start halfway along N, and TMA starts only at multiples of 16 bytes.
        arguments["B_TMA"] = "none" if layout == "n" and gemm.passes == 2 and static(b.tensor.shape[2]) % 32 else layout
        arguments["A_TMA"] = gemm.routes is None and suits_rows(a.tensor)
    if epilogue.columnwise_hidden is not None:
        arguments["HIDDEN_FORMAT"] = format_constant(epilogue.columnwise_hidden.format, gpu)
    return arguments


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
