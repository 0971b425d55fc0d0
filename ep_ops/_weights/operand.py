"""Turns a weight into the operand of a GEMM, and refuses the tensor subclasses that no kernel can read."""

import torch
from torch import Tensor, nn

from ep_ops._arguments import autocast, is_dtensor
from ep_ops._backend import current_backend
from ep_ops._ops import gemm
from ep_ops._weights import torchao
from ep_ops._weights.base import unguarded
from ep_ops._weights.packed import PackedTensor, operand_of
from ep_ops.meta import checks, formats, packing
from ep_ops.meta.formats import Format
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import Operand, stand_in

SUPPORTED = (
    "Expert weights may be plain tensors, ep_ops.quant.PackedTensor, ep_ops.fp8.QuantizedTensor, torchao's "
    f"weight-only {', '.join(torchao.READERS)}, or DTensors of these."
)
QAT = tuple[str, int | None, bool]  # the format, block and zero_point of prepare_qat; a plain tuple, for pickles
_transparent: set[type] = set()  # the subclasses that have passed _check_transparent


def weight_operand(
    name: str, weight: Tensor | Operand, dims: str, recipe: Recipe | None, cast: torch.dtype | None = None
) -> tuple[Tensor, Operand, bool]:
    """Returns ``weight [dims]``, its operand, and whether the op will convert it, by quantizing or by rounding.

    ``cast`` is the dtype that autocast gives the rows. An fp32 weight is left for the op to round.
    The caller still has to apply any ``recipe`` to the operand. An integration may pass the result of
    :func:`packed_operand` as the ``weight``, because it can transpose an operand, but not all of torchao's tensors.
    It may also pass that of :func:`straight_through`.
    """
    if isinstance(weight, Operand):
        assert weight.data is not None and weight.format is not None
        packed, is_frozen = weight, not weight.tensor.is_floating_point()
        weight = stand_in(weight.data, weight.format, torch.float32) if is_frozen else weight.tensor
    elif (found := packed_operand(name, weight, dims)) is not None:
        packed = found
    else:
        rounds = cast is not None and cast.itemsize == 2 and getattr(weight, "dtype", None) == torch.float32
        weight = weight if recipe is not None or cast is None or rounds else autocast(weight)
        return weight, Operand(weight), recipe is not None or rounds
    if recipe is not None:
        raise ValueError(
            f"{name} is packed, so it multiplies plain activations. It goes with neither fp8= nor a QuantizedTensor."
        )
    return weight, packed, True


def pack(weight: Tensor, row: packing.PackedFormat, fmt: Format, zero_point: bool) -> Operand:
    """A plain local ``weight [e, out, in]`` as a packed operand. Its gradient is that of the packed values."""
    if row.scale_rule == "fp8":
        values = weight.detach().float() if weight.dtype == torch.float64 else weight.detach()
        data, scale = gemm.quantize(values, formats.encode(fmt), current_backend())
        return Operand(weight, fmt, data, (scale.view(torch.int32) >> 23).to(torch.uint8) if fmt.pow2 else scale)
    data, scale, *made = gemm.pack(weight.detach(), formats.encode(fmt), bool(zero_point))
    shift, expert_scale = [part if part.dim() == 3 else None for part in made]  # the op gives [0] for an absent part
    return Operand(weight, fmt, data, scale, None, None, shift, expert_scale)


def straight_through(name: str, weight: Tensor, qat: QAT) -> Operand:
    """The operand of a weight ``[e, out, in]`` under quantization-aware training."""
    format, block, zero_point = qat
    if is_packed(weight):
        raise ValueError(f"{name} is packed, but its experts are prepared for quantization-aware training.")
    row = packing.FORMATS[format]
    return pack(weight, row, row.op_format(block), zero_point)


def in_host_memory(weight: Operand, x: Tensor) -> bool:
    """Whether ``weight`` is frozen and packed on the CPU, and the tokens ``x`` must travel there from a GPU."""
    return x.is_cuda and weight.data is not None and weight.data.is_cpu and not weight.tensor.requires_grad


def packed_operand(name: str, weight: Tensor, dims: str) -> Operand | None:
    """The operand of ``weight [dims]`` if it is packed, and otherwise None."""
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
        _check_transparent(name, weight)
    return None


def is_packed(weight: object) -> bool:
    """Whether ``weight``, or its local tensor, is a ``PackedTensor`` or one of torchao's that run as they are."""
    kind = type(weight.to_local() if is_dtensor(weight) else weight)
    if kind is Tensor or kind is nn.Parameter:
        return False
    package, name = _origin(kind)
    return kind is PackedTensor or (package == "torchao" and name in torchao.READERS)


def _origin(kind: type) -> tuple[str, str]:
    """The package and the name of a class."""
    return kind.__module__.partition(".")[0], kind.__name__


def _check_transparent(name: str, weight: Tensor) -> None:
    """An unknown subclass works if it runs any op on the tensors inside it. A GEMM of no rows tests that."""
    kind = type(weight)
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or kind in _transparent:
        return
    rows = torch.empty(0, weight.shape[1], dtype=weight.dtype, device=weight.device)
    offsets = torch.zeros(weight.shape[0], dtype=torch.int32, device=weight.device)
    try:
        with torch.no_grad():
            gemm.grouped_mm(rows, weight, offsets, None, weight.dtype, "reference")
    except Exception as error:
        raise TypeError(f"{name} is a {kind.__name__}, which ep_ops cannot multiply. {SUPPORTED}") from error
    _transparent.add(kind)
