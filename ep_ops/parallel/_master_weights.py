"""Refuses optimizers that keep their own copies of the experts' weights, which a move cannot take along.

Such an optimizer would write its copies back over the moved weights. One that is passed to the move is refused there.
One that is not is refused at its next step, unless it has been rebuilt or its copies have been refreshed by then.
"""

import collections
import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ep_ops._weights import writes
from ep_ops.nn._module import live_modules
from ep_ops.parallel._deep_copies import live_layers
from ep_ops.parallel._layout import Sharded

# For each layer that has moved, the fingerprints that its weights had on this rank before each move.
_before_moves: "weakref.WeakKeyDictionary[Sharded, set[int]]" = weakref.WeakKeyDictionary()


def check_passed(tensors: Iterable[tuple[str, Tensor]], layouts: Iterable[Sharded], model: nn.Module) -> None:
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


def remember(layout: Sharded) -> None:
    """Note what the trained parameters of ``layout`` hold before a move."""
    found = (_fingerprint(weight, weight.dtype) for weight in layout.parameters().values() if weight.requires_grad)
    _before_moves.setdefault(layout, set()).update(filter(None, found))


def check_up_to_date(optimizer: Optimizer) -> None:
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
