"""The paths that only production-sized tiles take: descriptors, sliced epilogues, and schedules of many groups."""

import contextvars
import dataclasses

import pytest
import torch
import triton
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.runtime import _allocation

import ep_ops
from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.torch_private import patches
from ep_ops.lowering.triton.launch import logged, size_hint
from ep_ops.lowering.triton.schedule import make_schedule
from ep_ops.lowering.triton.tiles import weight_layout
from ep_ops.testing._fake_gpu import pretend
from tests.support.gates import soft_capped
from tests.support.oracle import assert_near, fused, make_case

INTERLEAVED = ep_ops.Activation("swiglu", alpha=1.702, up_bias=1.0, interleaved=True)


@pytest.fixture(autouse=True)
def _interpreted():
    with ep_ops.testing.interpret():
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "layouts"), [("swiglu", {"paired", "k", "n"}), (INTERLEAVED, {"k", "n"}), ("gelu", {"k", "n"})]
)
def test_wide_tiles_with_ragged_edges(activation, layouts):
    case = make_case(T=90, D=520, F=136, E=2, dtype=torch.float16, activation=activation, bias=True)
    with logged() as log:
        assert_near(case.run(fused), case.expected(), torch.float16)
    launches = [each.options for each in log if "EPILOGUE" in each.options]
    assert {options.get("B_TMA", "none") for options in launches} - {"none"} == layouts
    assert {("activate", 256), ("differentiate", 128)} <= {(each["EPILOGUE"], each["BN"]) for each in launches}


@pytest.mark.parametrize("gpu", ["sm_90", "sm_100"])
def test_a_long_activation_in_slices_with_a_ragged_edge(gpu):
    case = make_case(T=90, D=48, F=72, E=2, dtype=torch.float16, activation=soft_capped)
    with pretend(dataclasses.replace(KNOWN[gpu], processors=3)), logged() as launches:
        assert_near(case.run(fused), case.expected(), torch.float16)
    flat = {each.options.get("EPILOGUE"): each.options.get("FLATTEN") for each in launches}
    assert (flat["activate"], flat["store"], flat["differentiate"]) == (gpu == "sm_90", True, False)


def test_a_wide_tile_of_fp32_results():
    rows, weight = torch.randn(130, 520).half(), torch.randn(1, 520, 400).half()
    with logged() as log:
        got = ep_ops.grouped_mm(rows, weight, torch.tensor([130]), out_dtype=torch.float32)
    assert_near(got, rows.double() @ weight[0].double())
    assert [each.options["BN"] for each in log if "EPILOGUE" in each.options] == [256]


def test_descriptors_only_where_the_hardware_takes_them():
    weight = torch.empty(2, 32, 64, dtype=torch.bfloat16)
    assert [weight_layout(each, False) for each in (weight, weight.mT, weight[:, :, 8:])] == ["n", "k", "n"]
    odd_stride = torch.empty(2, 32, 100, dtype=torch.bfloat16)
    for unfit in (weight[:, :, 1:], weight[:, :, ::2], weight[:1].expand(2, -1, -1), weight[:, :0], odd_stride):
        assert weight_layout(unfit, False) == "none"


def test_scratch_memory_needs_no_allocator_and_respects_the_users(monkeypatch):
    def allocate(users):
        if users is not None:
            triton.set_allocator(users)
        assert patches.provide_scratch()
        return _allocation._allocator.get()(128, 128, 0)

    monkeypatch.setattr(torch, "empty", lambda size, **options: (size, options["device"]))
    assert contextvars.Context().run(allocate, None) == (128, "cuda")
    assert contextvars.Context().run(allocate, lambda *request: "the user's") == "the user's"


@pytest.mark.parametrize("groups", [1, 15, 16, 17, 150])
def test_schedule(groups):
    counts = torch.randint(0, 40, (groups,))
    counts[groups // 2] = 600  # more tiles than a program writes at once
    ends = counts.cumsum(0).tolist()
    schedule = make_schedule(torch.tensor(ends), ends[-1] + 21, 16, check=True)
    spans = enumerate(zip([0, *ends], ends, strict=False))
    want = [[group, first, end] for group, (start, end) in spans for first in range(start, end, 16)]
    assert schedule.totals.tolist() == [len(want), ends[-1]]
    assert schedule.tiles[: len(want)].tolist() == want


@pytest.mark.parametrize("offsets", [[900, 0] * 20, [5] * 39 + [901], [-1] + [5] * 39])
def test_bad_offsets_fail_and_stay_in_bounds(offsets):
    with pytest.raises(RuntimeError, match="offsets"):
        make_schedule(torch.tensor(offsets), 900, 16, check=True)


def test_a_symbolic_size_is_tiled_by_its_bound_and_not_by_its_first_value():
    environment = ShapeEnv()
    rows = environment.create_symintnode(environment.create_symbol(8, ConstantSource("rows")), hint=8)
    assert size_hint(rows, 2**20) == 2**20 and not environment.guards
    torch._check(rows <= 100)
    assert size_hint(rows, 2**20) == 128
