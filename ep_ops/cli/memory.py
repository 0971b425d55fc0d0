"""Refuses a job that cannot fit in this machine's memory.

Waiting for an allocation to fail is no answer: the system grants more memory than it has, then kills the process.
"""

import argparse
import decimal
import os

from ep_ops.cli import SMALLER, UsageError

_PROCESS_BYTES = 100 * 2**20  # what a process holds for itself once it has imported torch


def check(args: argparse.Namespace, kind: str, local_ranks: int) -> None:
    if not hasattr(os, "sysconf"):
        return
    needed, installed = least_bytes(args, kind, local_ranks), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        who = "this job needs" if local_ranks == 1 else f"the {local_ranks} ranks of this job need"
        raise UsageError(
            f"{who} at least {_gigabytes(needed)} of memory, and the machine has {_gigabytes(installed)}. {SMALLER}"
        )


def parameter_count(args: argparse.Namespace) -> int:
    block = 4 * args.dim + 2 + args.experts * (1 + 3 * args.hidden_dim)
    return int(args.dim * (args.layers * block + 2 * 256 + args.seq_len + 1))


def least_bytes(args: argparse.Namespace, kind: str, local_ranks: int) -> int:
    """A lower bound on the host memory of ``local_ranks`` ranks. It is arithmetic, so absurd flags cost nothing."""
    weights, tokens, world = 4 * parameter_count(args), args.batch * args.seq_len, args.ep * args.fsdp
    peak = local_ranks * max(weights, 8 * tokens)  # each rank builds the whole model and draws the whole batch
    if kind == "cpu":
        itemsize = 1 if args.fp8 else 2 if args.dtype == "bf16" else 4
        routes = args.top_k if min(args.capacity_factor or 1, 1) == 1 else 0  # a lower factor may drop nearly all
        saved = args.layers * (itemsize * (5 * args.dim + 2 * routes * args.hidden_dim) + 4 * args.experts) + 4 * 256
        # Beside the weights: a gradient and two moments at the optimizer's step, or what backward needs before it.
        peak = max(peak, (weights + max(3 * weights, tokens * saved)) * local_ranks // world)
    return int(peak + local_ranks * _PROCESS_BYTES)


def _gigabytes(size: int) -> str:
    return f"{decimal.Decimal(size) / 10**9:.4g} GB"  # a flag can be too large for a float
