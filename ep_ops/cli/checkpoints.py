"""The checkpoints of ``train``.

``DIR/step-N/`` is a ``torch.distributed.checkpoint`` of the model and the optimizer, so it loads on any number of
ranks, with ``run.json`` beside it, which describes the model and the files. It is written under another name and
renamed, so it is whole or absent.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import pathlib
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.storage import WriteResult

from ep_ops.cli import JobError, UsageError, causes, ranks
from ep_ops.cli.model import ModelShape, Transformer

# Routers renormalize their weights in format 1, and do not in format 2, which is otherwise the same. A reader ignores
# the keys that it does not know, so a key could not keep an earlier ep_ops from resuming with the wrong routers.
_RENORMALIZED, _NOT_RENORMALIZED = 1, 2
_MANIFEST, _METADATA, _UNFINISHED = "run.json", ".metadata", "unfinished-step"
_KEYS_WITHOUT_CHECKSUMS = {"format", "model", "files"}
MOVE_AWAY = "Move {} away to resume from the checkpoint before."


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: pathlib.Path
    step: int
    renormalize: bool  # whether the model's routers do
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
    return _verified(path, step, shape)


def save(
    folder: pathlib.Path, step: int, shape: ModelShape, model: Transformer, optimizer: torch.optim.Optimizer
) -> Checkpoint:
    """If it fails on any rank, it raises on all of them and leaves nothing behind."""
    unfinished, path = folder / _UNFINISHED, folder / f"step-{step}"
    renormalize = model.moe_layers()[0].router.renormalize

    def finish() -> None:
        _write_manifest(unfinished, shape, renormalize)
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
            f"cannot load the tensors that {path / _METADATA} lists ({error}). {MOVE_AWAY.format(path.name)}"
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


def _write_manifest(checkpoint: pathlib.Path, shape: ModelShape, renormalize: bool) -> None:
    # The names come from the metadata, so a rank that wrote to another disk is noticed now, not on resuming.
    names = sorted({_METADATA, *(name for name, _, _ in _tensor_locations(checkpoint))})
    digests = {name: _file_digest(checkpoint / name) for name in names}
    run = {
        "format": _RENORMALIZED if renormalize else _NOT_RENORMALIZED,
        "model": dataclasses.asdict(shape),
        "files": {name: (checkpoint / name).stat().st_size for name in names},
        "sha256": digests,
    }
    digests[_MANIFEST] = _own_digest(run, digests)
    with (checkpoint / _MANIFEST).open("w") as file:
        file.write(json.dumps(run, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _verified(checkpoint: pathlib.Path, step: int, shape: ModelShape) -> Checkpoint:
    """Raises if a file is not as it was written, or if the model is not of ``shape``."""
    with _blaming(checkpoint / _MANIFEST):
        run = json.loads((checkpoint / _MANIFEST).read_bytes())
        if run["format"] not in (_RENORMALIZED, _NOT_RENORMALIZED):
            raise UsageError(f"{checkpoint / _MANIFEST} has format {run['format']}, which needs a newer ep_ops.")
        # Any further key counts, so that damage to the word "sha256" does not switch the check off.
        has_checksums = set(run) != _KEYS_WITHOUT_CHECKSUMS
        if has_checksums and run["sha256"][_MANIFEST] != _own_digest(run, run["sha256"]):
            raise ValueError("its checksum differs")
        model, sizes = {name: run["model"][name] for name in dataclasses.asdict(shape)}, dict(run["files"])
    for name, size in sizes.items():
        with _blaming(checkpoint / name):
            found = (checkpoint / name).stat().st_size
            if found != size:
                raise ValueError(f"it has {found} bytes, and {_MANIFEST} says {size}")
            if has_checksums and _file_digest(checkpoint / name) != run["sha256"][name]:
                raise ValueError("its checksum differs")
    if not has_checksums:
        _verify_tensors(checkpoint)
    flags = [f"--{key.replace('_', '-')} {value}" for key, value in model.items() if value != getattr(shape, key)]
    if flags:
        raise UsageError(f"{checkpoint} holds another model. Pass {' '.join(flags)}, or another --checkpoint-dir.")
    return Checkpoint(checkpoint, step, run["format"] == _RENORMALIZED, has_checksums)


def _verify_tensors(checkpoint: pathlib.Path) -> None:
    """Each tensor is stored as a zip archive, with a CRC that torch writes but does not read."""
    with _blaming(checkpoint / _METADATA):
        places = [(checkpoint / name, offset, length) for name, offset, length in _tensor_locations(checkpoint)]
    for path, offset, length in places:
        with _blaming(path), path.open("rb") as file:
            file.seek(offset)
            if zipfile.ZipFile(io.BytesIO(file.read(length))).testzip() is not None:
                raise ValueError(f"the tensor at byte {offset} fails its CRC")


def _tensor_locations(checkpoint: pathlib.Path) -> list[tuple[str, int, int]]:
    """The file, offset and length of each tensor."""
    stored = dcp.FileSystemReader(checkpoint).read_metadata().storage_data.values()
    return [(each.relative_path, each.offset, each.length) for each in stored]


@contextlib.contextmanager
def _blaming(path: pathlib.Path) -> Iterator[None]:
    """Report any error in the block as a problem with the file ``path``."""
    try:
        yield
    except UsageError:
        raise
    except PermissionError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged pickle can raise anything
        reason = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise UsageError(f"{path} is damaged ({reason}). {MOVE_AWAY.format(path.parent.name)}") from error


def _file_digest(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_digest(run: Mapping[str, object], digests: Mapping[str, str]) -> str:
    """The checksum of ``run.json``. It covers the values, not the bytes, so changed line ends or indentation pass."""
    others = {name: digest for name, digest in digests.items() if name != _MANIFEST}
    return hashlib.sha256(json.dumps({**run, "sha256": others}, sort_keys=True).encode()).hexdigest()
