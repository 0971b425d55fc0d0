"""Every candidate of every GEMM gives the reference's values, and only one that does can win."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
import triton.language as tl

import ep_ops
from ep_ops.lowering import target
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.heuristics import candidates, default_config
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.lowering.triton.launch import logged
from ep_ops.testing._fake_gpu import pretend
from tests.lowering.test_fp8_kernels import dot_scaled
from tests.support.candidates import each_round
from tests.support.oracle import composed, fused, make_case


def on(name, **changes):
    return pretend(dataclasses.replace(target.KNOWN[name], **{"processors": 3} | changes))


MANY = {"T": 330, "D": 136, "F": 136, "E": 2}


@pytest.mark.parametrize(
    ("gpu", "form", "sizes", "fp8"),
    [
        ("sm_90", fused, {"T": 5, "D": 264, "F": 72, "E": 3}, None),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("sm_90", fused, MANY, None),
                ("sm_90", composed, MANY, None),
                ("sm_90", fused, MANY | {"T": 50}, None),
                ("sm_100", fused, MANY, None),
                ("sm_80", fused, MANY, None),
                ("gfx942", fused, MANY, None),
                ("sm_90", fused, MANY | {"D": 144, "F": 128}, "blockwise"),
                ("sm_90", fused, MANY | {"T": 5, "D": 144}, "blockwise"),
                ("sm_90", fused, MANY | {"T": 140, "D": 144, "F": 48}, "rowwise"),
                ("sm_100", fused, MANY | {"T": 140, "D": 160, "F": 128}, "mxfp8"),
                ("gfx942", fused, MANY | {"T": 140, "F": 48}, "blockwise"),
            ]
        ),
    ],
)
def test_every_candidate_in_the_interpreter(gpu, form, sizes, fp8):
    case = make_case(**sizes, dtype=torch.bfloat16)
    with ep_ops.testing.interpret(), on(gpu, processors=11), mock.patch.object(tl, "dot_scaled", dot_scaled):
        assert each_round(case, form, fp8) > 2


def test_the_rule_comes_first_and_no_form_is_lost():
    gpu = target.KNOWN["sm_100"]
    gemm = GemmDesc("store", torch.bfloat16, 128, 4096, 1024)
    tiles = candidates(gpu, gemm)
    assert tiles[0] == default_config(gpu, gemm) and len(set(tiles)) == len(tiles)
    for form in ("tma", "tma_store", "flatten", "specialize"):
        assert {getattr(tile, form) for tile in tiles} == {False, True}


@pytest.mark.parametrize(
    ("name", "heuristics", "e4m3", "scaled_dot"),
    [
        ("sm_86", "sm80", None, False),
        ("sm_89", "sm80", "e4m3fn", False),
        ("sm_103", "sm100", "e4m3fn", True),
        ("sm_121", "sm80", "e4m3fn", True),
        ("gfx90a", "amd", None, False),
        ("gfx950", "amd", "e4m3fn", True),
        ("gfx1201", "amd", "e4m3fn", False),
    ],
)
def test_a_gpu_without_a_file_of_its_own_gets_its_familys_rules(name, heuristics, e4m3, scaled_dot):
    row = target.Target(name, 64, 64 * 1024).architecture
    assert (row.heuristics, next(iter(row.fp8), None), row.scaled_dot) == (heuristics, e4m3, scaled_dot)


@pytest.mark.parametrize("row", target.ARCHITECTURES, ids=lambda row: row.pattern)
def test_each_row_of_the_table_can_be_reached_and_has_heuristics(row):
    gpu = row.example or target.Target(row.pattern.replace("*", "999").replace("?", "9"), 64, 64 * 1024)
    assert gpu.architecture is row
    for kind in ("store", "activate", "differentiate", "wgrad"):
        assert len(candidates(gpu, GemmDesc(kind, torch.bfloat16, 128, 4096, 512))) > 1


def test_a_table_that_a_user_has_stored_still_finds_its_gemms():
    gemm = GemmDesc("activate", torch.uint8, 16, 1536, 2048, "left", 8, target.Method.NATIVE, 128)
    assert str(gemm) == "activate 16x1536x2048, fp8 native, blocks of 128, left gathered, 8 groups"


A, B, C = (GemmConfig(16, n, 16, 4, 2) for n in (32, 64, 128))
TIMINGS = {"first": {A: 3.0, B: 1.0, C: 2.0}, "second": {A: 2.0, B: 1.0, C: float("inf")}}


def test_a_faster_tile_with_wrong_values_loses():
    assert tuning.fastest(TIMINGS, lambda: True) == {"first": B, "second": B}
    with pytest.warns(tuning.WrongValues, match=r"16x64x16.* wrong values for \(first\)"):
        winners = tuning.fastest(TIMINGS, lambda: tuning._winners.get().get("first") != B)
    assert winners == {"first": C, "second": B}
    with pytest.warns(tuning.WrongValues, match="even their default tiles"):
        assert tuning.fastest(TIMINGS, lambda: False) == {}


def test_one_wrong_row_among_many_is_seen():
    want = torch.randn(4096, 64)
    assert tuning.agree([want * 1.01], [want])
    for wrong in (0, torch.nan):
        assert not tuning.agree([want.index_fill(0, torch.tensor(7), wrong)], [want])


def test_a_shipped_table_serves_its_gpu_alone_and_not_deterministic_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "TABLES", tmp_path)
    gemm = GemmDesc("store", torch.bfloat16, 128, 64, 64)
    (tmp_path / tuning.table_name("Some GPU 1")).write_text(json.dumps(tuning.encode({str(gemm): B})))
    gpu, other = (dataclasses.replace(target.KNOWN["sm_90"], model=f"Some GPU {n}") for n in (1, 2))
    assert [tuning.with_config(each, gemm, lambda tile: tile) for each in (gpu, other)] == [
        B,
        default_config(other, gemm),
    ]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert tuning.with_config(gpu, gemm, lambda tile: tile) == default_config(gpu, gemm)


@pytest.mark.versions
@pytest.mark.parametrize("fp8", [None, "blockwise"])
def test_persistent_grids_leave_the_carved_out_processors_free(fp8):
    case, grids = make_case(T=200, F=32, E=8, dtype=torch.bfloat16), []
    for carved in (None, 2, 9):
        torch._C._set_sm_carveout_experimental(carved)
        try:
            with ep_ops.testing.interpret(), logged() as launches:
                got = fused(case.ids, **case.tensors, fp8=fp8)
        finally:
            torch._C._set_sm_carveout_experimental(None)
        grids.append(([each.grid[0] for each in launches if "gemm" in each.kernel.__name__], got))
    (full, want), *carved = grids
    assert full == [6, 6] and all(grid == [2, 2] and torch.equal(got, want) for grid, got in carved)
