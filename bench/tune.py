"""``python -m bench --tune``: times each GEMM of a layer with its other candidates, and writes a tuning table."""

import argparse
import dataclasses
import functools
import json
import pathlib
import sys
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

import ep_ops
from bench.kernels import layer_inputs, parse_shape
from bench.workloads import ours
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton import autotune, tuning

SHAPES = (
    (24576, 1536, 256, 128, 8),
    (32768, 4096, 1024, 128, 8),
    (32768, 2048, 768, 128, 8),
    (1024, 2048, 768, 128, 8),
    (16, 2048, 768, 128, 8),
)
_LEAST_GAIN = 1.02  # any less may be noise


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    fp8: str | None = None
    train: bool = True

    def __str__(self) -> str:
        precision = self.fp8 or str(self.dtype).removeprefix("torch.")
        return f"{'training' if self.train else 'inference'}, (T, D, F, E, K) = {self.shape}, {precision}"

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # A sweep sees only its own thread's launches.
        with torch.set_grad_enabled(self.train), torch.autograd.set_multithreading_enabled(False):
            y = ours(*inputs, fp8=self.fp8)
            return [y.detach(), *torch.autograd.grad(y, inputs[1:], inputs[1].detach())] if self.train else [y]

    def sweep(self, inputs: Sequence[Tensor], timer: tuning.Timer) -> tuning.Timings:
        return tuning.sweep(functools.partial(self.run, inputs), timer)

    def is_right(self, device: torch.device) -> bool:
        inputs = layer_inputs(self.shape, self.dtype, device)
        got = self.run(inputs)
        with ep_ops.backend("reference"):
            return tuning.agree(got, self.run(inputs))


def tune(
    cases: Sequence[Case],
    device: torch.device,
    timer: tuning.Timer,
    out: pathlib.Path,
    *,
    every: bool,
    record: pathlib.Path | None = None,
) -> int:
    """Print each GEMM's timings, of ``every`` candidate or of the best, and add the winners to the table in ``out``.

    Returns 1 if any candidate gave wrong values.
    """
    gpu, wrong = target_of(device), 0
    path = out / tuning.table_name(gpu.model or "rehearsal")
    out.mkdir(parents=True, exist_ok=True)
    records = []
    for case in cases:
        timings = case.sweep(layer_inputs(case.shape, case.dtype, device), timer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", tuning.WrongValues)
            winners = tuning.fastest(timings, functools.partial(case.is_right, device))
        table = tuning.decode(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}
        print(f"### {case}\n\n| GEMM | tile | ms | gain | |\n|---|---|---|---|---|")
        for gemm, times in timings.items():
            rule = next(iter(times))
            best = winners.get(gemm, rule)
            best = best if times[rule] >= _LEAST_GAIN * times[best] else rule
            table.pop(gemm, None)
            table |= {} if best == rule else {gemm: best}
            for tile in times if every else dict.fromkeys((rule, best)):
                notes = ", ".join(["rule"] * (tile == rule) + ["chosen"] * (tile == best))
                ms = "did not build" if times[tile] == float("inf") else f"{times[tile]:.3f}"
                print(f"| {gemm if tile == rule else ''} | {tile} | {ms} | {times[rule] / times[tile]:.2f} | {notes} |")
        faults = [f"\n**{each.message}**" for each in caught if each.category is tuning.WrongValues]
        wrong |= bool(faults)
        print(*faults, flush=True)
        # After each case, so that an interrupted sweep keeps what it has.
        path.write_text(json.dumps(tuning.encode(table), indent=1) + "\n", encoding="utf-8")
        if record is not None:
            records += [
                {"shape": case.shape, "site": gemm, **dataclasses.asdict(tile), "ms": ms}
                for gemm, times in timings.items()
                for tile, ms in times.items()
            ]
            dtype = str(case.dtype).removeprefix("torch.")
            record.write_text(json.dumps({"target": gpu.name, "dtype": dtype, "timings": records}))
    return wrong


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench --tune", description=__doc__)
    parser.add_argument("--shape", type=parse_shape, action="append", metavar="T,D,F,E,K", help="may be repeated")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--fp8", choices=["rowwise", "blockwise", "mxfp8"])
    parser.add_argument("--inference", action="store_true", help="time the forward pass alone")
    parser.add_argument("--every", action="store_true", help="print each candidate, not only the best")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("bench-results"), help="folder for the table")
    parser.add_argument("--json", type=pathlib.Path, help="write every timing to this file")
    options = parser.parse_args(argv)
    device = torch.device(options.device)
    timer = autotune.timer_for(device)
    if timer is None or (device.type == "cuda" and not torch.cuda.is_available()):
        print(f"Tuning needs a GPU, and {device} is not one. python -m bench.kernels needs none.", file=sys.stderr)
        return 2
    gpu, dtype = target_of(device), getattr(torch, options.dtype)
    print(f"{gpu.name}, {gpu.processors} multiprocessors, torch {torch.__version__}\n")
    cases = [Case(shape, dtype, options.fp8, not options.inference) for shape in options.shape or SHAPES]
    return tune(cases, device, timer, options.out, every=options.every, record=options.json)
