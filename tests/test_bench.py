"""The benchmark runs, and times nothing that is wrong."""

import json

import pytest
import torch

from bench import charts, checkpoint, layer, measure, report, workloads
from bench.__main__ import SECTIONS, main

SUITE = measure.Suite(torch.device("cpu"), quick=True)


@pytest.mark.slow
def test_a_quick_run_writes_every_section(tmp_path):
    assert main(["--quick", "--out", str(tmp_path)]) == 0
    record = json.loads((tmp_path / "results.json").read_text())
    assert {result["section"] for result in record["results"]} == set(SECTIONS)
    assert record["machine"]["torch"] == torch.__version__
    assert "| transformers" in (tmp_path / "results.md").read_text()
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("results.png", "speedups.png"))


@pytest.mark.slow
def test_the_large_checkpoints_run_on_a_tiny_one(tmp_path, capsys):
    checkpoint.main([str(tmp_path), "--quick"])
    output = capsys.readouterr().out
    assert "x the time of reading" in output and "A LoRA step" in output


def test_a_speed_up_is_over_the_fastest_peer_that_ran():
    rows = {name: {"ms": ms} for name, ms in {"ours": 4.0, "slow": 9.0, "fast": 2.0, "bound": 1.0}.items()}
    headlines = measure.Headline("a loss", "ours", ["slow", "absent", "fast"]), measure.Headline("", "ours", ["absent"])
    results = [measure.Result("layer", "", rows, headline=headline) for headline in (*headlines, None)]
    assert charts.speedups(results) == [("a loss", "fast", 0.5)]


def test_the_chart_has_every_loss_to_a_peer_and_none_to_a_limit_or_to_ourselves():
    times = {"ep_ops": 4.0, "ep_ops, int4": 1.0, "bandwidth": 1.0, "torch": 2.0, "slow": 8.0}
    goals = [measure.Headline(f"over {name}", "ep_ops", [name]) for name in times]
    result = measure.Result("", "", {name: {"ms": ms} for name, ms in times.items()}, goals=goals)
    assert charts.speedups([result]) == [("over torch", "torch", 0.5)]


def test_the_ranking_starts_with_the_row_that_is_furthest_from_its_target():
    rows = {name: {"ms": ms} for name, ms in {"ours": 4.0, "peer": 6.0, "limit": 2.0}.items()}
    goals = [measure.Headline(*each) for each in (("near", "ours", ["limit"], 0.55), ("far", "ours", ["peer"], 3.0))]
    result = measure.Result("", "", rows, headline=measure.Headline("ahead", "ours", ["peer"]), goals=goals)
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.ranking([result]).splitlines()[4:]]
    assert lines[0] == ["far", "peer", "1.50", "3.00", "0.50"] and [line[0] for line in lines[1:]] == ["near", "ahead"]


def test_a_wrong_or_absent_peer_is_skipped_by_name_and_a_wrong_result_of_ours_stops_the_run():
    def wrong(shape):
        return lambda *args: workloads.ours(*args) * 1.01

    shape = workloads.Shape(8, 8, 8)
    makers = {"ep_ops": lambda _: workloads.ours, "wrong": wrong, "absent": lambda _: __import__("no_such_peer")}
    result = layer.contest(SUITE, "layer", shape, makers, train=True)
    assert list(result.rows) == ["ep_ops", "bound", "FMA peak"]
    assert "off by 0.01" in result.skipped["wrong"] and result.skipped["absent"] == "no_such_peer is not installed"
    with pytest.raises(measure.WrongResult):
        layer.contest(SUITE, "layer", shape, {"ep_ops": wrong}, train=True)


def test_peak_memory_counts_what_is_alive_together():
    def run():
        kept = torch.ones(2**18)
        for _ in range(3):
            kept + 1

    assert SUITE.peak_mib(run) == pytest.approx(2, abs=0.01)
