"""What CUDA refuses on the host and fake tensors let through: dtypes, mixed devices, long messages and large grids.

The table covers the ATen ops of ep_ops' own GPU path. A comment names each one's file in ``aten/src/ATen/native/cuda``.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ep_ops.lowering.target import Target


class Refused(AssertionError):
    """A GPU would raise an error here."""


_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_BOOL = frozenset({torch.bool})
_REAL = _FLOATS | _INTEGERS
_COMPLEX = frozenset({torch.complex64, torch.complex128})
_STANDARD = _REAL | _BOOL | _COMPLEX  # no FP8, and no unsigned integer wider than a byte

# The dtypes that an op's operands may have, or None for any. An in-place op goes by its plain name.
DTYPES: dict[str, frozenset[torch.dtype] | None] = {
    name: dtypes
    for names, dtypes in (
        ("empty empty_like empty_strided new_empty new_empty_strided set _unsafe_view promote_types", None),
        ("_to_copy clone copy _local_scalar_dense", None),  # Copy.cu
        ("fill zero zeros ones_like new_full new_ones new_zeros scalar_tensor", None),  # FillKernel.cu
        ("constant_pad_nd select_backward slice_backward", None),  # a fill and a copy
        ("cat stack", None),  # Shape.cu
        ("eq", None),  # CompareEQKernel.cu
        ("ge gt le lt", _REAL | _BOOL),  # CompareKernels.cu
        ("_assert_async where", _STANDARD),  # TensorCompare.cu
        ("clamp", _REAL),  # TensorCompare.cu
        ("add mul div", _STANDARD),  # BinaryMulKernel.cu, BinaryDivTrueKernel.cu, and add's generated kernel
        ("sub", _REAL | _COMPLEX),  # add's kernel
        ("pow", _REAL | _COMPLEX),  # PowKernel.cu
        ("floor_divide", _REAL),  # BinaryDivFloorKernel.cu
        ("remainder", _REAL),  # BinaryRemainderKernel.cu
        ("__lshift_ __rshift_", _INTEGERS),  # BinaryShiftOpsKernels.cu
        ("bitwise_and bitwise_or bitwise_not", _INTEGERS | _BOOL),  # BinaryBitwiseOpsKernels.cu, UnaryOpsKernel.cu
        ("exp rsqrt sigmoid", _STANDARD),  # UnaryOpsKernel.cu, UnarySpecialOpsKernel.cu
        ("nan_to_num sign", _REAL | _BOOL),  # UnaryOpsKernel.cu, UnarySignKernels.cu
        ("silu silu_backward log_sigmoid_forward log_sigmoid_backward", _FLOATS),  # Activation*Kernel.cu
        ("sigmoid_backward", _FLOATS),  # BinaryMiscBackwardOpsKernels.cu
        ("_softmax _softmax_backward_data", _FLOATS),  # SoftMax.cu
        ("_fused_rms_norm _fused_rms_norm_backward", _FLOATS),  # layer_norm_kernel.cu
        ("all any sum", _STANDARD),  # ReduceLogicKernel.cu, ReduceSumProdKernel.cu
        ("mean", _FLOATS | _COMPLEX),  # ReduceMomentKernel.cu
        ("amax amin logsumexp", _REAL | _BOOL),  # ReduceMaxValuesKernel.cu, ReduceMinValuesKernel.cu
        ("cumsum", _REAL | _COMPLEX),  # CumsumKernel.cu
        ("cummax", _REAL | _BOOL),  # CumminmaxKernel.cu
        ("sort topk", _REAL),  # Sort.cpp, TensorTopK.cu
        ("searchsorted", _REAL),  # Bucketization.cu
        ("arange", _REAL),  # RangeFactories.cu
        ("repeat_interleave", frozenset({torch.int32, torch.int64})),  # Repeat.cu, whose operand is the repeats
        ("index index_put index_select masked_fill", _STANDARD),  # IndexKernel.cu, Indexing.cu
        ("gather scatter scatter_add", _STANDARD),  # ScatterGatherKernel.cu
        ("mm addmm", _FLOATS | _COMPLEX),  # Blas.cpp
    )
    for name in names.split()
}

_SELECTORS = ("index", "indices", "mask", "condition")  # arguments whose dtypes the fake tensors check already
_MESSAGE_LIMIT = 255  # TensorCompare.cu
_GRID_LIMITS = (2**31 - 1, 65535, 65535)


def check_call(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], *, strict: bool) -> None:
    """Raise :class:`Refused` if CUDA would. An op that the table lacks passes, unless ``strict``."""
    named = {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)} | dict(kwargs)
    tensors = [
        (key, leaf) for key, value in named.items() for leaf in pytree.tree_leaves(value) if torch.is_tensor(leaf)
    ]
    made_on_gpu = getattr(named.get("device"), "type", None) == "cuda"
    if op.is_view or not (made_on_gpu or any(tensor.is_cuda for _, tensor in tensors)):
        return
    name = op._opname.removesuffix("_")
    if name not in DTYPES:
        if strict:
            raise Refused(f"{op} has no entry in {__name__}.DTYPES. Read its CUDA source, and add one.")
        return
    dtypes = [tensor.dtype for key, tensor in tensors if key not in _SELECTORS] + [named.get("dtype")]
    allowed = DTYPES[name]
    for dtype in dtypes:
        if allowed is not None and dtype is not None and dtype not in allowed:
            raise Refused(f"{op} has no CUDA kernel for {dtype}.")
    for key, tensor in tensors:
        if not tensor.is_cuda and not _may_be_on_host(op, key, tensor):
            raise Refused(f"{op} mixes devices: its argument {key} is on {tensor.device}.")
    if name == "_assert_async":
        _check_assertion(named["self"], named.get("assert_msg", ""))


def _may_be_on_host(op: torch._ops.OpOverload, argument: str, tensor: Tensor) -> bool:
    if op._opname in ("_to_copy", "copy_") or op._opname.startswith("new_") or argument == "indices":
        return True
    # A pointwise kernel takes a host scalar by value, which it cannot write. masked_fill takes only its value so.
    written = argument == "out" or (argument == "self" and op._opname.endswith("_"))
    by_value = argument == "value" or (torch.Tag.pointwise in op.tags and argument != "mask" and not written)
    return tensor.dim() == 0 and by_value


def _check_assertion(condition: Tensor, message: str) -> None:
    if condition.numel() != 1:
        raise Refused(f"A device assertion needs one value, but its condition has {condition.numel()}.")
    if (size := len(message.encode())) >= _MESSAGE_LIMIT:
        raise Refused(f"A device assertion's message has {size} bytes, but CUDA takes fewer than {_MESSAGE_LIMIT}.")


def check_launch(kernel: str, grid: Any, arguments: Mapping[str, Any], gpu: Target) -> None:
    """Raise :class:`Refused` if Triton could not launch ``kernel`` on ``gpu``. ``arguments`` include its options."""
    for name, value in arguments.items():
        for leaf in pytree.tree_leaves(value):
            tensor = leaf if isinstance(leaf, Tensor) else getattr(leaf, "base", None)  # of a tensor descriptor
            if isinstance(tensor, Tensor) and not tensor.is_cuda:
                raise Refused(f"{kernel} cannot reach its argument {name}, which is on {tensor.device}.")
    grid = tuple(grid(arguments) if callable(grid) else grid)
    if len(grid) > 3 or not all(0 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=False)):
        raise Refused(f"{kernel} has the grid {grid}, but the largest is {_GRID_LIMITS}.")
    if math.prod(grid) >= 2**31:
        raise Refused(f"{kernel} has the grid {grid}, whose size overflows the 32 bits of Triton's launcher.")
    if gpu.is_amd and grid[0] * arguments.get("num_warps", 4) * gpu.warp_size >= 2**32:
        raise Refused(f"{kernel} has the grid {grid}, but ROCm takes fewer than 2**32 threads along an axis.")
