"""What each op needs of its tensors: sizes that agree, dtypes, one device, and memory behind every element.

Kernels compute addresses from these facts. The public functions check what a user passes, but an op also gets tensors
that were replaced after the forward pass, or after an export. So each op checks again, when it runs and when it is
traced. An argument's name means nearly the same in every op, so the tables go by name.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ep_ops.meta import activation, fakes, formats, packing, program, sizes
from ep_ops.meta.checks import FLOATS
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import BUFFER_NAMES

Dtypes = tuple[torch.dtype, ...]  # empty for any dtype
Expected = tuple[str, str, Sequence[int | str], Dtypes]  # an argument, and its dimensions, shape and dtypes
_BYTES, _FP32, _INDEX = (torch.uint8,), (torch.float32,), (torch.int32, torch.int64)

# The dimensions of each argument, as in docs/api.md. The first tensor that has a dimension sets its size.
_INDICES = {"offsets": "e", "counts": "e", "row_of_route": "T, K", "route_of_row": "R", "source_ends": "W"}
_INDICES |= {"send_of_token": "tokens, S", "token_of_send": "sends"}
# These share a dtype, unless they are quantized.
_MULTIPLIED = {"x": "T, D", "tokens": "T, D", "dy": "T, D", "rows": "R, D", "a": "R, D", "b": "R, N"}
_MULTIPLIED |= {"weight": "e, D, N", "w_in": "e, 2F, D", "w_out": "e, D, F", "pre": "R, 2F"}
_MULTIPLIED |= {"lora_a_in": "e, r, D", "lora_b_in": "e, 2F, r", "lora_a_out": "e, s, F", "lora_b_out": "e, D, s"}
_FLOATING = {"weights": "T, K", "topk_weights": "T, K", "bias": "e, N", "b_in": "e, 2F", "b_out": "e, D"}
_COMMON: dict[str, tuple[str, Dtypes]] = {
    **{name: (dims, _INDEX) for name, dims in _INDICES.items()},
    **{name: (dims, FLOATS) for name, dims in (_MULTIPLIED | _FLOATING).items()},
    "captured": ("n, F", FLOATS),
    "scale_tensor": ("", FLOATS),
    "ids": ("T, K", ()),
}
# Where an op differs.
_OWN: dict[str, dict[str, tuple[str, Dtypes]]] = {
    "gather": {"x": ("T, D", ())},
    "gather_sum": {"rows": ("R, D", (*FLOATS, *formats.ELEMENTS, torch.complex64, torch.complex128))},
    "gather_mm": {"rows": ("T, D", FLOATS)},
    "gather_wgrad": {"rows": ("R, N", FLOATS)},
    "moe_backward_weight": {"rows": ("R, N", FLOATS)},
    "add_weight_gradient": {"rows": ("R, N", FLOATS), "out": ("e, D, N", FLOATS)},
    "quantize": {"x": ("e, M, N", FLOATS)},
    "quantize_both_ways": {"x": ("e, M, N", FLOATS)},
    "start_exchange": {"x": ("T, D", ()), "weights": ("T, K", ()), "data": ("T, D", ()), "scale": ("T, blocks", ())},
}
_ON_ANY_DEVICE = ("splits", "identity", "layer")  # no kernel reads them


class Layout(NamedTuple):
    """All that the rules know of a tensor. A traced one has only the first three."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    stride: Sequence[int] = ()
    offset: int = 0
    nbytes: int = 0  # the bytes of its storage


