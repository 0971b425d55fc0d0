"""Work that the ranks either all finish or all give up, so that a failure on one leaves no other waiting."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header

Result = TypeVar("Result")

# The other ranks raise the same kind of error, so that one except clause serves all of them.
_KINDS = (torch.OutOfMemoryError, MemoryError, TypeError, ValueError)


class Change(Protocol):
    """A step that can be taken back. Both methods finish their collectives even if the rest of them fails."""

    def apply(self) -> None: ...

    def undo(self, *, finished: bool) -> None:
        """Take ``apply`` back. It ``finished`` on every rank, or else it has just failed on some."""


class _Failure(NamedTuple):
    rank: int
    kind: type[Exception]
    message: str


class Ranks:
    """The ranks of ``meshes`` and of ``group``. Each of them makes the same calls, in the same order."""

    def __init__(self, meshes: Iterable[DeviceMesh], group: Any = None) -> None:
        meshes = list(meshes)
        along = [mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim)]
        distinct = {each.group_name: each for each in [*along, group] if each is not None}
        self._groups = [each for each in distinct.values() if each.size() > 1 and groups.moves_data(each)]
        device = meshes[0].device_type if meshes else None
        # Made now, because it is needed once memory has run out.
        self._failures = torch.zeros(1, device=device) if self._groups else None
        for each in self._groups:  # a rank that is in a layer instead gets an error, and so does this one
            with Agreement(
                each, Header.of("a move of experts", {}), torch.empty(0, device=device), read=True
            ).in_step():
                pass

    def gather(self, work: Callable[[], Result]) -> set[Result]:
        """The distinct results of ``work``, which must not communicate. If it raises on any rank, all raise."""
        try:
            result = work()
        except Exception as error:
            return self._exchange(None, error)
        return self._exchange(result, None)

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes. If one raises on any rank, take them all back, and raise on all."""
        for count, change in enumerate(changes):
            error = _attempt(change.apply)
            if self._any(error is not None):
                self._undo(change, changes[:count])
                self._exchange(None, error)

    def _undo(self, failed: Change, finished: Sequence[Change]) -> None:
        errors = [_attempt(failed.undo, finished=False)]
        errors += [_attempt(change.undo, finished=True) for change in reversed(finished)]
        error = next((each for each in errors if each is not None), None)
        if self._any(error is not None):
            raise RuntimeError(
                "Moving the experts failed, and so did moving them back. Weights and optimizer state may be in the "
                "wrong slots: load a checkpoint."
            ) from error

    def _any(self, failed: bool) -> bool:
        if self._failures is None:
            return failed
        self._failures.fill_(failed)
        for group in self._groups:
            dist.all_reduce(self._failures, group=group)
        return bool(self._failures)

    def _exchange(self, result: Any, error: Exception | None) -> set[Any]:
        if error is not None:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
            result = _Failure(dist.get_rank(), kind, f"{type(error).__name__}: {error}")
        seen = {result}
        for group in self._groups:
            answers: list[Any] = [None] * group.size()
            dist.all_gather_object(answers, seen, group=group)
            seen = seen.union(*answers)
        if error is not None:
            raise error
        failures = [each for each in seen if isinstance(each, _Failure)]
        if failures:
            first = min(failures, key=lambda failure: failure.rank)
            raise first.kind(f"Rank {first.rank} failed, so no rank has moved anything. {first.message}")
        return seen


def _attempt(work: Callable[..., None], **options: bool) -> Exception | None:
    try:
        work(**options)
    except Exception as error:
        return error
    return None
