"""A checkpoint's ``run.json``, which describes the model and the files, and the check of those files against it."""

import contextlib
import hashlib
import io
import json
import os
import pathlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch.distributed.checkpoint as dcp

from ep_ops.cli import UsageError

# Routers renormalize their weights in format 1, and do not in format 2, which is otherwise the same. A reader ignores
# the keys that it does not know, so a key could not keep an earlier ep_ops from resuming with the wrong routers.
_RENORMALIZED, _NOT_RENORMALIZED = 1, 2
NAME = "run.json"
MOVE_AWAY = "Move {} away to resume from the checkpoint before."
_METADATA = ".metadata"
_KEYS_WITHOUT_CHECKSUMS = {"format", "model", "files"}


class Manifest(NamedTuple):
    model: dict[str, int]
    renormalize: bool  # whether the model's routers do
    has_checksums: bool


def write(checkpoint: pathlib.Path, model: dict[str, int], renormalize: bool) -> None:
    # The names come from the metadata, so a rank that wrote to another disk is noticed now, not on resuming.
    names = sorted({_METADATA, *(name for name, _, _ in _tensor_locations(checkpoint))})
    digests = {name: _file_digest(checkpoint / name) for name in names}
    run = {
        "format": _RENORMALIZED if renormalize else _NOT_RENORMALIZED,
        "model": model,
        "files": {name: (checkpoint / name).stat().st_size for name in names},
        "sha256": digests,
    }
    digests[NAME] = _own_digest(run, digests)
    with (checkpoint / NAME).open("w") as file:
        file.write(json.dumps(run, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def verify(checkpoint: pathlib.Path, fields: list[str]) -> Manifest:
    """The manifest, with the model's ``fields``. Raises if a file is not as it was written."""
    with _blaming(checkpoint / NAME):
        run = json.loads((checkpoint / NAME).read_bytes())
        if run["format"] not in (_RENORMALIZED, _NOT_RENORMALIZED):
            raise UsageError(f"{checkpoint / NAME} has format {run['format']}, which needs a newer ep_ops.")
        # Any further key counts, so that damage to the word "sha256" does not switch the check off.
        has_checksums = set(run) != _KEYS_WITHOUT_CHECKSUMS
        if has_checksums and run["sha256"][NAME] != _own_digest(run, run["sha256"]):
            raise ValueError("its checksum differs")
        model, sizes = {name: run["model"][name] for name in fields}, dict(run["files"])
    for name, size in sizes.items():
        with _blaming(checkpoint / name):
            found = (checkpoint / name).stat().st_size
            if found != size:
                raise ValueError(f"it has {found} bytes, and {NAME} says {size}")
            if has_checksums and _file_digest(checkpoint / name) != run["sha256"][name]:
                raise ValueError("its checksum differs")
    if not has_checksums:
        _verify_tensors(checkpoint)
    return Manifest(model, run["format"] == _RENORMALIZED, has_checksums)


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
    others = {name: digest for name, digest in digests.items() if name != NAME}
    return hashlib.sha256(json.dumps({**run, "sha256": others}, sort_keys=True).encode()).hexdigest()
