"""What each stage does, in a process of its own. It prints its part of the page as it goes."""

import argparse
import contextlib
import functools
import pathlib
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence

import torch

import ep_ops
from bench import layer, peers, report, tune
from bench.gpu_report import bounds, precompile
from bench.kernels import layer_inputs
from bench.measure import Suite
from bench.tune import Case
from bench.workloads import Layer, Shape, ours
from ep_ops.cli import check, check_kernels
from ep_ops.lowering.target import KNOWN, Target, target_of
from ep_ops.lowering.triton import timing

_LARGE, _QWEN = (32768, 4096, 1024, 128, 8), (2048, 768, 128, 8)
FAMILIES = {
    "training": [Case(_LARGE), Case((24576, 1536, 256, 128, 8)), Case((32768, 4096, 512, 128, 8))],
    "decoding": [Case((tokens, *_QWEN), train=False) for tokens in (1, 16, 1024)],
    "fp8": [Case(_LARGE, fp8="blockwise")],
}
_TINY = (4, 16, 16, 1, 1)
_REHEARSED = {"training": [Case(_TINY)], "decoding": [], "fp8": [Case(_TINY, fp8="blockwise", train=False)]}


class Stages:
    def __init__(self, out: pathlib.Path, cores: int, rehearse: bool) -> None:
        self.out, self.cores, self.rehearse = out, cores, rehearse
        self.device = torch.device("cpu" if rehearse else "cuda")
        self.families = _REHEARSED if rehearse else FAMILIES

    def machine(self) -> int:
        if not self.rehearse and not torch.cuda.is_available():
            print("torch finds no GPU. To try the report without one, pass --rehearse.", file=sys.stderr)
            return 2
        print("**This is a rehearsal on a CPU. Its figures say nothing about any GPU.**\n" * self.rehearse)
        print(report.heading(report.describe_machine(self.device)).removeprefix("# "))
        return 0

    def compile(self) -> int:
        gpu = KNOWN["sm_90"] if self.rehearse else target_of(self.device)
        jobs = self.jobs(gpu)[: 2 if self.rehearse else None]
        print(f"{len(jobs)} kernels for {gpu.name}, on {self.cores} cores.", flush=True)
        seconds, problems = precompile.compile_all(gpu, jobs, self.cores)
        print(f"They took {seconds:.0f} s in all.", *(f"\n- {problem}" for problem in problems))
        return int(bool(problems))

    def jobs(self, gpu: Target) -> list[precompile.Job]:
        """The kernels of the later stages, in their order. Inductor and the tests compile their own."""
        cases = [case for family in self.families.values() for case in family]
        with precompile.collect(gpu) as jobs:
            for each in _checks(torch.device("cpu"), self.rehearse):
                if "compiled" not in each.name:
                    each.run()
            for case in cases:
                case.run(layer_inputs(case.shape, case.dtype, "cpu", random=False))
            _movers(layer_inputs(cases[0].shape, torch.bfloat16, "cpu", random=False))
            for case in cases:
                case.sweep(layer_inputs(case.shape, case.dtype, "cpu", random=False), _wall_timer)
        return list(jobs.values())

    def check(self, part: str) -> int:
        """Neighbours share kernels, so a part is a run of them."""
        checks, index = list(_checks(self.device, self.rehearse)), int(part)
        mine = checks[len(checks) * index // self.cores : len(checks) * (index + 1) // self.cores]
        with self._kernels():
            return (
                check.print_checks(mine[:2] if self.rehearse else mine, self.device, heading=index == 0)["failed"] > 0
            )

    def sanitizer(self) -> int:
        wanted = ("bf16", "blockwise")
        checks = [each for each in _checks(self.device, self.rehearse) if each.precision in wanted]
        for each in checks:
            if "swiglu" in each.name and "compiled" not in each.name:
                each.run()
                print(f"{each.name}, {each.precision}: ran", flush=True)
        return 0

    def kernels(self) -> int:
        print("A GEMM's bound is `bmm` on equal groups. Any other kernel's is a copy of the least bytes that it moves.")
        timer, large = self._timer(), self.families["training"][0]
        steps = [(str(case), case, case.run) for case in (*self.families["training"][:2], *self.families["fp8"])]
        with self._kernels():
            for name, case, step in [*steps, (f"dispatch and combine, {large.shape}", large, _movers)]:
                print(f"\n### {name}\n\n{bounds.HEADER}")
                run = functools.partial(step, layer_inputs(case.shape, case.dtype, self.device))
                for row in bounds.rows(run, case.shape[0] * case.shape[4], timer):
                    print(row, flush=True)
        return 0

    def layer(self) -> int:
        print("Liger's tuning is off, since it takes minutes. `python -m bench` tunes it, and compiles the peers.\n")
        suite = Suite(self.device, self.rehearse)
        training, decoding, fp8 = self.families.values()
        for case in [training[0], *fp8, *decoding, *training[1:]]:
            makers: dict[str, Callable[[Shape], Layer]] = {layer.OURS: lambda _: ours}
            if case.fp8 is None:
                makers |= peers.peers(suite.on_gpu, case.dtype, compiled=False)
            else:
                makers[f"{layer.OURS}, {case.fp8}"] = layer.with_recipe(case.fp8)
            tokens, dim, hidden, experts, top_k = case.shape
            shape = Shape(tokens, dim, hidden, experts, top_k, case.dtype, "uniform")
            limit = layer.FP8_LIMIT if case.fp8 else None
            print(
                "#" + report.table(layer.contest(suite, "layer", shape, makers, train=case.train, limit=limit)),
                flush=True,
            )
        return 0

    def candidates(self, family: str) -> int:
        with self._kernels():
            return tune.tune(self.families[family], self.device, self._timer(), self.out, every=True)

    def _kernels(self) -> contextlib.AbstractContextManager[None]:
        return ep_ops.testing.interpret() if self.rehearse else contextlib.nullcontext()

    def _timer(self) -> timing.Timer:
        return _wall_timer if self.rehearse else timing.gpu_timer


def _checks(device: torch.device, small: bool) -> Iterator[check_kernels.Check]:
    yield from check_kernels.plain_checks(device, small)
    yield from check_kernels.fp8_checks(device, small)
    yield from check_kernels.packed_checks(device, small)


def _movers(inputs: Sequence[torch.Tensor]) -> None:
    ids, x, weights, w_in, _ = inputs
    plan = ep_ops.make_plan(ids, len(w_in))
    torch.autograd.grad(ep_ops.combine(ep_ops.dispatch(x, plan), plan, weights), (x, weights), x.detach())


def _wall_timer(runs: Sequence[timing.Run]) -> list[float]:
    return [1e3 * timeit.timeit(run, number=1) for run in runs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--out", type=pathlib.Path, required=True)
    parser.add_argument("--cores", type=int, required=True)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    return int(getattr(Stages(options.out, options.cores, options.rehearse), options.stage)(*options.words))


if __name__ == "__main__":
    sys.exit(main())
