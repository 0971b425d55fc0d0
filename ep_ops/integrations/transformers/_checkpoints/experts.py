"""Finds the matrices of the experts' parameters in a checkpoint, and joins them one expert at a time."""

import collections
import copy
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from ep_ops._weights.base import parts_of
from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations.transformers._checkpoints.files import Weight
from ep_ops.quant._modules import reoriented, weight_names

JOINING = {"MergeModulelist", "Concatenate"}  # the operations with which transformers stacks separate matrices
_HUGE, _ALIGN = 2**22, 64  # bytes: the least for which NumPy does that, and a cache line
_MATRIX = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_AHEAD = 32  # experts that the disk reads ahead of us
_INDEX = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Source(NamedTuple):
    """Where one parameter of the experts lies.

    Attributes:
        halves: for gate and for up, or else for the whole, one stack of all experts or a weight for each.
        operations: the names of what transformers does to them to make the parameter.
    """

    halves: list[list[Weight]]
    operations: tuple[str, ...] = ()

    def weights(self) -> Iterator[Weight]:
        return (weight for half in self.halves for weight in half)

    def obstacle(self) -> str | None:
        """The operation, if any, that keeps it from being read one expert at a time."""
        if all(weight.is_out_in for weight in self.weights()):
            return None
        return min({*self.operations} - JOINING - {"Transpose", "MaybeTranspose"}, default=None)


def parameters_of(model: nn.Module, remove_duplicate: bool = True) -> dict[str, tuple[nn.Module, str]]:
    """The experts' weights by their full names, each as its module and its name there."""
    modules = model.named_modules(remove_duplicate=remove_duplicate)
    return {f"{path}.{name}": (module, name) for path, module in modules for name in weight_names(module)}


def find_sources(
    model: PreTrainedModel, weights: dict[str, Weight], conversions: list[WeightTransform]
) -> dict[str, Source]:
    """By the name of a parameter of the experts, the ``weights`` that transformers' ``conversions`` lead there."""
    conversions = copy.deepcopy(conversions)  # some remember the names that they have seen
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    targets = parameters_of(model)
    found: dict[str, dict[str | None, list[Weight]]] = collections.defaultdict(dict)
    apart: dict[str, dict[str, list[Weight]]] = collections.defaultdict(dict)
    for name in sorted(weights, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, targets)
        if target not in targets and name in targets:
            target, pattern = name, None
        if target in targets:
            found[target].setdefault(pattern, []).append(weights[name])
        elif matrix := _MATRIX.fullmatch(name):  # a quantizer has taken apart experts that the model's files stack
            stem, half = matrix.groups()
            for stacked in {"down": ["down"], "gate": ["gate_up"], "up": ["gate_up", "up"]}[half]:
                target, _ = rename_source_key(f"{stem}.{stacked}_proj", renamings, [], model.base_model_prefix, targets)
                if target in targets:
                    apart[target].setdefault(half, []).append(dataclasses.replace(weights[name], is_out_in=True))

    sources = {}
    for target, by_pattern in found.items():
        converter = next((each for each in converters if {*each.source_patterns} & by_pattern.keys()), None)
        patterns = [None] if converter is None else converter.source_patterns
        operations = () if converter is None else tuple(map(_name_of, converter.operations))
        sources[target] = Source([by_pattern.get(pattern, []) for pattern in patterns], operations)
        if sources[target].obstacle() is None:
            for pattern, half in zip(patterns, sources[target].halves, strict=True):
                _check_complete(target, pattern, half, len(model.get_parameter(target)))
    for target in apart.keys() - sources.keys():
        halves = target.rpartition(".")[2].split("_")[:-1]
        sources[target] = Source([apart[target].get(half, []) for half in halves])
        for half, matrices in zip(halves, sources[target].halves, strict=True):
            _check_complete(target, f"{half}_proj", matrices, len(model.get_parameter(target)))
    return sources


def _name_of(operation: object) -> str:
    return f"{'Maybe' * getattr(operation, 'check_dims', False)}{type(operation).__name__}"


def _check_complete(target: str, pattern: str | None, half: list[Weight], experts: int) -> None:
    if not half:
        raise ValueError(f"The checkpoint has no tensor that matches {pattern}, for {target}.")
    if half[0].experts is None:
        names = {weight.name for weight in half}
        for name in (_INDEX.sub(str(expert), half[0].name) for expert in range(experts)):
            if name not in names:
                raise ValueError(f"The checkpoint has no {name}.")
    if (stored := half[0].experts or len(half)) != experts:
        raise ValueError(f"The checkpoint has {stored} experts for {target}, but the config has {experts}.")


