"""Repeats a small eager call's allocations and launches, without the Python that chose them.

No launcher reads a tensor's values, so what it does follows from its operands' layouts and a few settings. In decoding,
deriving that afresh would take the host several times as long as the kernels take the GPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering import target
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.launch import Launch, dot_precision, is_logging, logged

_MOST_BYTES = 2**26  # a repeat holds all its buffers at once
_ALLOCATIONS = (torch.ops.aten.new_empty.default, torch.ops.aten.empty.memory_format)
_Results = Tensor | tuple[Tensor, ...]


class _RecordedLaunch(NamedTuple):
    start: Callable[..., None]  # the compiled kernel, bound to its grid
    args: list[object]  # with None for each tensor
    tensors: list[tuple[int, int]]  # each tensor's place in ``args``, and its number


class _Recording(NamedTuple):
    """One call. Its tensors are numbered: first the operands, and then the buffers that it allocates."""

    buffers: list[tuple[tuple[int, ...], torch.dtype]]
    launches: list[_RecordedLaunch]
    results: int | list[int]

    def run(self, tensors: list[Tensor]) -> _Results:
        device = tensors[0].device
        tensors += [torch.empty(*shape, dtype=dtype, device=device) for shape, dtype in self.buffers]
        for start, template, places in self.launches:
            args = template.copy()
            for place, number in places:
                args[place] = tensors[number]
            start(*args)
        return tensors[self.results] if isinstance(self.results, int) else tuple([tensors[i] for i in self.results])


@functools.lru_cache(maxsize=4096)
def _history(key: tuple[object, ...]) -> list[_Recording | None]:
    """An entry for each of the first two calls with ``key``. The second is its recording, if it can be repeated."""
    return []


def forget() -> None:
    """Drop every recording, for when the kernels that they launch are no longer loaded."""
    _history.cache_clear()


def repeated(launcher: Callable[..., _Results]) -> Callable[..., _Results]:
    """``launcher``, which is recorded the second time that it sees a layout, and from then on repeated."""

    def run(*operands: object) -> _Results:
        tensors: list[Tensor] = []
        key: list[object] = []
        numbers: dict[int, int] = {}
        if not _describe(operands, tensors, numbers, key) or tuning.is_overruled() or is_logging():
            return launcher(*operands)
        device = tensors[0].device
        key += (device, target.query(device), compat.sm_carveout(), dot_precision(tensors[0]))
        past = _history((launcher, *key, torch.are_deterministic_algorithms_enabled()))
        if past and (recording := past[-1]):
            with torch.cuda.device(tensors[0].get_device()):
                return recording.run(tensors)
        if len(past) == 1:
            with logged() as launches:
                result, calls = compat.aten_calls(launcher, *operands)
            past.append(_record(len(tensors), numbers, calls, launches, result))
            return result
        if not past:
            past.append(None)
        return launcher(*operands)

    return run


def _describe(values: Sequence[object], tensors: list[Tensor], numbers: dict[int, int], key: list[object]) -> bool:
    """Add the tensors among ``values`` to ``tensors``, and all that a launcher can see of them to ``key``.

    ``numbers`` maps each address to the first tensor there. Returns False if any value is being traced.
    """
    for value in values:
        if value is None:
            key.append(None)
        elif type(value) is Tensor or type(value) is torch.nn.Parameter:
            address = value.data_ptr()
            key += (value.shape, value.stride(), value.dtype, address % 16, numbers.setdefault(address, len(tensors)))
            tensors.append(value)
        elif isinstance(value, tuple):
            if not _describe(value, tensors, numbers, key):
                return False
        elif isinstance(value, (int, float, str, torch.dtype)):
            key.append(value)
        else:
            return False
    return True


def _record(
    operands: int, numbers: dict[int, int], calls: list[tuple[compat.Op, Tensor]], log: list[Launch], result: _Results
) -> _Recording | None:
    """None unless the call did nothing but allocate a little, and launch on whole tensors."""
    buffers = [made for op, made in calls if op in _ALLOCATIONS]
    if any(not op.is_view and op not in _ALLOCATIONS for op, _ in calls):
        return None
    if sum(buffer.nbytes for buffer in buffers) > _MOST_BYTES:
        return None
    numbers |= {buffer.data_ptr(): number for number, buffer in enumerate(buffers, operands)}
    launches = []
    for each in log:
        args = each.arguments()
        places = [(place, numbers.get(arg.data_ptr(), -1)) for place, arg in enumerate(args) if isinstance(arg, Tensor)]
        if each.compiled is None or any(number < 0 for _, number in places):
            return None
        template = [None if isinstance(arg, Tensor) else arg for arg in args]
        grid = each.grid + (1,) * (3 - len(each.grid))
        launches.append(_RecordedLaunch(each.compiled[grid], template, places))
    owned = {id(buffer): number for number, buffer in enumerate(buffers, operands)}
    results = [owned.get(id(tensor), -1) for tensor in (result if isinstance(result, tuple) else (result,))]
    if -1 in results:
        return None
    layouts = [(tuple(buffer.shape), buffer.dtype) for buffer in buffers]
    return _Recording(layouts, launches, results if isinstance(result, tuple) else results[0])
