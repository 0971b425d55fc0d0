"""The checkpoints of ``train``.

``DIR/step-N/`` is a ``torch.distributed.checkpoint`` of the model and the optimizer, so it loads on any number of
ranks, with ``run.json`` beside it. It is written under another name and renamed, so it is whole or absent.
"""

import dataclasses
import json
import pathlib
import re
import shutil
import tempfile
import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ep_ops.cli import UsageError
from ep_ops.cli.model import ModelShape

FORMAT = 1


def step_of(checkpoint: pathlib.Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def latest(folder: pathlib.Path, shape: ModelShape) -> pathlib.Path | None:
    """The checkpoint to resume from, once it is known to fit ``shape`` and that ``folder`` can take more."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to --checkpoint-dir {folder}: {error.strerror}.") from error
    found = [path for path in folder.iterdir() if re.fullmatch(r"step-\d+", path.name)]
    if not found:
        return None
    checkpoint = max(found, key=step_of)
    try:
        run = json.loads((checkpoint / "run.json").read_bytes())
        if run["format"] != FORMAT:
            raise UsageError(f"{checkpoint} has format {run['format']}, which needs a newer ep_ops.")
        saved = {name: run["model"][name] for name in dataclasses.asdict(shape)}
        cut = [name for name, size in run["files"].items() if (checkpoint / name).stat().st_size != size]
        if cut:
            raise ValueError(f"{cut[0]} has changed size")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{checkpoint} is damaged ({error}). Move it away to resume from the one before.") from error
    flags = [f"--{name.replace('_', '-')} {value}" for name, value in saved.items() if value != getattr(shape, name)]
    if flags:
        raise UsageError(f"{checkpoint} holds another model. Pass {' '.join(flags)}, or another --checkpoint-dir.")
    return checkpoint


def _stored(model_state: dict[str, Any], optimizer_state: dict[str, Any]) -> dict[str, Any]:
    """The weights and the optimizer's moments. Its settings always come from the flags."""
    return {"model": model_state, "optimizer": optimizer_state["state"]}


def _transfer(operation: Any, state: dict[str, Any], path: pathlib.Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is as intended
        operation(state, checkpoint_id=path)


def save(
    folder: pathlib.Path, step: int, shape: ModelShape, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    first = not dist.is_initialized() or dist.get_rank() == 0
    unfinished = folder / "unfinished-step"
    if first:
        shutil.rmtree(unfinished, ignore_errors=True)
    if dist.is_initialized():
        dist.barrier()
    _transfer(dcp.save, _stored(*get_state_dict(model, optimizer)), unfinished)
    if first:
        files = {path.name: path.stat().st_size for path in sorted(unfinished.iterdir())}
        run = {"format": FORMAT, "model": dataclasses.asdict(shape), "files": files}
        (unfinished / "run.json").write_text(json.dumps(run, indent=2) + "\n")
        unfinished.rename(folder / f"step-{step}")


def load(checkpoint: pathlib.Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    _transfer(dcp.load, _stored(model_state, optimizer_state), checkpoint)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
