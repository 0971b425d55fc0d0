"""What each stage does, in a process of its own. It prints its part of the page as it goes."""

import argparse
import functools
import importlib.util
import pathlib
from collections.abc import Callable, Sequence

import torch

import ep_ops
from bench import layer, peers, report, tune
from bench.gpu_report import bounds, plan, precompile
from bench.gpu_report.results import is_mock
from bench.kernels import layer_inputs
from bench.measure import Suite
from bench.tune import Case
from bench.workloads import Layer, Shape, ours
from ep_ops.cli import check, check_kernels, ranks
from ep_ops.lowering.target import Target, target_of
from ep_ops.lowering.triton import tuning

CPU, GPU = torch.device("cpu"), torch.device("cuda")
_NO_LIGER = """Liger is not installed. On a machine that installs nothing, bring its wheel. Elsewhere, run
`pip download --no-deps liger-kernel`. Here, run `python -m zipfile -e liger_kernel-*.whl liger`, and put `liger` on
`PYTHONPATH`.
"""
_UNTUNED_LIGER = "Liger's tuning is off, since it takes minutes. `python -m bench` tunes it.\n"


class Stages:
    def __init__(self, out: pathlib.Path, cores: int, rehearse: bool) -> None:
        self.out, self.cores, self.rehearse = out, cores, rehearse
        self.cases = {name: Case(**each) for name, each in (plan.REHEARSED_CASES if rehearse else plan.CASES).items()}

    def compile_checks(self) -> int:
        return self._compile(self.jobs_of_checks)

    def compile_cases(self) -> int:
        return self._compile(self.jobs_of_cases)

    def _compile(self, find_jobs: Callable[[Target], list[precompile.Job]]) -> int:
        gpu = target_of(GPU)
        jobs = find_jobs(gpu)
        print(f"{len(jobs)} kernels for {gpu.name}, on {self.cores} cores.")
        seconds, problems = precompile.compile_all(gpu, jobs, self.cores)
        print(f"They took {seconds:.0f} s in all.", *(f"\n- FAILED {problem}" for problem in problems))
        return int(bool(problems))

    def jobs_of_checks(self, gpu: Target) -> list[precompile.Job]:
        """Inductor compiles its own."""
        with precompile.collect(gpu) as jobs:
            for each in self._checks(CPU):
                if "compiled" not in each.name:
                    each.run()
        return list(jobs.values())

    def jobs_of_cases(self, gpu: Target) -> list[precompile.Job]:
        """The rules' kernels, then the other candidates."""
        cases = list(self.cases.values())
        with precompile.collect(gpu) as jobs:
            for case in cases:
                case.run(layer_inputs(case.shape, case.dtype, CPU, random=False))
            _movers(layer_inputs(cases[0].shape, torch.bfloat16, CPU, random=False))
            for case in cases:
                case.sweep(layer_inputs(case.shape, case.dtype, CPU, random=False), _run_untimed)
        return list(jobs.values())

    def check(self, part: str) -> int:
        """Neighbours share kernels, so a part is a run of them."""
        checks, index, parts = self._checks(GPU), int(part), 1 if self.rehearse else plan.CHECK_PARTS
        mine = checks[len(checks) * index // parts : len(checks) * (index + 1) // parts]
        return check.print_checks(mine, GPU, heading=index == 0)["failed"] > 0

    def sanitizer(self) -> int:
        for each in self._checks(GPU):
            if each.precision in ("bf16", "blockwise") and "swiglu" in each.name and "compiled" not in each.name:
                each.run()
                torch.cuda.synchronize()
                print(f"{each.name}, {each.precision}: ran")
        return 0

    def kernels(self) -> int:
        print("A GEMM's bound is `bmm` on equal groups. Any other kernel's is a copy of the least bytes that it moves.")
        first = next(iter(self.cases.values()))
        steps = [(str(case), case, case.run) for case in self.cases.values() if case.train]
        for name, case, step in [*steps, (f"dispatch and combine, {first.shape}", first, _movers)]:
            print(f"\n### {name}\n\n{bounds.HEADER}")
            run = functools.partial(step, layer_inputs(case.shape, case.dtype, GPU))
            for row in bounds.rows(run, case.shape[0] * case.shape[4], tuning.gpu_timer):
                print(row)
        return 0

    def layer(self, name: str) -> int:
        if name == next(iter(self.cases)):
            print(_UNTUNED_LIGER if importlib.util.find_spec("liger_kernel") else _NO_LIGER)
        case = self.cases[name]
        makers: dict[str, Callable[[Shape], Layer]] = {layer.OURS: lambda _: ours}
        if case.fp8 is None:
            makers |= peers.COMPILED_SORT | peers.peers(on_gpu=True, dtype=case.dtype, compiled=False)
        else:
            makers[f"{layer.OURS}, {case.fp8}"] = layer.with_recipe(case.fp8)
        tokens, dim, hidden, experts, top_k = case.shape
        shape = Shape(tokens, dim, hidden, experts, top_k, case.dtype, "uniform")
        limit = layer.FP8_LIMIT if case.fp8 else None
        result = layer.contest(Suite(GPU, self.rehearse), "layer", shape, makers, train=case.train, limit=limit)
        print("#" + report.table(result))
        return 0

    def candidates(self, name: str) -> int:
        wrong = tune.tune([self.cases[name]], GPU, tuning.gpu_timer, self.out, every=True)
        return wrong and not is_mock(torch.cuda.get_device_name())

    def _checks(self, device: torch.device) -> list[check_kernels.Check]:
        suites = (check_kernels.plain_checks, check_kernels.fp8_checks, check_kernels.packed_checks)
        checks = [each for suite in suites for each in suite(device, self.rehearse)]
        if self.rehearse:
            return [each for each in checks if each.precision == "bf16" and "swiglu" in each.name]
        return checks


def _movers(inputs: Sequence[torch.Tensor]) -> None:
    ids, x, weights, w_in, _ = inputs
    plan = ep_ops.make_plan(ids, len(w_in))
    torch.autograd.grad(ep_ops.combine(ep_ops.dispatch(x, plan), plan, weights), (x, weights), x.detach())


def _run_untimed(runs: Sequence[tuning.Run]) -> list[float]:
    for run in runs:
        run()
    return [1.0] * len(runs)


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
    ranks.leave(main())  # autograd's thread may still be freeing tensors, and would abort Python's shutdown
