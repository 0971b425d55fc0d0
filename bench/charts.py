"""The results as charts: every time, and the headline speed-ups that the README shows."""

import pathlib

from bench.measure import Result

_LIMITS = ("bound", "FMA peak", "bandwidth", "copy", "fresh copy")
_OURS, _PEER, _LIMIT, _LOSS = "#1f6fb2", "#8a8a8a", "#d5d5d5", "#c8553d"


def draw(folder: pathlib.Path, device: str, results: list[Result]) -> None:
    try:
        _times(folder / "results.png", device, [result for result in results if len(result.rows) > 1])
        if bars := speedups(results):
            _speedups(folder / "speedups.png", device, bars)
    except ModuleNotFoundError as error:
        print(f"Skipped the charts: {error.name} is not installed.")


def speedups(results: list[Result]) -> list[tuple[str, str, float]]:
    """Each headline, and then each loss to a peer: its label, the fastest peer that ran, and its time over ours."""
    headlines = [(each.headline.label, each.speedup(each.headline)) for each in results if each.headline]
    goals = [(goal.label, *found) for each in results for goal in each.goals if (found := each.speedup(goal))]
    losses = [(label, peer, ratio) for label, peer, ratio in goals if ratio < 1 and _colour(peer) == _PEER]
    return [(label, *found) for label, found in headlines if found] + sorted(losses, key=lambda loss: -loss[2])


def _colour(row: str) -> str:
    return _OURS if row.startswith("ep_ops") else _LIMIT if row in _LIMITS else _PEER


def _speedups(path: pathlib.Path, device: str, bars: list[tuple[str, str, float]]) -> None:
    from matplotlib.figure import Figure

    labels, peers, ratios = zip(*bars, strict=True)
    figure = Figure(figsize=(11, 0.8 + 0.24 * len(bars)), layout="constrained")
    figure.suptitle(f"Speed-up over the fastest peer\n{device}", fontsize=9)
    axes = figure.subplots()
    colours = [_OURS if ratio >= 1 else _LOSS for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for row, (peer, ratio) in enumerate(zip(peers, ratios, strict=True)):
        axes.text(1.03 * max(ratio, 1), row, f"{ratio:.2f} x {peer}", va="center", size=8)
    axes.axvline(1, color=_PEER, linewidth=0.8)
    axes.set_xscale("log")  # so that half the speed and twice the speed have bars of one length
    axes.set_xlim(0.9 * min(*ratios, 1), 24 * max(*ratios, 1))
    axes.invert_yaxis()
    axes.tick_params(which="both", labelsize=8, length=0, labelbottom=False)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)


def _times(path: pathlib.Path, device: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    heights = [len(result.rows) + 1 for result in results]
    figure = Figure(figsize=(9, 0.6 + 0.26 * sum(heights)), layout="constrained")
    figure.suptitle(f"Time in ms (shorter is faster)\n{device}", fontsize=10)
    panels = figure.subplots(len(results), squeeze=False, height_ratios=[height - 1 for height in heights])[:, 0]
    for axes, result in zip(panels, results, strict=True):
        names, relative = list(result.rows), result.relative_times()
        colours = list(map(_colour, names))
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
