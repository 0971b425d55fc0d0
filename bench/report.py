"""The results as Markdown and JSON."""

import dataclasses
import importlib.metadata
import json
import pathlib
import platform

import torch

import ep_ops
from bench.measure import Result, has_bf16_instructions


def describe_machine(device: torch.device) -> dict[str, str]:
    cpu = torch.cpu.get_capabilities()
    bf16 = "with" if has_bf16_instructions() else "no"
    name = cpu.get("cpu_name") or platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    processor = f"{name}, {torch.get_num_threads()} threads, {vectors}, {bf16} bf16 instructions"
    machine = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor}
    machine |= {"python": platform.python_version(), "ep_ops": ep_ops.__version__, "torch": str(torch.__version__)}
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    others = "triton", "transformers", "peft", "liger-kernel", "sonic-moe", "llama-cpp-python", "zentorch", "kt-kernel"
    return machine | {name: installed[name] for name in others if name in installed}


def heading(machine: dict[str, str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.items() if name != "device")
    return f"# {machine['device']}\n\n{versions}\n"


def table(result: Result) -> str:
    """``x first`` is each time over the first row's, in the same run."""
    relative = result.relative_times()
    others = dict.fromkeys(column for row in result.rows.values() for column in row if column != "ms")
    cells = [["", "ms", "x first", *others]]
    for name, row in result.rows.items():
        figures = [row["ms"], relative[name], *(row.get(column) for column in others)]
        cells.append([name, *("" if v is None else f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in figures)])
    skipped = [f"\nSkipped {name}: {why}" for name, why in result.skipped.items()]
    return "\n".join([f"## {result.section}: {result.case}\n", *_lines(cells), *skipped, ""])


def ranking(results: list[Result]) -> str:
    """Every goal whose peer ran, the furthest from its target first."""
    goals = [(goal, each.speedup(goal)) for each in results for goal in (each.headline, *each.goals) if goal]
    ranked = sorted((found[1] / goal.target, goal.label, *found, goal.target) for goal, found in goals if found)
    cells = [
        [label, peer, *(f"{v:.2f}" for v in (ratio, target, share))] for share, label, peer, ratio, target in ranked
    ]
    return "\n".join(["## Worst first\n", *_lines([["", "over", "speed", "target", "of target"], *cells]), ""])


def _lines(cells: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *body = cells
    return [
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |"
        for line in (header, ["-" * width for width in widths], *body)
    ]


def write(folder: pathlib.Path, machine: dict[str, str], results: list[Result]) -> None:
    record = {"machine": machine, "results": [dataclasses.asdict(result) for result in results]}
    (folder / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    (folder / "results.md").write_text("\n".join([heading(machine), ranking(results), *map(table, results)]))
