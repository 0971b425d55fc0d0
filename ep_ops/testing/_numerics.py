"""Makes Triton's interpreter compute as a GPU does.

NumPy has no bf16 or FP8, so the interpreter holds their bits as integers. Left alone, it does arithmetic on those
bits, truncates where it should round, and saturates FP8 wrongly, all without a word. Here torch does the conversions.
"""

import contextlib
import types
from collections.abc import Iterator, Sequence
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from numpy.typing import ArrayLike
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_NARROW = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5: torch.float8_e5m2,
}


def _widened(handle: TensorHandle) -> TensorHandle:
    dtype = _NARROW.get(handle.dtype.scalar)
    if dtype is None:
        return handle
    bits = torch.from_numpy(np.array(handle.data).view(f"int{8 * dtype.itemsize}"))
    return TensorHandle(bits.view(dtype).float().numpy(), tl.float32)


def _narrowed(values: ArrayLike, scalar: tl.dtype) -> TensorHandle:
    dtype = _NARROW[scalar]
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype.itemsize == 1:  # the hardware's conversion to FP8 saturates
        wide = wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    bits = wide.to(dtype).view(torch.int8 if dtype.itemsize == 1 else torch.int16).numpy()
    return TensorHandle(bits.view(f"uint{8 * dtype.itemsize}"), scalar)


def _dot(builder: object, a: TensorHandle, b: TensorHandle, total: TensorHandle, *precision: object) -> TensorHandle:
    """Sums every element in one order. With matmul, BLAS would pick it by the processor and by a row's place."""
    left, right = (np.ascontiguousarray(_widened(operand).data, total.data.dtype) for operand in (a, b))
    return TensorHandle(np.einsum("...mk,...kn->...mn", left, right) + total.data, total.dtype.scalar)


def _assembly(code: str, constraints: str, operands: Sequence[tl.tensor], *_: object, **__: object) -> tl.tensor:
    """The few pieces of inline PTX that our kernels use."""
    if "@p trap" in code:
        assert int(operands[0]) >= 0, "The kernel traps."
        return operands[0]
    if code.startswith("cvt.rna.tf32.f32 "):
        rounded = (operands[0].to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(tl.float32, bitcast=True)
        return tl.where(operands[0] == operands[0], rounded, operands[0])
    if not code.startswith("cvt.rn.bf16x2.f32 "):
        raise NotImplementedError(f"The interpreter cannot run the assembly {code!r}.")
    if len(operands) == 1:
        return operands[0].to(tl.bfloat16)
    low, high = (each.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32) for each in operands)
    return low | high << 16


@contextlib.contextmanager
def exact_numerics() -> Iterator[None]:
    """Patch the interpreter for the length of the block."""
    plain_cast, plain_binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    plain_patch, plain_patch_core = interpreter._patch_lang_tensor, interpreter._patch_lang_core
    plain_offset = interpreter.interpreter_semantic._convert_elem_to_ir_value

    def offset(value: object, require_i64: bool) -> object:
        # Here a constexpr minus a tensor is a constexpr that holds a tensor, which Triton 3.9 refuses as an offset.
        inner = value.value if isinstance(value, tl.constexpr) else None
        return plain_offset(inner if isinstance(inner, tl.tensor) else value, require_i64)

    def cast(builder: InterpreterBuilder, source: TensorHandle, to: tl.dtype, rounding: object = None) -> TensorHandle:
        source = _widened(source)
        return _narrowed(source.data, to.scalar) if to.scalar in _NARROW else plain_cast(builder, source, to)

    def binary(builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, operation: np.ufunc) -> TensorHandle:
        result = plain_binary(builder, _widened(a), _widened(b), operation)
        if result.data.dtype == bool:  # a comparison comes back typed as its operands
            return TensorHandle(result.data, tl.int1)
        return _narrowed(result.data, a.dtype.scalar) if a.dtype.scalar in _NARROW else result

    def patch_tensor(tensor: type[tl.tensor], scope: "interpreter._LangPatchScope") -> None:
        plain_patch(tensor, scope)
        # A loaded loop bound is an array of one element, which int() refuses from NumPy 2.4 on.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_core(language: types.ModuleType, scope: "interpreter._LangPatchScope") -> None:
        plain_patch_core(language, scope)
        scope.set_attr(language, "inline_asm_elementwise", _assembly)
        to_ir = language.dtype.to_ir  # before Triton 3.8, it does not know AMD's FP8
        scope.set_attr(language.dtype, "to_ir", lambda self, to: self if self.is_fp8e4b8() else to_ir(self, to))

    with (
        mock.patch.multiple(
            InterpreterBuilder,
            create=True,
            cast_impl=cast,
            create_fp_to_fp=cast,
            binary_op=binary,
            create_dot=_dot,
            get_bf16=lambda builder, value: _narrowed([value], tl.bfloat16),
        ),
        mock.patch.multiple(interpreter, _patch_lang_tensor=patch_tensor, _patch_lang_core=patch_core),
        mock.patch.object(interpreter.interpreter_semantic, "_convert_elem_to_ir_value", offset),
    ):
        yield