class Rule:
    """The checks of the op ``op``, whose arguments have these ``names``."""

    def __init__(self, op: str, names: Sequence[str]) -> None:
        self.op, self.names = op, names
        self._passed = functools.lru_cache(maxsize=256)(self._check_layouts)
        self._last: list[object] = []

    def check(self, args: Sequence[object]) -> None:
        """Before a kernel runs. Decoding waits for this, so layouts that have passed are only looked up."""
        layouts: list[object] = []
        for arg in args:
            if arg is None:
                layouts.append(None)
            elif isinstance(arg, Tensor):
                nbytes = arg.untyped_storage().nbytes()
                layouts.append((arg.shape, arg.dtype, arg.device, arg.stride(), arg.storage_offset(), nbytes))
            else:
                layouts.append(None if type(arg) is list else arg)  # no rule reads a list
        if layouts != self._last:  # comparing takes half as long as hashing
            self._passed(*layouts)
            self._last = layouts

    def check_traced(self, args: Sequence[object]) -> None:
        """Of tensors that have no memory, and whose sizes may be symbols."""
        layouts = [Layout(arg.shape, arg.dtype, arg.device) if isinstance(arg, Tensor) else arg for arg in args]
        _check(self.op, dict(zip(self.names, layouts, strict=False)))

    def _check_layouts(self, *args: Any) -> None:
        named = {name: Layout(*arg) if type(arg) is tuple else arg for name, arg in zip(self.names, args, strict=False)}
        _check(self.op, named)
        for name, arg in named.items():
            if isinstance(arg, Layout):
                _check_memory(self.op, name, arg)


def _check_memory(op: str, name: str, tensor: Layout) -> None:
    last = tensor.offset + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride, strict=True))
    if all(tensor.shape) and tensor.nbytes < (needed := (last + 1) * tensor.dtype.itemsize):
        raise ValueError(
            f"In ep_ops.{op}, {name} of shape {list(tensor.shape)} needs {needed} bytes, but its storage has "
            f"{tensor.nbytes}. If FSDP manages it, call the module instead of using its parameters directly."
        )


def _check(op: str, args: dict[str, Any]) -> None:
    first_name, first = next(iter(args.items()))
    for name, tensor in args.items():
        if isinstance(tensor, Layout) and tensor.device != first.device and not name.endswith(_ON_ANY_DEVICE):
            raise ValueError(f"In ep_ops.{op}, {name} is on {tensor.device}, but {first_name} is on {first.device}.")
    for name, dims, shape, dtypes in _expected(op, args):
        tensor = args.get(name)
        if tensor is None:
            fault = "is missing"
        elif len(tensor.shape) != len(shape) or not all(map(_same, tensor.shape, shape)):
            needed = ", ".join(map(str, shape))
            fault = f"has shape {list(tensor.shape)}, but the other operands need [{dims}] = [{needed}]"
        elif dtypes and tensor.dtype not in dtypes:
            fault = f"has dtype {tensor.dtype}, but must have {' or '.join(map(str, dtypes))}"
        else:
            continue
        raise ValueError(
            f"In ep_ops.{op}, {name} {fault}. A tensor must keep its shape, dtype and device until backward has run, "
            "and in a plan, a quantized weight or an exported program."
        )


def _same(size: int, expected: int | str) -> bool:
    if guard_or_false(size != expected):
        return False
    torch._check(size == expected)  # when the routing decides either, this runs with the graph
    return True


