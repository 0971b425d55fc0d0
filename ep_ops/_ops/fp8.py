"""The FP8 ops. Bytes carry no gradient, so the formulas that use these live beside the functions, in ``ep_ops.fp8``."""

from ep_ops._ops.library import define
from ep_ops.meta import fp8_fakes

_LAYOUT = (
    "Tensor? b_in, Tensor? b_out, Tensor offsets, Tensor row_of_route, Tensor route_of_row, str casts, str activation"
)

quantize = define("fp8_quantize(Tensor x, str casts, str backend) -> (Tensor, Tensor)", fp8_fakes.fp8_quantize)
dequantize = define(
    "fp8_dequantize(Tensor data, Tensor scale, str casts, ScalarType dtype, str backend) -> Tensor",
    fp8_fakes.fp8_dequantize,
)
grouped_mm = define(
    "fp8_grouped_mm(Tensor a, Tensor? a_scale, Tensor b, Tensor? b_scale, Tensor offsets, Tensor? bias, str casts,"
    " ScalarType dtype, str backend) -> Tensor",
    fp8_fakes.fp8_grouped_mm,
)
grouped_wgrad = define(
    "fp8_grouped_wgrad(Tensor a, Tensor b, Tensor offsets, str casts, ScalarType dtype, str backend) -> Tensor",
    fp8_fakes.fp8_grouped_wgrad,
)
moe_forward = define(
    "fp8_moe_forward(Tensor x, Tensor x_scale, Tensor weights, Tensor w_in, Tensor? w_in_scale, Tensor w_out,"
    f" Tensor? w_out_scale, {_LAYOUT}, ScalarType dtype, bool keep_pre, str backend) -> (Tensor, Tensor)",
    fp8_fakes.fp8_moe_forward,
)
moe_backward = define(
    "fp8_moe_backward(Tensor dy, Tensor? pre, Tensor x, Tensor x_scale, Tensor weights, Tensor? w_in,"
    " Tensor? w_in_scale, Tensor back_in, Tensor? back_in_scale, Tensor back_out, Tensor? back_out_scale,"
    f" {_LAYOUT}, bool[] needs, bool[] transposed, ScalarType in_dtype, ScalarType out_dtype, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fp8_fakes.fp8_moe_backward,
)
