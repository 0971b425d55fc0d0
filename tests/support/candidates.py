"""Runs a layer with each candidate of each of its GEMMs."""

import functools

import torch

import ep_ops
from ep_ops.lowering.triton import tuning
from tests.support.oracle import assert_near


def each_round(case, form, fp8):
    """Round n takes every GEMM's nth candidate, and is compared with the reference. Returns the number of rounds."""
    run = functools.partial(case.run, form, **({"fp8": fp8} if fp8 else {}))
    with ep_ops.backend("reference"):
        want = run()
    with torch.autograd.set_multithreading_enabled(False):  # tiles are overruled on this thread alone
        timings = tuning.sweep(run, lambda runs: [1] * len(runs))
        rounds = max(map(len, timings.values()))
        for index in range(rounds):
            with tuning.using({gemm: list(times)[index % len(times)] for gemm, times in timings.items()}):
                assert_near(run(), want, torch.bfloat16)
    return rounds