class Reader:
    """Reads one parameter. Its constructor checks the first expert's shapes and formats, and reads no values.

    ``prepare`` takes an expert's matrices ``[1, out, in]``, and returns them as the parameter shall hold them.
    """

    def __init__(
        self, module: nn.Module, like: Tensor, source: Source, prepare: Callable[[list[Tensor]], list[Tensor]]
    ) -> None:
        self.module, self.source, self.prepare, self.dtype = module, source, prepare, like.dtype
        first, halves = source.halves[0][0], len(source.halves)
        _, out, width = reoriented(module, like).shape
        self.shape = (1, out // halves, width)
        flips = "Transpose" in source.operations
        flips |= "MaybeTranspose" in source.operations and first.read(0, True).shape[1:] != like.shape[1:]
        self.is_transposed = not first.is_out_in and flips != module.is_transposed
        self.like = self._matrices(0, True)[0]

    def empty(self, experts: int, device: torch.device | str | int) -> Tensor:
        """The parameter for that many ``experts``, with no values yet."""
        like, halves = self.like, len(self.source.halves) if self.like.shape == self.shape else 1
        if not isinstance(like, PackedTensor):
            plain = _empty((experts, halves * like.shape[1], like.shape[2]), self.dtype, device)
            return reoriented(self.module, plain)
        parts = []
        for part in parts_of(like):
            rows = like.shape[1] if part is like.expert_scale and halves > 1 else part.shape[1]
            parts.append(_empty((experts, halves * rows, part.shape[2]), part.dtype, device))
        return reoriented(self.module, like._with_parts(parts, dtype=self.dtype))

    def fill(self, parameter: Tensor, experts: Sequence[int], advance: Callable[[], object]) -> None:
        """Read these ``experts`` into a ``parameter`` from :meth:`empty`, and call ``advance`` after each."""
        targets, kind = _parts(reoriented(self.module, parameter)), _kind(self.like)
        is_interleaved = not getattr(self.module, "is_concatenated", True)
        for slot, expert in enumerate(experts):
            upcoming = experts[slot + _AHEAD - 1 : slot + _AHEAD] if slot else experts[:_AHEAD]
            for later, weights in itertools.product(upcoming, self.source.halves):
                weights[later % len(weights)].prefetch(later)
            matrices = self._matrices(expert, False)
            for half, matrix in enumerate(matrices):
                if _kind(matrix) != kind:
                    weights = self.source.halves[half]
                    raise NotImplementedError(
                        f"{weights[expert % len(weights)].name} is {_kind(matrix)}, but {self.source.halves[0][0].name}"
                        f" is {kind}. They make one parameter, so they need one format."
                    )
                for target, part in zip(targets, _parts(matrix), strict=True):
                    rows = target.shape[1] // len(matrices)
                    own = slice(half, None, len(matrices)) if is_interleaved else slice(half * rows, (half + 1) * rows)
                    target[slot : slot + 1, own] = part
            advance()

    def _matrices(self, expert: int, meta: bool) -> list[Tensor]:
        matrices = []
        for half in self.source.halves:
            weight = half[expert % len(half)]
            matrix = weight.read(expert, meta)
            matrices.append(_transposed(weight.name, matrix) if self.is_transposed else matrix)
            if matrices[-1].shape != self.shape:
                raise ValueError(
                    f"An expert of {weight.name} has shape {tuple(matrices[-1].shape[1:])}, but the config gives "
                    f"{self.shape[1:]}."
                )
        return self.prepare(matrices)


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str | int) -> Tensor:
    """In host memory it comes from NumPy, which asks for huge pages. Small ones take as long to fill as to read."""
    size = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or size < _HUGE:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + _ALIGN, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGN :][:size]).view(dtype).view(shape)


def _parts(weight: Tensor) -> list[Tensor]:
    return parts_of(weight) if isinstance(weight, PackedTensor) else [weight]


def _kind(matrix: Tensor) -> str:
    return matrix._kind() if isinstance(matrix, PackedTensor) else "not quantized"


def _transposed(name: str, matrix: Tensor) -> Tensor:
    if not isinstance(matrix, PackedTensor):
        return matrix.mT
    if matrix.format != "fp8":
        raise NotImplementedError(
            f"{name} is stored as [in, out], so its {matrix.format} blocks run along the outputs."
        )
    return PackedTensor(matrix.qdata.mT, matrix.scale.mT, "fp8")
