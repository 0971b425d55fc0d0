"""``python -m ep_ops check``: every kernel on this machine's device, against the reference."""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import ep_ops
from ep_ops.cli import ranks
from ep_ops.cli.errors import UsageError
from ep_ops.lowering import select

# Modules of this package, each with a function `checks(device, small)`.
_SUITES = ["check_core", "check_fp8", "check_ranks"]


@dataclasses.dataclass(frozen=True)
class Check:
    """``run()`` returns outputs and gradients. It runs as selection has it, and ``want()`` runs on the reference."""

    name: str
    precision: str
    run: Callable[[], Sequence[Tensor]]
    limit: float  # of the relative error; 0 asks for equal values
    want: Callable[[], Sequence[Tensor]] | None = None  # by default, ``run`` again


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes a GPU if it can")
    parser.add_argument("--interpret", action="store_true", help="check the Triton kernels on CPU, in the interpreter")


def run(args: argparse.Namespace) -> int:
    if args.interpret and args.device == "cuda":
        raise UsageError("--interpret runs on the CPU; leave out --device cuda.")
    kind = "cpu" if args.interpret else ranks.device_type(args.device)
    return ranks.run_on_ranks(ranks.given_world() or 1, kind, _check_all, args.interpret)


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The output, and each input's gradient for a fixed gradient of the output."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    dy = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, dy)]


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """The worst over the pairs; infinite for a wrong shape or a NaN."""
    worst = 0.0
    for a, b in zip(got, want, strict=True):
        if a.shape != b.shape:
            return math.inf
        error = ((a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-30)).item()
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def _all_checks(device: torch.device, small: bool) -> Iterator[Check]:
    for suite in _SUITES:
        yield from importlib.import_module(f"ep_ops.cli.{suite}").checks(device, small)


def _check_all(device: torch.device, interpret: bool) -> int:
    first = not dist.is_initialized() or dist.get_rank() == 0
    say: Callable[..., Any] = functools.partial(print, flush=True) if first else lambda *_: None
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter" if interpret else "cpu"
    say(f"ep_ops {ep_ops.__version__}, torch {torch.__version__}, on {where}\n")
    say(f"{'check':<44}{'precision':<11}{'kernels':<18}{'error':>9}{'limit':>9}")
    failures = total = 0
    with ep_ops.testing.interpret() if interpret else contextlib.nullcontext():
        for check in _all_checks(device, interpret):
            backends, error, problem = _measure(check)
            if dist.is_initialized():
                worst = torch.tensor(error, device=device)
                dist.all_reduce(worst, dist.ReduceOp.MAX)
                error = worst.item()
            total, failures = total + 1, failures + (error > check.limit)
            verdict = "ok" if error <= check.limit else f"FAILED {problem}".rstrip()
            say(f"{check.name:<44}{check.precision:<11}{backends:<18}{error:>9.1e}{check.limit:>9.1e}  {verdict}")
    say(f"\n{total - failures} passed, {failures} failed")
    return int(failures > 0)


def _measure(check: Check) -> tuple[str, float, str]:
    used: set[str] = set()
    try:
        with select.observe(lambda choice: used.add(choice.backend)):
            got = check.run()
        with ep_ops.backend("reference"):
            error, problem = relative_error(got, (check.want or check.run)()), ""
    except Exception as failure:  # a kernel that does not compile is one row, not the end of the table
        error, problem = math.inf, f"{type(failure).__name__}: {str(failure).strip()[-300:]}"
    return ", ".join(sorted(used)), error, problem
