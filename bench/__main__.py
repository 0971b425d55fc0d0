"""``python -m bench``: check, time, and write a table, JSON and charts."""

import argparse
import os
import pathlib
import sys
import time

import torch

from bench import charts, decode, fusion, interfaces, layer, lora, mixed, ops, packed, report, router, scaling
from bench.measure import Suite

SECTIONS = {
    "layer": layer.training,
    "interfaces": interfaces.run,
    "mixed": mixed.run,
    "router": router.run,
    "sizes": layer.sizes,
    "decode": decode.run,
    "token": decode.through_the_module,
    "packed": packed.run,
    "quantize": packed.packing_times,
    "qat": packed.qat,
    "lora": lora.run,
    "fp8": layer.fp8,
    "fusion": fusion.run,
    "ops": ops.run,
    "padding": scaling.padding,
    "growth": scaling.growth,
    "ranks": scaling.ranks,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time ep_ops beside its peers.")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="sections to run")
    parser.add_argument("--quick", action="store_true", help="tiny shapes and no compiling: a smoke test, not figures")
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path("bench-results"), help="folder for the results"
    )
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes of the sections that use real models'")
    parser.add_argument("--tune", nargs=argparse.REMAINDER, help="sweep the GEMM tiles on a GPU instead")
    args = parser.parse_args(argv)
    if args.tune is not None:
        from bench import tune

        return tune.main(args.tune) or 0

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler logs each start and stop
    started = time.perf_counter()
    suite = Suite(torch.device("cuda" if torch.cuda.is_available() else "cpu"), args.quick, args.seed)
    args.out.mkdir(parents=True, exist_ok=True)
    machine = report.describe_machine(suite.device) | {"seed": str(args.seed)}
    print(report.heading(machine), flush=True)
    results = []
    for name in args.only:
        for result in SECTIONS[name](suite):
            results.append(result)
            print(report.table(result), flush=True)
            report.write(args.out, machine, results)  # each time, so that an interrupted run keeps what it has
    print(report.ranking(results))
    charts.draw(args.out, machine["device"], results)
    print(f"Wrote {args.out} in {time.perf_counter() - started:.0f} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
