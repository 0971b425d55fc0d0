"""A checkpoint's weights. Each is read only when it is asked for, and a stack of experts one expert at a time."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations._fallbacks import warn
from ep_ops.meta import formats
from ep_ops.meta.formats import WHOLE, Block

Config = Mapping[str, Any]  # a quantization_config, as config.json has it

_PREFETCH_BYTES = 2**19  # Linux cuts a much longer request short
_SCALE = re.compile(r"((?<=\.weight)_scale(_inv)?|(?<=_proj)_scale_inv)$")
_DTYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}
# The names of calibrated scales for activations and for the KV cache. Those keep their dtype here.
_UNUSED = re.compile(r"(\.|_proj_)((input|input_global|output|activation|k|v|kv)_scale|input_zero_point|qscale_act)$")


@dataclasses.dataclass
class Weight:
    """One weight, whatever the number of tensors that store it. To transformers' loader it is a dequantized slice.

    Attributes:
        read: takes an expert's index, which only a stack reads, and whether to give a meta tensor and read no values.
            It returns ``[1, rows, columns]``, packed if the weight ``is_quantized``.
        whole: reads all values. It takes the ``dtype`` that they are wanted in, but may give another.
        experts: how many matrices are stacked in it, or None.
        is_out_in: whether its rows are the output features in every model. Otherwise it lies as the plain weight does.
        prefetch: takes an expert's index, and has the system start to read most of its bytes.
    """

    name: str
    read: Callable[[int, bool], Tensor]
    whole: Callable[[torch.dtype], Tensor]
    experts: int | None
    is_quantized: bool
    is_out_in: bool = False
    prefetch: Callable[[int], None] = lambda expert: None
    dtype: torch.dtype = torch.float32

    def get_shape(self) -> list[int]:
        shape = self.read(0, True).shape[1:]
        return [*shape] if self.experts is None else [self.experts, *shape]

    def __getitem__(self, index: Any) -> Tensor:
        return self.whole(self.dtype) if index is Ellipsis else self.whole(self.dtype)[index].clone()


class Entry(NamedTuple):
    """One tensor of a safetensors file."""

    path: str
    file: Any
    key: str
    shape: list[int]
    dtype: torch.dtype
    start: int  # in the file, in bytes

    def prefetch(self, expert: int, experts: int | None) -> None:
        size = math.prod(self.shape) * self.dtype.itemsize // (experts or 1)
        first = self.start + (0 if experts is None else expert * size)
        with open(self.path, "rb", buffering=0) as file:
            for at in range(0, size if hasattr(os, "posix_fadvise") else 0, _PREFETCH_BYTES):
                os.posix_fadvise(file.fileno(), first + at, min(_PREFETCH_BYTES, size - at), os.POSIX_FADV_WILLNEED)

    def read(self, expert: int | None = None, meta: bool = False) -> Tensor:
        """The tensor, or its part for one ``expert``."""
        if meta:
            return torch.empty(self.shape if expert is None else self.shape[1:], dtype=self.dtype, device="meta")
        if expert is None:  # not through a memory map, whose pages would count as ours for as long as the file is open
            return self.file.get_tensor(self.key)
        with safe_open(self.path, "pt") as mapped:  # only this backend reads less than a whole tensor
            return mapped.get_slice(self.key)[expert]


class Parts:
    """The tensors of one quantized matrix, by the suffixes of their names."""

    def __init__(self, name: str, entries: dict[str, Entry], expert: int | None, meta: bool) -> None:
        self.name, self._entries, self._expert, self._meta = name, entries, expert, meta

    def get(self, *suffixes: str, values: bool = False) -> Tensor | None:
        """The first of them that the checkpoint has. With ``values``, it is never a meta tensor."""
        entry = next((self._entries[suffix] for suffix in suffixes if suffix in self._entries), None)
        if entry is None:
            return None
        is_shared = math.prod(entry.shape) == 1  # one scale may serve a whole stack
        return entry.read(None if is_shared else self._expert, self._meta and not values)

    def need(self, *suffixes: str, values: bool = False) -> Tensor:
        if (part := self.get(*suffixes, values=values)) is None:
            raise ValueError(f"The checkpoint has no {key_of(self.name, suffixes[0])}.")
        return part


class Layout:
    """How one kind of checkpoint stores a quantized matrix. Its constructor refuses a scheme that it cannot read.

    A suffix that starts with a dot replaces the ``.weight`` of the weight's name. Any other is appended to the name.
    """

    CODES: ClassVar[tuple[str, ...]]  # the suffixes that the tensor of codes may have
    OTHERS: ClassVar[tuple[str, ...]]
    STACKED_DIMS: ClassVar[int] = 3  # of the codes of a stack of experts
    is_out_in: ClassVar[bool] = False
    fp8_activations = False  # whether its FP8 experts are meant to multiply activations that are cast to FP8

    def __init__(self, config: Config) -> None:
        pass

    def decode(self, parts: Parts) -> PackedTensor:
        """``[1, rows, columns]``, with exactly the stored values."""
        raise NotImplementedError


def key_of(name: str, suffix: str) -> str:
    return (name.removesuffix(".weight") if suffix.startswith(".") else name) + suffix


def read_weights(paths: Iterable[str], layout: Layout | None) -> dict[str, Weight]:
    """The weights of these safetensors files, by the names that they would have if none were quantized."""
    entries = {entry.key: entry for path in paths for entry in _entries(path)}
    quantized = {} if layout is None else _take_quantized(entries, layout)
    for key in entries:
        if (found := _SCALE.search(key)) and key[: found.start()] in entries:
            raise NotImplementedError(
                f"The checkpoint has {key}, but no quantization_config that fits its weight as it is stored."
            )
    return quantized | {key: _plain(entry) for key, entry in entries.items()}


def _take_quantized(entries: dict[str, Entry], layout: Layout) -> dict[str, Weight]:
    """It removes their tensors from ``entries``."""
    weights = {}
    for codes in list(entries.values()):
        if (name := _quantized_name(codes, layout)) is not None:
            keys = {suffix: key_of(name, suffix) for suffix in (*layout.CODES, *layout.OTHERS)}
            parts = {suffix: entries.pop(key) for suffix, key in keys.items() if key in entries}
            experts = codes.shape[0] if len(codes.shape) >= layout.STACKED_DIMS else None
            weights[name] = _quantized(name, parts, experts, layout)
    if unused := [entries.pop(key).key for key in list(entries) if _UNUSED.search(key)]:
        warn(f"activations and the KV cache keep their dtype, so {len(unused)} scales such as {unused[0]} are unused.")
    for key in entries:
        if f"{key.rpartition('.')[0]}.weight" in weights and not key.endswith("bias"):
            raise NotImplementedError(f"{key} belongs to a quantized weight, and ep_ops does not know how to apply it.")
    return weights


def _entries(path: str) -> list[Entry]:
    if not path.endswith(".safetensors"):
        raise ValueError(f"ep_ops packs experts from safetensors files, but the checkpoint has {path}.")
    try:
        file = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error
    entries, start = [], os.path.getsize(path)
    for key in reversed(file.offset_keys()):  # the tensors fill the end of the file, with no gaps
        part = file.get_slice(key)
        if part.get_dtype() not in _DTYPES:
            raise NotImplementedError(f"{key} in {path} has dtype {part.get_dtype()}, which ep_ops does not read.")
        shape, dtype = part.get_shape(), _DTYPES[part.get_dtype()]
        start -= math.prod(shape) * dtype.itemsize
        entries.append(Entry(path, file, key, shape, dtype, start))
    return entries


def _quantized_name(entry: Entry, layout: Layout) -> str | None:
    """The name of the weight whose codes ``entry`` holds, if it holds any."""
    for suffix in layout.CODES:
        if suffix and entry.key.endswith(suffix):
            return entry.key.removesuffix(suffix) + (".weight" if suffix.startswith(".") else "")
    is_bytes = entry.dtype.itemsize == 1 and entry.key.endswith((".weight", "_proj"))
    return entry.key if is_bytes and "" in layout.CODES else None


def _plain(entry: Entry) -> Weight:
    experts = entry.shape[0] if len(entry.shape) == 3 else None

    def read(expert: int, meta: bool) -> Tensor:
        return entry.read(None if experts is None else expert, meta)[None]

    return Weight(entry.key, read, lambda _: entry.read(), experts, False, False, lambda e: entry.prefetch(e, experts))


def _quantized(name: str, entries: dict[str, Entry], experts: int | None, layout: Layout) -> Weight:
    def read(expert: int, meta: bool) -> PackedTensor:
        try:
            return layout.decode(Parts(name, entries, None if experts is None else expert, meta))
        except (ValueError, RuntimeError, IndexError) as error:
            kind = NotImplementedError if isinstance(error, NotImplementedError) else ValueError
            raise kind(f"Cannot read {name}. {error}") from error

    def whole(dtype: torch.dtype) -> Tensor:
        values = [read(expert, False).dequantize(dtype) for expert in range(experts or 1)]
        return values[0][0] if experts is None else torch.cat(values)

    codes = next(iter(entries.values()))
    return Weight(name, read, whole, experts, True, layout.is_out_in, lambda expert: codes.prefetch(expert, experts))


def even_blocks(part: Tensor, shape: Sequence[int], declared: Iterable[Block], *, by_row: bool) -> Tensor:
    """The scales or zero points of a matrix of ``shape``, as ``[1, down, across]`` for blocks that divide it.

    ``declared`` are the blocks that the config names. Where a last block is short, each value is repeated for smaller
    blocks. ``by_row`` asks for blocks of one row.
    """
    part = part.reshape(-1, 1) if part.dim() < 2 else part
    options = [*declared, (1, WHOLE), (WHOLE, WHOLE)]
    fitting = [block for block in options if formats.scale_shape(shape, block) == part.shape]
    if not fitting:
        raise ValueError(
            f"Its scales have shape {tuple(part.shape)}, which fits none of the blocks {options} for {tuple(shape)}."
        )
    for dim, (size, block) in enumerate(zip(shape, fitting[0], strict=True)):
        block = size if block == WHOLE else min(block, size)
        even = 1 if by_row and dim == 0 else math.gcd(size, block)
        if even != block:
            part = part.repeat_interleave(block // even, dim).narrow(dim, 0, size // even)
    return part[None]
