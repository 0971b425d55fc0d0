"""Tells which weights are packed, and refuses the tensor subclasses that no kernel can read."""

from typing import Any

import torch
from torch import Tensor, nn

from ep_ops._arguments import autocast, is_dtensor
from ep_ops._ops import gemm
from ep_ops._weights import torchao
from ep_ops._weights.base import unguarded
from ep_ops._weights.packed import PackedTensor, operand_of
from ep_ops.meta import checks
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import Operand, stand_in

SUPPORTED = (
    "Expert weights may be plain tensors, ep_ops.quant.PackedTensor, ep_ops.fp8.QuantizedTensor, torchao's "
    f"weight-only {', '.join(torchao.READERS)}, or DTensors of these."
)
_passing: set[type] = set()


def weight_operand(name: str, weight: Any, dims: str, recipe: Recipe | None) -> tuple[Tensor, Operand, bool]:
    """``weight [dims]`` after autocast; its operand, but for a ``recipe``; and whether it is or will be quantized.

    An integration may give the :func:`packed_operand` itself, which it can transpose though torchao's tensors cannot.
    """
    packed = weight if isinstance(weight, Operand) else packed_operand(name, weight, dims)
    if packed is None:
        weight = autocast(weight) if recipe is None else weight
        return weight, Operand(weight), recipe is not None
    if recipe is not None:
        raise ValueError(
            f"{name} is packed, so it multiplies plain activations. It goes with neither fp8= nor a QuantizedTensor."
        )
    if isinstance(weight, Operand) and weight.data is not None and weight.format is not None:
        weight = stand_in(weight.data, weight.format, torch.float32)
    return weight, packed, True


def packed_operand(name: str, weight: Tensor, dims: str) -> Operand | None:
    """None unless ``weight`` is packed."""
    kind = type(weight)
    if kind is Tensor or kind is nn.Parameter or not isinstance(weight, Tensor):
        return None
    checks.tensor(name, weight, dims)
    if isinstance(weight, PackedTensor):
        return operand_of(weight)
    package, kind_name = _origin(kind)
    if package == "torchao":
        if kind_name not in torchao.READERS:
            raise TypeError(f"{name} is torchao's {kind_name}, which ep_ops cannot multiply. {SUPPORTED}")
        return torchao.read(name, unguarded(weight), kind_name)
    if package not in ("torch", "ep_ops") and not torch.compiler.is_compiling():
        _check_passes_ops_on(name, weight)
    return None


def is_packed(weight: Any) -> bool:
    """Whether ``weight``, or its local tensor, is a ``PackedTensor`` or one of torchao's that run as they are."""
    kind = type(weight.to_local() if is_dtensor(weight) else weight)
    if kind is Tensor or kind is nn.Parameter:
        return False
    package, name = _origin(kind)
    return kind is PackedTensor or (package == "torchao" and name in torchao.READERS)


def _origin(kind: type) -> tuple[str, str]:
    return kind.__module__.partition(".")[0], kind.__name__


def _check_passes_ops_on(name: str, weight: Tensor) -> None:
    """A subclass that runs any op on the tensors inside it works. Only a call tells: a GEMM of no rows."""
    kind = type(weight)
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or kind in _passing:
        return
    rows = torch.empty(0, weight.shape[1], dtype=weight.dtype, device=weight.device)
    offsets = torch.zeros(weight.shape[0], dtype=torch.int32, device=weight.device)
    try:
        with torch.no_grad():
            gemm.grouped_mm(rows, weight, offsets, None, weight.dtype, "reference")
    except Exception as error:
        raise TypeError(f"{name} is a {kind.__name__}, which ep_ops cannot multiply. {SUPPORTED}") from error
    _passing.add(kind)
