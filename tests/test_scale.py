"""bench.scale counts the bytes that real ranks send, and says what is wrong with its input."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import ep_ops
from bench import scale
from tests.support.ranks import run_ranks

TOKENS = (24, 7, 0, 19)
SMALL = scale.Model(dim=136, hidden=16, experts=8, top_k=3, tokens=max(TOKENS))
# At 0.3 a node's capacity is below max_tokens, and routes are dropped. At 2 max_tokens is the limit.
CASES = list(itertools.product(("flat", "two levels"), (None, 0.3, 2.0), (None, "blockwise", "mxfp8")))


def routing(rank):
    ids = torch.rand(TOKENS[rank], 8, generator=torch.Generator().manual_seed(rank)).topk(3).indices
    ids[::5, 1] = -1
    return ids


def _bytes_sent(rank):
    mesh, all_to_all, results = init_device_mesh("cpu", (4,)), dist.all_to_all_single, []

    def spy(output, input, output_split_sizes=None, input_split_sizes=None, group=None, async_op=False):
        if input.dtype != torch.int64:  # a header
            peers = dist.get_process_group_ranks(group or dist.group.WORLD)
            pieces = input.split(input_split_sizes) if input_split_sizes else input.tensor_split(len(peers))
            for peer, piece in zip(peers, pieces, strict=True):
                if peer != rank:
                    results[-1][peer // 2 == rank // 2] += piece.nbytes
        return all_to_all(output, input, output_split_sizes, input_split_sizes, group, async_op)

    for levels, capacity_factor, fp8 in CASES:
        options = {} if levels == "flat" else {"ranks_per_node": 2}
        if capacity_factor is not None:
            options |= {"capacity_factor": capacity_factor, "max_tokens": SMALL.tokens}
        experts = ep_ops.nn.Experts(SMALL.experts, SMALL.dim, SMALL.hidden, fp8=fp8, dtype=SMALL.dtype)
        parallelize_module(experts, mesh, ep_ops.parallel.ExpertParallel(transport="collective", **options))
        x = torch.randn(TOKENS[rank], SMALL.dim, dtype=SMALL.dtype, requires_grad=True)
        weights = torch.rand(TOKENS[rank], SMALL.top_k, requires_grad=True)
        results.append([0, 0])  # between nodes, and inside
        with mock.patch.object(dist, "all_to_all_single", spy):
            experts(x, routing(rank), weights).sum().backward()
    return results


def test_the_model_gives_the_bytes_that_real_ranks_send():
    counted, modelled = {}, {}
    for case, *ranks in zip(CASES, *run_ranks(4, _bytes_sent), strict=True):
        levels, capacity_factor, fp8 = case
        model = dataclasses.replace(SMALL, capacity_factor=capacity_factor, fp8=fp8)
        traffic = scale.count([routing(rank) for rank in range(4)], model, 2)[levels]
        counted[case], modelled[case] = ranks, torch.stack([traffic.sent(True), traffic.sent(False)], 1).tolist()
    assert counted == modelled


@pytest.mark.parametrize("experts", [4, 12, 24])
def test_rows_equal_those_of_following_each_token(experts):
    ids = [torch.randint(-1, experts, (rank, 3)) for rank in range(12)]
    flat, between, inside = torch.zeros(3, 12, 12, dtype=torch.int64)
    for source, tokens in enumerate(ids):
        for index, token in enumerate(tokens.tolist()):
            copy = (source + index) % 3
            ranks = {each + 4 * copy if experts == 4 else each * 12 // experts for each in token if each >= 0}
            for node in {rank // 3 for rank in ranks}:
                between[source, 3 * node + source % 3] += 1
            for rank in ranks:
                flat[source, rank] += 1
                inside[rank // 3 * 3 + source % 3, rank] += 1
    got = scale.count(ids, dataclasses.replace(SMALL, experts=experts), 3)
    torch.testing.assert_close(got["flat"].hops + got["two levels"].hops, [flat, between, inside])


def test_chunks_hide_all_but_the_first_and_last_message():
    traffic = scale.Traffic([torch.tensor([[0, 1], [1, 0]])], scale.Pitches(0, 3, 3, 3, 3), 1, torch.ones(2), 0)
    model, rates = scale.Model(1, 1, 2, 1), scale.Rates(between=1, inside=1, gemm=1, latency=0)
    assert scale.seconds(traffic, model, rates, 1) == (12, 18, (3 + 6 + 3) + (3 + 12))
    assert scale.seconds(traffic, model, rates, 3) == (12, 18, (1 + 6 + 1) + (1 + 12))


def table(capsys, flags):
    scale.main(flags.split())
    heading, figures = capsys.readouterr().out.split("\n\n")
    assert heading.startswith("A MODEL, NOT A MEASUREMENT")
    rows = figures.splitlines()[1:]
    return {row[:36].strip(): [float(each.replace(",", "")) for each in row[36:].split()] for row in rows}


@pytest.mark.parametrize(
    "flags", ["--model granite --routing granite --ranks 16", "--model qwen3-235b --ranks 1024 --tokens 256"]
)
def test_two_levels_and_chunks_help_on_a_slow_link(capsys, flags):
    rows = table(capsys, f"{flags} --between 1 --tflops 10")
    assert rows["GB sent between nodes, busiest"][1] < rows["GB sent between nodes, busiest"][0]
    assert rows["ms of GEMMs alone"][0] < rows["ms a step, chunks=4"][0] < rows["ms a step, chunks=1"][0]


def test_a_file_of_ids_is_counted_for_every_layer(capsys, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[1, -1]]))  # every token goes to rank 1
    shapes = "--experts 2 --top-k 2 --dim 1000 --tokens 10000 --layers 100 --ranks 2 --ranks-per-node 1"
    rows = table(capsys, f"{shapes} --routing {tmp_path}/ids.npy")
    assert rows["GB sent between nodes, busiest"] == [pytest.approx(100 * 10000 * 2 * 2000 / 1e9, rel=0.02)]
    assert rows["GB sent inside a node, busiest"] == [0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 2048", "use 1 to 1024"),
        ("--ranks 24", "must divide --experts 256"),
        ("--ranks-per-node 3", "does not divide --ranks 64"),
        ("--top-k 300", "more than --experts 256"),
        ("--between 0", "or more"),
        ("--capacity-factor nan", "or more"),
        ("--tokens many", "invalid int value"),
        ("--routing granite", "Use --model granite"),
        ("--routing absent.npy", "Cannot read absent.npy"),
        ("--routing text.npy", "not a NumPy array"),
        ("--routing cut.npz", "not a NumPy array"),
        ("--routing two.npz", "name the expert ids 'ids'"),
        ("--routing floats.npy", "it needs integers"),
        ("--routing empty.npy", "at least one token"),
        ("--routing ids.npy --top-k 4", "has 8 experts a token"),
        ("--routing ids.npy --experts 64", "allows 0 to 63"),
    ],
)
def test_bad_input_is_named(capsys, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    ids = np.arange(80).reshape(10, 8)
    for name, array in {"ids": ids, "floats": ids / 2, "empty": ids[:0]}.items():
        np.save(name, array)
    np.savez("two", a=ids, b=ids)
    (tmp_path / "text.npy").write_text("1 2 3")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "two.npz").read_bytes()[:100])
    with pytest.raises(SystemExit, match="2"):
        scale.main(flags.split())
    assert message in capsys.readouterr().err
