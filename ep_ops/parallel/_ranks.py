"""Work that all ranks finish or all give up, so that a failure on one rank leaves no other waiting."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header

Value = TypeVar("Value")

# The other ranks raise the same kind of error, so that one except clause serves all of them.
_KINDS = (torch.OutOfMemoryError, MemoryError, TypeError, ValueError)


class Change(Protocol):
    """A step that can be undone. Both methods finish their collectives even if the rest of their work fails."""

    def apply(self) -> None: ...

    def undo(self, *, finished: bool) -> None:
        """Reverse ``apply``, which either ``finished`` on every rank or has just failed on some."""


class _Failure(NamedTuple):
    rank: int
    kind: type[Exception]
    message: str


class Ranks:
    """The ranks of ``meshes`` and of ``group``. Each of them makes the same calls, in the same order."""

    def __init__(self, meshes: Iterable[DeviceMesh], group: dist.ProcessGroup | None = None) -> None:
        meshes = list(meshes)
        along = [mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim)]
        distinct = {each.group_name: each for each in [*along, group] if each is not None}
        self._groups = [each for each in distinct.values() if each.size() > 1 and groups.moves_data(each)]
        device = meshes[0].device_type if meshes else None
        # Allocated now, because it is needed once memory has run out.
        self._failures = torch.zeros(1, device=device) if self._groups else None
        header = Header.of("a move of experts", {})
        for each in self._groups:  # if a rank is running a layer instead, both it and this rank get an error
            with Agreement(each, header, torch.empty(0, device=device), read=True).in_step():
                pass

    def gather(self, value: Value) -> set[Value]:
        """The distinct values that the ranks pass."""
        seen = {value}
        for group in self._groups:
            answers: list[set[Value]] = [set()] * group.size()
            dist.all_gather_object(answers, seen, group=group)
            seen = seen.union(*answers)
        return seen

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. The block itself must not communicate."""
        try:
            yield
        except Exception as error:
            self._share(error)
        self._share(None)

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes. If one raises on any rank, undo them all, and raise on every rank."""
        for count, change in enumerate(changes):
            error = _attempt(change.apply)
            if self._any(error is not None):
                self._undo(change, changes[:count])
                self._share(error)

    def _undo(self, failed: Change, finished: Sequence[Change]) -> None:
        errors = [_attempt(partial(failed.undo, finished=False))]
        errors += [_attempt(partial(change.undo, finished=True)) for change in reversed(finished)]
        error = next((each for each in errors if each is not None), None)
        if self._any(error is not None):
            raise RuntimeError(
                "Moving the experts failed, and so did moving them back. Weights and optimizer state may be in the "
                "wrong slots: load a checkpoint."
            ) from error

    def _any(self, failed: bool) -> bool:
        """Whether any rank has ``failed``. Unlike ``gather``, this allocates nothing."""
        if self._failures is None:
            return failed
        self._failures.fill_(failed)
        for group in self._groups:
            dist.all_reduce(self._failures, group=group)
        return bool(self._failures)

    def _share(self, error: Exception | None) -> None:
        """Raise this rank's ``error``, or else that of the first rank that has one."""
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        own = None if error is None else _Failure(dist.get_rank(), kind, f"{type(error).__name__}: {error}")
        failures = [each for each in self.gather(own) if each is not None]
        if error is not None:
            raise error
        if failures:
            first = min(failures, key=lambda failure: failure.rank)
            raise first.kind(f"Rank {first.rank} failed, so no rank has moved anything. {first.message}")


def _attempt(work: Callable[[], None]) -> Exception | None:
    try:
        work()
    except Exception as error:
        return error
    return None
