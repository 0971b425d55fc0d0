"""The checkpoints of ``train``.

``DIR/step-N/`` is a ``torch.distributed.checkpoint`` of the model and the optimizer, so it loads on any number of
ranks, with ``run.json`` beside it. It is written under another name and renamed, so it is whole or absent.
"""

import contextlib
import dataclasses
import pathlib
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.storage import WriteResult

from ep_ops.cli import JobError, UsageError, causes, manifest, ranks
from ep_ops.cli.model import ModelShape, Transformer

_UNFINISHED = "unfinished-step"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: pathlib.Path
    step: int
    renormalize: bool
    has_checksums: bool = True


def latest(folder: pathlib.Path, shape: ModelShape) -> Checkpoint | None:
    """The checkpoint to resume from, once it is known to be whole, to fit ``shape``, and that more can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to --checkpoint-dir {folder}: {error.strerror}.") from error
    found = {int(match[1]): path for path in folder.iterdir() if (match := re.fullmatch(r"step-(\d+)", path.name))}
    if not found:
        return None
    step, path = max(found.items())
    saved = manifest.verify(path, list(dataclasses.asdict(shape)))
    flags = [f"--{key.replace('_', '-')} {value}" for key, value in saved.model.items() if value != getattr(shape, key)]
    if flags:
        raise UsageError(f"{path} holds another model. Pass {' '.join(flags)}, or another --checkpoint-dir.")
    return Checkpoint(path, step, saved.renormalize, saved.has_checksums)


def save(
    folder: pathlib.Path, step: int, shape: ModelShape, model: Transformer, optimizer: torch.optim.Optimizer
) -> Checkpoint:
    """If it fails on any rank, it raises on all of them and leaves nothing behind."""
    unfinished, path = folder / _UNFINISHED, folder / f"step-{step}"
    renormalize = model.moe_layers()[0].router.renormalize

    def finish() -> None:
        manifest.write(unfinished, dataclasses.asdict(shape), renormalize)
        unfinished.rename(path)

    try:
        _on_first_rank(lambda: discard_unfinished(folder))
        with _plain_errors():
            dcp.save(_stored(*get_state_dict(model, optimizer)), storage_writer=_Writer(unfinished))
        _on_first_rank(finish)
    except OSError as error:
        discard_unfinished(folder)
        if dist.is_initialized():
            dist.barrier()  # all ranks must have tidied up, because the first to report its failure ends the others
        shared = " Every rank must see the same --checkpoint-dir." if isinstance(error, FileNotFoundError) else ""
        raise JobError(f"cannot write {path}: {error}.{shared} Earlier checkpoints are untouched.") from error
    return Checkpoint(path, step, renormalize)


def discard_unfinished(folder: pathlib.Path) -> None:
    shutil.rmtree(folder / _UNFINISHED, ignore_errors=True)


def load(checkpoint: Checkpoint, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    path = checkpoint.path
    model_state, optimizer_state = get_state_dict(model, optimizer)
    try:
        with _plain_errors():
            dcp.load(_stored(model_state, optimizer_state), checkpoint_id=path)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # without checksums, damage to the metadata may show only now
        raise UsageError(
            f"cannot load the tensors that {path / '.metadata'} lists ({error}). {manifest.MOVE_AWAY.format(path.name)}"
        ) from error
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)


def _stored(model_state: Mapping[str, object], optimizer_state: Mapping[str, object]) -> dict[str, object]:
    """The weights and the optimizer's moments. Its settings always come from the flags."""
    return {"model": model_state, "optimizer": optimizer_state["state"]}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Around ``dcp.save`` or ``dcp.load``. Every rank raises the error of the first rank that failed."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is as intended
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        raise cause from error


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # On a full disk torch.save says "unexpected pos", and an error loses its causes on the way to other ranks.
            for cause in causes(error):
                if isinstance(cause, OSError):
                    raise OSError(*cause.args) from error
            raise


def _on_first_rank(action: Callable[[], None]) -> None:
    """Run ``action`` on rank 0. The other ranks wait for it, and raise its ``OSError`` too."""
    failure: list[OSError | None] = [None]
    if ranks.rank() == 0:
        try:
            action()
        except OSError as error:
            failure[0] = error
    if dist.is_initialized():
        dist.broadcast_object_list(failure)
    if failure[0] is not None:
        raise failure[0]
