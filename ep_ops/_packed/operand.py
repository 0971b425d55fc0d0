"""Tells which weights are packed, and refuses the tensor subclasses that no kernel can read."""

import torch
from torch import Tensor, nn

from ep_ops._arguments import autocast
from ep_ops._ops import gemm
from ep_ops._packed import torchao
from ep_ops._packed.tensor import PackedTensor, operand_of
from ep_ops.meta import checks
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import Operand

SUPPORTED = (
    "Expert weights may be plain tensors, ep_ops.quant.PackedTensor, ep_ops.fp8.QuantizedTensor, torchao's "
    f"weight-only {', '.join(torchao.READERS)}, or DTensors of these."
)


def weight_operand(name: str, weight: Tensor, dims: str, recipe: Recipe | None) -> tuple[Tensor, Operand, bool]:
    """``weight [dims]`` after autocast; its operand, but for a ``recipe``; and whether it is or will be quantized."""
    packed = _packed(name, weight, dims)
    if packed is None:
        weight = autocast(weight) if recipe is None else weight
        return weight, Operand(weight), recipe is not None
    if recipe is not None:
        raise ValueError(
            f"{name} is packed, so it multiplies plain activations. It goes with neither fp8= nor a QuantizedTensor."
        )
    return weight, packed, True


def _packed(name: str, weight: Tensor, dims: str) -> Operand | None:
    kind = type(weight)
    if kind is Tensor or kind is nn.Parameter or not isinstance(weight, Tensor):
        return None
    checks.tensor(name, weight, dims)
    if isinstance(weight, PackedTensor):
        return operand_of(weight)
    package = _package(kind)
    if is_torchaos(kind):
        return torchao.read(name, weight, kind.__name__)
    if package == "torchao":
        raise TypeError(f"{name} is torchao's {kind.__name__}, which ep_ops cannot multiply. {SUPPORTED}")
    if package not in ("torch", "ep_ops") and not torch.compiler.is_compiling():
        _check_passes_ops_on(name, weight)
    return None


def is_torchaos(kind: type) -> bool:
    """Whether it is one of torchao's classes that run as they are."""
    return _package(kind) == "torchao" and kind.__name__ in torchao.READERS


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _check_passes_ops_on(name: str, weight: Tensor) -> None:
    """A subclass that runs any op on the tensors inside it works. Only a call tells: a GEMM of no rows."""
    rows = torch.empty(0, weight.shape[1], dtype=weight.dtype, device=weight.device)
    offsets = torch.zeros(weight.shape[0], dtype=torch.int32, device=weight.device)
    try:
        with torch.no_grad():
            gemm.grouped_mm(rows, weight, offsets, None, weight.dtype, "reference")
    except Exception as error:
        raise TypeError(f"{name} is a {type(weight).__name__}, which ep_ops cannot multiply. {SUPPORTED}") from error
