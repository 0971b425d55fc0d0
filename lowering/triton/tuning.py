"""Lets timings overrule the tile rules: a sweep's winners, or the table that the package ships for a GPU."""

import contextlib
import contextvars
import dataclasses
import functools
import json
import pathlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from ep_ops.lowering.target import Target
from ep_ops.lowering.triton.candidates import candidates
from ep_ops.lowering.triton.tiles import Site, Tile, rule
from ep_ops.lowering.triton.timing import Timer

Result = TypeVar("Result")
Table = dict[str, Tile]  # by site
Timings = dict[str, dict[Tile, float]]  # by site; the rule's tile comes first, and infinity is one that did not build

TABLES = pathlib.Path(__file__).with_name("tables")

_winners: contextvars.ContextVar[Table | None] = contextvars.ContextVar("winners", default=None)
_sweep: contextvars.ContextVar[tuple[Timer, Timings] | None] = contextvars.ContextVar("sweep", default=None)


class WrongValues(UserWarning):
    """A tile's results differ from the reference's."""


def can_time(device: torch.device) -> bool:
    """Whether ``device`` is a GPU, and results may depend on timings."""
    return device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def is_overruled() -> bool:
    """Whether this thread is in a sweep, or uses one's winners."""
    return _winners.get() is not None


def with_tile(gpu: Target, site: Site, run: Callable[[Tile], Result]) -> Result:
    """``run`` with the tile of ``site``. In a sweep, it runs with each candidate first."""
    state, winners = _sweep.get(), _winners.get()
    if state is not None and str(site) not in state[1]:
        timer, timings = state
        times = timings[str(site)] = {}  # before those of any site that runs inside a candidate
        tiles = candidates(gpu, site)
        times.update(zip(tiles, timer([functools.partial(run, tile) for tile in tiles]), strict=True))
    if winners is None and gpu.model and not torch.are_deterministic_algorithms_enabled():
        winners = _shipped(gpu.model)
    return run((winners and winners.get(str(site))) or rule(gpu, site))


@contextlib.contextmanager
def _holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def using(winners: Table) -> contextlib.AbstractContextManager[None]:
    """On this thread, launch each site of ``winners`` with its tile, and any other with its rule's."""
    return _holding(_winners, winners)


def sweep(run: Callable[[], object], timer: Timer) -> Timings:
    """Call ``run`` once, and time the candidates of each GEMM that it launches on this thread."""
    timings: Timings = {}
    with _holding(_sweep, (timer, timings)), using({}):
        run()
    return timings


def fastest(timings: Timings, is_right: Callable[[], bool]) -> Table:
    """Each site's fastest tile among those that give the right values. It warns of any faster one that does not.

    ``is_right`` runs the op, and compares it with the reference. It must take new inputs each time, or a kernel that
    writes nothing would pass on what its last run left in memory.
    """

    def passes(table: Table) -> bool:
        with using(table):
            return is_right()

    ranked = {site: sorted(times, key=times.__getitem__) for site, times in timings.items()}
    winners = {site: tiles[0] for site, tiles in ranked.items()}
    if passes(winners):
        return winners
    if not passes({}):
        warnings.warn(
            f"ep_ops: these GEMMs are not tuned, because on random inputs even their default tiles give other values "
            f"than the reference: {'; '.join(timings)}. Run `python -m ep_ops check`.",
            WrongValues,
            stacklevel=2,
        )
        return {}
    winners = {}
    for site, tiles in reversed(ranked.items()):  # a site that runs inside another's candidate comes after it
        default = next(iter(timings[site]))
        for tile in tiles:
            if tile == default or passes(winners | {site: tile}):
                winners[site] = tile
                break
            warnings.warn(
                f"ep_ops: the tile ({tile}) gives wrong values for ({site}), so it is not used.",
                WrongValues,
                stacklevel=2,
            )
    return winners


def agree(got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
    """Whether every row of ``got`` is near that of ``want``. One wrong tile among thousands would hide in a norm."""
    for a, b in zip(got, want, strict=True):
        if b.numel():
            sizes, errors = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (b, a - b))
            if not (errors <= 0.05 * sizes.clamp(min=sizes.square().mean().sqrt())).all():
                return False
    return True


def table_name(model: str) -> str:
    """A table holds for one GPU and one Triton: another may compile a tile to other resources, or wrongly."""
    version = ".".join(triton.__version__.split(".")[:2])
    return re.sub(r"[^a-z0-9.]+", "-", f"{model} triton {version}".lower()) + ".json"


def encode(table: Table) -> dict[str, Any]:
    return {site: dataclasses.asdict(tile) for site, tile in table.items()}


def decode(stored: dict[str, Any]) -> Table:
    return {site: Tile(**tile) for site, tile in stored.items()}


@functools.cache
def _shipped(model: str) -> Table:
    path = TABLES / table_name(model)
    return decode(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}
