"""Looks into whatever wraps or contains torch optimizers: for those, and for copies of the experts' weights.

A move cannot take such copies along, and the wrapper would write them back over the moved weights. One that is passed
to the move is refused there. One that is not is refused at its next step, unless its copies are fresh by then.
"""

import collections
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ep_ops._weights import writes
from ep_ops.nn._module import live_modules
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._load import live_layers

# For each layer that has moved, the fingerprints that its weights had on this rank before each move.
_before_moves: "weakref.WeakKeyDictionary[Sharded, set[int]]" = weakref.WeakKeyDictionary()


def unwrap(given: object, layouts: Iterable[Sharded], model: nn.Module) -> list[Optimizer]:
    """The torch optimizers inside ``given``: an optimizer, a wrapper of any class, or an iterable of those."""
    found: list[Optimizer] = []
    tensors: list[tuple[str, Tensor]] = []
    for outer in given if isinstance(given, Iterable) and not _can_step(given) else [given]:
        inside = list(_walk(outer, "", {})) if _can_step(outer) else []
        optimizers = [value for _, value in inside if takes_hooks(value)]
        if not optimizers:
            raise TypeError(
                "optimizers must hold torch optimizers, or wrappers that keep them in attributes, but one is a "
                f"{type(outer).__name__}."
            )
        found += optimizers
        outside = _walk(outer, "", {id(each.state): each.state for each in optimizers})
        tensors += [(where, value) for where, value in outside if isinstance(value, Tensor)]
    _refuse_copies(tensors, layouts, model)
    return found


def takes_hooks(value: object) -> TypeGuard[Optimizer]:
    """Whether ``value`` has the tables of hooks that ``Optimizer.__init__`` makes. Many wrappers skip that call."""
    # A proxy may answer isinstance for what it wraps, so its type must be asked too.
    if not (issubclass(type(value), Optimizer) and isinstance(value, Optimizer)):
        return False
    try:
        Optimizer.register_state_dict_post_hook(value, lambda *_: None).remove()
    except AttributeError:
        return False
    return True


def _can_step(value: object) -> bool:
    return callable(getattr(value, "step", None)) and any(hasattr(value, n) for n in ("param_groups", "zero_grad"))


def _walk(value: object, where: str, seen: dict[int, object]) -> Iterator[tuple[str, object]]:
    """The tensors and optimizers that ``value`` leads to, through containers and other optimizers only."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    inner: list[tuple[str, object]] = []
    if isinstance(value, Tensor):
        yield where, value
    elif isinstance(value, Mapping):  # first, because one that serves its keys as attributes raises KeyError
        inner = [(where, each) for each in value.values()]
    elif _can_step(value):
        yield where, value
        inner = [(f"{type(value).__name__}.{name}", each) for name, each in getattr(value, "__dict__", {}).items()]
        # A proxy with no attributes of its own still hands out the methods of what it wraps.
        inner += [(where, getattr(getattr(value, name, None), "__self__", None)) for name in ("step", "state_dict")]
    elif isinstance(value, (list, tuple, collections.deque)):
        inner = [(where, each) for each in value]
    for its_where, each in inner:
        yield from _walk(each, its_where, seen)


def _refuse_copies(tensors: Iterable[tuple[str, Tensor]], layouts: Iterable[Sharded], model: nn.Module) -> None:
    """``tensors`` are what the optimizers hold outside their state, each with the attribute that leads to it."""
    parameters = [*model.parameters(), *_known_parameters()]
    known = {*map(id, parameters), *(id(p.grad) for p in parameters)}
    weights = [layout.parameters()[key] for layout in layouts for key in ("w_in", "w_out")]
    shapes = {weight.shape for weight in weights}
    plain_shapes = shapes | {weight.to_local().shape for weight in weights}
    for where, tensor in tensors:
        if id(tensor) not in known and tensor.shape in (shapes if isinstance(tensor, DTensor) else plain_shapes):
            raise ValueError(
                f"{where} holds a tensor of shape {tuple(tensor.shape)}, as the experts' weights have, that is neither "
                "a parameter of theirs nor only in a torch optimizer's state[parameter]. It cannot follow its "
                "experts. Keep it in that state, or rebuild the optimizer after the move."
            )


def remember_weights(layout: Sharded) -> None:
    """Note what the trained parameters of ``layout`` hold before a move."""
    found = (_fingerprint(weight, weight.dtype) for weight in layout.parameters().values() if weight.requires_grad)
    _before_moves.setdefault(layout, set()).update(filter(None, found))


def check_master_weights(optimizer: Optimizer) -> None:
    """Raise if ``optimizer`` trains a DTensor that holds what a weight held before a move, and no longer does."""
    if not _before_moves:
        return
    known = set(map(id, _known_parameters()))
    others = collections.defaultdict(list)  # by shape
    for parameter in writes.parameters_of(optimizer):
        if isinstance(parameter, DTensor) and id(parameter) not in known:
            others[parameter.shape].append(parameter)
    fingerprint = functools.cache(_fingerprint)  # it reads from the device, and layers tend to have equal shapes
    for layout, before in list(_before_moves.items()):
        for name, weight in layout.parameters().items():
            copies = {fingerprint(other, weight.dtype) for other in others[weight.shape]} & before
            if copies and copies - {fingerprint(p, p.dtype) for p in layout.parameters().values() if p.requires_grad}:
                raise ValueError(
                    f"{type(optimizer).__name__} trains a copy of the experts' {name} from before they moved, so its "
                    "step would overwrite the move. Rebuild the optimizer that keeps these master weights."
                )


def _known_parameters() -> list[Tensor]:
    sharded = [parameter for layout in live_layers() for parameter in layout.parameters().values()]
    return [*sharded, *(parameter for module in live_modules() for parameter in module.parameters(recurse=False))]


@torch.no_grad()
def _fingerprint(tensor: DTensor, dtype: torch.dtype) -> int:
    """A hash of the first few values in each of this rank's slots. It is 0 if there are none, or all are zero."""
    values = tensor.to_local().flatten(1)[:, :16].to(dtype).flatten().tolist() if not tensor.is_meta else []
    return hash(tuple(values)) if any(values) else 0
