"""``python -m ep_ops check``: every kernel on this machine's device, against the reference."""

import argparse
import collections
import contextlib
import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import ep_ops
from ep_ops.cli import UsageError, check_kernels, check_ranks, ranks
from ep_ops.lowering import select

_SUITES = [check_kernels.plain_checks, check_kernels.fp8_checks, check_kernels.packed_checks, check_ranks.checks]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes a GPU if it can")
    parser.add_argument("--interpret", action="store_true", help="check the Triton kernels on CPU, in the interpreter")


def run(args: argparse.Namespace) -> int:
    if args.interpret and args.device == "cuda":
        raise UsageError("--interpret runs on the CPU; leave out --device cuda.")
    kind = "cpu" if args.interpret else ranks.device_type(args.device)
    return ranks.run_on_ranks(ranks.given_world() or 1, kind, _check_all, args.interpret)


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """The worst over the pairs; infinite for a wrong shape or a NaN."""
    worst = 0.0
    for a, b in zip(got, want, strict=True):
        if a.shape != b.shape:
            return math.inf
        error = ((a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-30)).item()
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def _check_all(device: torch.device, interpret: bool) -> int:
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter" if interpret else "cpu"
    ranks.say(f"ep_ops {ep_ops.__version__}, torch {torch.__version__}, on {where}\n")
    with ep_ops.testing.interpret() if interpret else contextlib.nullcontext():
        results = print_checks((check for suite in _SUITES for check in suite(device, interpret)), device)
    ranks.say(f"\n{results['passed']} passed, {results['failed']} failed")
    return int(results["failed"] > 0)


def print_checks(
    checks: Iterable[check_kernels.Check], device: torch.device, heading: bool = True
) -> collections.Counter[str]:
    """Run them, a row each, and count the outcomes."""
    if heading:
        ranks.say(f"{'check':<44}{'precision':<11}{'kernels':<27}{'error':>9}{'limit':>9}")
    results: collections.Counter[str] = collections.Counter()
    for check in checks:
        backends, error, problem, independent = _measure(check)
        if dist.is_initialized():
            worst = torch.tensor(error, device=device)
            dist.all_reduce(worst, dist.ReduceOp.MAX)
            error = worst.item()
        result = "failed" if error > check.limit else "passed" if independent else "uncounted"
        results[result] += 1
        words = {"passed": "ok", "failed": f"FAILED {problem}", "uncounted": "not counted: it is the reference"}
        row = f"{check.name:<44}{check.precision:<11}{backends:<27}{error:>9.1e}{check.limit:>9.1e}"
        ranks.say(f"{row}  {words[result]}".rstrip())
    return results


def _measure(check: check_kernels.Check) -> tuple[str, float, str, bool]:
    """The backends, the error, any exception, and whether the two sides ran different code at all."""
    tested: set[tuple[str, str]] = set()
    trusted: set[tuple[str, str]] = set()
    try:
        with select.observe(lambda choice: tested.add((choice.op, choice.backend))):
            got = check.run()
        with ep_ops.backend("reference"), select.observe(lambda choice: trusted.add((choice.op, choice.backend))):
            error, problem = relative_error(got, (check.want or check.run)()), ""
    except Exception as failure:  # a kernel that does not compile is one row, not the end of the table
        error, problem = math.inf, f"{type(failure).__name__}: {str(failure).strip()[-300:]}"
    # A cached graph selects nothing, but then its kernels are inlined Triton.
    return ", ".join(sorted({backend for _, backend in tested})), error, problem, not tested or not tested <= trusted