def _expected(op: str, args: dict[str, Any]) -> Iterator[Expected]:
    """What each tensor must be. Later ones follow from earlier ones, which have passed by then."""
    known: dict[str, int] = {}
    own = _OWN.get(op, {})
    if op == "start_exchange":
        own = own if args.get("row_of_route") is None else {"x": ("R, D", FLOATS)}  # rows that it sums into tokens
        known["T"] = args["received"] if args["back"] else args["send_of_token"].shape[0]
    shared: Dtypes = ()
    for name, (dims, dtypes) in (_COMMON | own).items():
        tensor, fmt = args.get(name), _format(args.get(f"{name}_format"))
        if not isinstance(tensor, Layout):
            continue
        if op == "quantize" and len(tensor.shape) == 2:
            dims = "M, N"
        if name == "out" and args["rows_first"]:
            dims = "e, N, D"
        if name == "rows" and op in ("moe_backward_weight", "add_weight_gradient"):  # plain ones may have a wider dtype
            if fmt is not None:
                yield from _of_columnwise(tensor, fmt, known)
                known["N"] = tensor.shape[1]
                continue
        elif name in _MULTIPLIED and (fmt is None or name == "x"):  # x gives the layer's results their dtype
            dtypes, shared = shared or dtypes, shared or (tensor.dtype,)
            if name in BUFFER_NAMES and shared[0].itemsize == 2:  # as under autocast; the kernel rounds it
                dtypes = (*dtypes, torch.float32)
        elif args.get(f"{name}_data") or args.get(f"{name}_backward_data"):
            dtypes = ()  # only its shape is read
        letters = dims.replace(",", "").split()
        if len(tensor.shape) == len(letters):
            known = dict(zip(letters, tensor.shape, strict=True)) | known
        yield name, dims, [known.get(letter, letter) for letter in letters], dtypes
        if fmt is not None:
            yield from _of_parts(name, dims, fmt, args)
        if name == "w_in":
            gated, known["n"] = _activation(args["activation"])
            known["F"] = known["2F"] // (1 + gated)
            yield name, dims, [known["e"], known["F"] * (1 + gated), known["D"]], ()
            if known["n"]:
                yield "captured", "n, F", [known["n"], known["F"]], ()
    if op == "dequantize":
        yield from _of_bytes("", "M, N", args["data"].shape, formats.decode(args["format"]), _FP32)
    if op == "quantize_both_ways":
        fmt, (experts, rows, columns) = formats.decode(args["format"]), args["x"].shape
        yield from _of_bytes("", "e, M, N", (experts, rows, columns), fmt, _FP32)
        yield from _of_bytes("transposed_", "e, N, M", (experts, columns, rows), fmt, _FP32)


def _of_parts(name: str, dims: str, fmt: Format, args: dict[str, Any]) -> Iterator[Expected]:
    """The parts of a quantized operand, as in ``Operand``."""
    shape = args[name].shape
    is_packed = not any(args.get(f"{other}_format") for other in ("x", "rows", "tokens", "a"))
    if is_packed or args.get(f"{name}_data") or args.get(f"{name}_scale"):
        yield from _of_bytes(f"{name}_", dims, shape, fmt, (*FLOATS, torch.uint8) if is_packed else _FP32)
    if args.get(f"{name}_backward_data") or args.get(f"{name}_backward_scale"):
        yield from _of_bytes(f"{name}_backward_", dims, shape, fmt.transposed(), _FP32)
    if args.get(f"{name}_zero_point"):
        yield f"{name}_zero_point", f"the blocks of {dims}", args[f"{name}_scale"].shape, (*FLOATS, torch.int8)
    if given := args.get(f"{name}_expert_scale"):
        by_row = (shape[0], shape[1], 1) if fmt.rows == 1 else (shape[0], 1, shape[2])
        expected = (shape[0], 1, 1) if tuple(given.shape[1:]) == (1, 1) else by_row
        yield f"{name}_expert_scale", "e, 1 or out, 1", expected, _FP32


def _of_bytes(prefix: str, dims: str, shape: Sequence[int], fmt: Format, scales: Dtypes) -> Iterator[Expected]:
    stored = list(shape)
    stored[-1 if fmt.rows == 1 else -2] = sizes.cdiv(stored[-1 if fmt.rows == 1 else -2], packing.per_byte(fmt))
    yield f"{prefix}data", f"the bytes of {dims}", stored, _BYTES
    yield f"{prefix}scale", f"the blocks of {dims}", formats.scale_shape(shape, (fmt.rows, fmt.columns)), scales


def _of_columnwise(rows: Layout, fmt: Format, known: dict[str, int]) -> Iterator[Expected]:
    data, scale = fakes.column_shapes(known["e"], known["R"], rows.shape[1] if len(rows.shape) == 3 else 0, fmt)
    yield "rows", "tiles, N, 128", data, _BYTES
    yield "rows_scale", "blocks, N", scale, _FP32


def _format(given: str | Format | None) -> Format | None:
    return (formats.decode(given) if isinstance(given, str) else given) if given else None


def _activation(text: str) -> tuple[bool, int]:
    """Whether it is gated, and how many rows of ``captured`` it reads."""
    if not program.is_program(text):
        return activation.decode(text).gated, 0
    return program.parse(text).layout != "none", program.parse(text).captured
