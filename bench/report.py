"""The results as Markdown, JSON and a chart."""

import dataclasses
import importlib.metadata
import json
import pathlib
import platform

import torch

import ep_ops
from bench.measure import Result

_LIMITS = ("bound", "FMA peak", "copy", "fresh copy")


def describe_machine(device: torch.device) -> dict[str, str]:
    cpu = torch.cpu.get_capabilities()
    bf16 = "with" if any(cpu.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16")) else "no"
    name = cpu.get("cpu_name") or platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    processor = f"{name}, {torch.get_num_threads()} threads, {vectors}, {bf16} bf16 instructions"
    machine = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor}
    machine |= {"python": platform.python_version(), "ep_ops": ep_ops.__version__, "torch": str(torch.__version__)}
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    return machine | {
        name: installed[name] for name in ("triton", "transformers", "liger-kernel", "sonic-moe") if name in installed
    }


def heading(machine: dict[str, str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.items() if name != "device")
    return f"# {machine['device']}\n\n{versions}\n"


def _relative_times(result: Result) -> dict[str, float]:
    first = next(iter(result.rows.values()))["ms"]
    return {name: row["ms"] / first for name, row in result.rows.items()}


def table(result: Result) -> str:
    """``x first`` is each time over the first row's, in the same run."""
    relative = _relative_times(result)
    others = dict.fromkeys(column for row in result.rows.values() for column in row if column != "ms")
    cells = [["", "ms", "x first", *others]]
    for name, row in result.rows.items():
        figures = [row["ms"], relative[name], *(row.get(column) for column in others)]
        cells.append([name, *("" if v is None else f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in figures)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |" for line in cells
    ]
    skipped = [f"\nSkipped {name}: {why}" for name, why in result.skipped.items()]
    return "\n".join([f"## {result.section}: {result.case}\n", *lines, *skipped, ""])


def write(folder: pathlib.Path, machine: dict[str, str], results: list[Result]) -> None:
    record = {"machine": machine, "results": [dataclasses.asdict(result) for result in results]}
    (folder / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    (folder / "results.md").write_text("\n".join([heading(machine), *map(table, results)]))


def draw(folder: pathlib.Path, machine: dict[str, str], results: list[Result]) -> None:
    try:
        _chart(folder / "results.png", machine["device"], [result for result in results if len(result.rows) > 1])
    except ModuleNotFoundError as error:
        print(f"Skipped the chart: {error.name} is not installed.")


def _chart(path: pathlib.Path, title: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    heights = [len(result.rows) + 1 for result in results]
    figure = Figure(figsize=(9, 0.6 + 0.26 * sum(heights)), layout="constrained")
    figure.suptitle(f"Time in ms (shorter is faster)\n{title}", fontsize=10)
    panels = figure.subplots(len(results), squeeze=False, height_ratios=[height - 1 for height in heights])[:, 0]
    for axes, result in zip(panels, results, strict=True):
        names, relative = list(result.rows), _relative_times(result)
        colours = [
            "#1f6fb2" if name.startswith("ep_ops") else "#d5d5d5" if name in _LIMITS else "#8a8a8a" for name in names
        ]
        bars = axes.barh(names, [row["ms"] for row in result.rows.values()], color=colours)
        axes.bar_label(
            bars, [f"{result.rows[name]['ms']:.4g}  ({relative[name]:.2f} x)" for name in names], padding=3, size=8
        )
        axes.set_title(result.case, fontsize=8, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set_xticks([])
        axes.tick_params(labelsize=8, length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
