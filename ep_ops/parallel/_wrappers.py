"""Finds the torch optimizers inside whatever wraps or contains them."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeGuard

from torch import Tensor
from torch.optim import Optimizer


class Unwrapped(NamedTuple):
    """The torch ``optimizers``, and the ``tensors`` that they or their wrappers keep outside ``state``."""

    optimizers: list[Optimizer]
    tensors: list[tuple[str, Tensor]]  # with the attribute that leads there, such as "Lookahead.slow"


def unwrap(given: object) -> Unwrapped:
    """What is inside ``given``: an optimizer, a wrapper of any class, or an iterable of those."""
    found = Unwrapped([], [])
    for outer in given if isinstance(given, Iterable) and not _can_step(given) else [given]:
        inside = list(_walk(outer, "", {})) if _can_step(outer) else []
        optimizers = [value for _, value in inside if takes_hooks(value)]
        if not optimizers:
            raise TypeError(
                "optimizers must hold torch optimizers, or wrappers that keep them in attributes, but one is a "
                f"{type(outer).__name__}."
            )
        found.optimizers.extend(optimizers)
        outside = _walk(outer, "", {id(each.state): each.state for each in optimizers})
        found.tensors.extend((where, value) for where, value in outside if isinstance(value, Tensor))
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
