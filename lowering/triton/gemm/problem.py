"""What a grouped GEMM is asked to compute."""

from typing import NamedTuple

from torch import Tensor

from ep_ops.lowering.layer import Update
from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.triton.activation import activation_options
from ep_ops.meta.operands import Operand, Routes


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
