"""Chooses how a GEMM runs: a :class:`GemmDesc` goes in, and a :class:`GemmConfig` comes out.

Nothing here is timed, so the same call gives the same bits. ``base`` has the rules that suit any GPU, and ``tma`` those
that Hopper and Blackwell share. Each architecture has a file of its own, whose class ``Heuristics`` overrides what
differs there. ``variants`` lists the other configurations that the tuner may try.

A graph for training with a dynamic T gets the tiles for many rows, unless T has a known bound.

To add an architecture, write its file, and name that in a new row of ``ARCHITECTURES`` in ``lowering/target.py``.
"""

import functools
import importlib

from ep_ops.lowering.target import Target
from ep_ops.lowering.triton.heuristics.base import BaseHeuristics
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.lowering.triton.heuristics.variants import is_usable


@functools.cache
def heuristics_for(gpu: Target) -> BaseHeuristics:
    return importlib.import_module(f"{__name__}.{gpu.architecture.heuristics}").Heuristics(gpu)


@functools.cache
def default_config(gpu: Target, gemm: GemmDesc) -> GemmConfig:
    """The configuration of ``gemm``, unless tuning has found a faster one."""
    heuristics = heuristics_for(gpu)
    return heuristics.fit_shared_memory(gemm, heuristics.choose(gemm))


def candidates(gpu: Target, gemm: GemmDesc) -> list[GemmConfig]:
    """What the tuner times: the default configuration, and then its variants, the most promising first."""
    heuristics, default = heuristics_for(gpu), default_config(gpu, gemm)
    others = [
        heuristics.fit_shared_memory(gemm, each) for each in heuristics.variants(gemm, default) if is_usable(each)
    ]
    return list(dict.fromkeys([default, *others]))
