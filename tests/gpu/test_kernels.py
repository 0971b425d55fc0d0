"""What ``python -m ep_ops check`` leaves out: a full GPU, huge tensors, device assertions and real timings."""

import contextlib
import dataclasses
import pathlib

import pytest
import torch
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.utils import fresh_cache

import ep_ops
from tests.gpu.cases import LAYERS, assert_same_bits, case_on
from tests.support.candidates import each_round
from tests.support.oracle import assert_near, fused
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("name", LAYERS)
def test_every_run_gives_the_same_bits(device, name):
    """The interpreter runs one program at a time, so it shows no race."""
    case = case_on(device, T=8192, D=1024, F=512, E=32, K=8)
    first = case.run(LAYERS[name])
    for _ in range(10):
        assert_same_bits(case.run(LAYERS[name]), first)


@pytest.mark.parametrize("name", LAYERS)
def test_rows_past_2_31_elements(device, name):
    """A token's results do not depend on the others. This takes over 20 GB on a GPU."""
    few = case_on(device, T=256, D=4096, F=128, E=8, K=8)
    copies = 320 if device.type == "cuda" else 3  # a ninth of the slots is -1, and the rest still pass 2**19 rows

    def repeated(tensor):
        return tensor.repeat(copies, 1)

    tensors = few.tensors | {key: repeated(few.tensors[key]) for key in ("x", "weights")}
    many = dataclasses.replace(few, ids=repeated(few.ids), tensors=tensors, dy=repeated(few.dy))
    got, want = many.run(LAYERS[name]), few.run(LAYERS[name])
    for key in ("y", "x", "weights"):
        assert_near(got[key][-len(few.ids) :], want[key], torch.bfloat16, key)
    if name != "fp8":  # whose blocks of rows, and so their scales, fall differently
        for key in ("w_in", "w_out"):
            assert_near(got[key].float() / copies, want[key], torch.bfloat16, key)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "fp8"])
def test_every_candidate(device, name):
    case = case_on(device, T=2048, D=784, F=384, E=8, K=2)
    with ep_ops.testing.interpret() if device.type == "cpu" else contextlib.nullcontext():
        assert each_round(case, fused, "blockwise" if name == "fp8" else None) > 1


@pytest.mark.parametrize("name", LAYERS)
def test_repeated_launches_follow_new_values(device, name):
    for seed in range(4):
        case = case_on(device, seed, T=3, D=256, F=128, E=8, K=2)
        with ep_ops.backend("reference"):
            want = LAYERS[name](case.ids, **case.tensors)
        assert_near(LAYERS[name](case.ids, **case.tensors), want, torch.bfloat16)


def _bad_id(rank, device, options):
    def counts(ids):
        return ep_ops.make_plan(ids, 4).counts

    run = counts if options is None else torch.compile(counts, fullgraph=True, options=options)
    assert run(torch.tensor([[0, 3]], device=device)).tolist() == [1, 0, 0, 1]
    with pytest.raises((ValueError, RuntimeError), match=r"topk_ids|device-side assert"):
        run(torch.tensor([[0, 4]], device=device)).tolist()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(None, id="eager"),
        pytest.param({}, id="compiled", marks=pytest.mark.slow),
        pytest.param({"assert_indirect_indexing": False}, id="without Inductor's assertions", marks=pytest.mark.slow),
    ],
)
def test_a_bad_id_stops_the_process(device, options):
    """In a process of its own, since a failed assertion leaves the GPU unusable."""
    run_ranks(1, _bad_id, device, options, forked=device.type == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "composed"])
def test_max_autotune_times_the_kernels_and_remembers_the_winners(device, name):
    case = case_on(device, T=2048, D=512, F=256, E=8, K=2)
    with fresh_cache():
        got = case.run(torch.compile(LAYERS[name], fullgraph=True, mode="max-autotune-no-cudagraphs"))
        winners = list(pathlib.Path(cache_dir(), "ep_ops").rglob("*.json"))
    assert_near(got, case.run(LAYERS[name]), torch.bfloat16)
    assert bool(winners) == (device.type == "cuda")
