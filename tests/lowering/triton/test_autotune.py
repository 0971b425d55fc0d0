"""``mode="max-autotune"`` and the tile sweep, with timers that play a GPU."""

import json
import math
import uuid

import pytest
import torch
from torch._inductor import config

import ep_ops
from bench import tune
from ep_ops.lowering.torch_private import inductor
from ep_ops.lowering.triton import autotune, tuning
from ep_ops.lowering.triton.gemm import launcher, wgrad
from ep_ops.testing._codegen import generated_source
from ep_ops.testing._tracing import Call
from tests.support.backward import as_call, backward_arguments, in_two_steps
from tests.support.oracle import assert_near, fused, make_case
from tests.support.packed import adapted, frozen_case


class Timer:
    """Runs each candidate. Two warps are fastest, six stages do not fit, and torch's product takes ``torch_ms``."""

    def __init__(self):
        self.calls, self.launches, self.torch_ms, self.most_stages = 0, [], 9.0, 5

    def __call__(self, runs):
        return [self.time(run) for run in runs]

    def time(self, run):
        self.calls += 1
        self.launches.clear()
        run()
        if not self.launches:
            return self.torch_ms
        if self.launches[-1]["num_stages"] > self.most_stages:
            return math.inf
        return 1.0 if self.launches[-1]["num_warps"] == 2 else 2.0


@pytest.fixture
def timer(monkeypatch):
    timer, launch, version = Timer(), launcher.launch, uuid.uuid4().hex

    def spy(*args, **options):
        timer.launches.append(options)
        launch(*args, **options)

    for module in (launcher, wgrad):
        monkeypatch.setattr(module, "launch", spy)
    monkeypatch.setattr(autotune, "timer_for", lambda device: timer)
    monkeypatch.setattr(autotune, "_ROWS_PER_GROUP", 8)
    monkeypatch.setattr(inductor, "source_hash", lambda: version)
    with ep_ops.testing.interpret():
        yield timer


@pytest.mark.slow
def test_max_autotune_uses_and_remembers_the_winners(timer):
    case = make_case(E=2, dtype=torch.float16)
    args = case.ids, *(tensor.detach().requires_grad_() for tensor in case.tensors.values())
    seed = torch.get_rng_state()
    got = case.run(torch.compile(fused, fullgraph=True, options={"max_autotune_gemm": True}))
    assert_near(got, case.expected(), torch.float16)
    assert timer.calls > 12 and torch.equal(seed, torch.get_rng_state())

    for tuned, warps in ((True, 2), (False, 4)):
        timer.calls = 0
        timer.launches.clear()
        with config.patch(max_autotune=tuned):
            generated_source(Call(fused, args), "cpu")
        assert timer.calls == 0 and [each["num_warps"] for each in timer.launches if "EPILOGUE" in each] == [warps] * 4


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ep_ops.lowering.triton.tuning.WrongValues")
def test_packed_weights_and_lora_are_tuned_too(timer):
    case = frozen_case(None, 5, 32, 32, 2, ranks=(2, 0))
    w_in, w_out = case.weights.values()
    for pair in (("mxfp4", "nvfp4"), ("int8", "int4")):
        timer.calls = 0
        packed = [ep_ops.quant.quantize(w, f, zero_point="int" in f) for w, f in zip((w_in, w_out), pair, strict=True)]
        given = case.case.tensors | dict(zip(case.weights, packed, strict=True))
        got = torch.compile(adapted, fullgraph=True, options={"max_autotune_gemm": True})(case.case.ids, **given)
        assert timer.calls > 4
        assert_near(got, adapted(case.case.ids, **given))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ep_ops.lowering.triton.tuning.WrongValues")
@pytest.mark.parametrize(("recipe", "frozen"), [("blockwise", False), ("mxfp8", True)])
def test_fp8_is_tuned_too(timer, monkeypatch, recipe, frozen):
    def wide_wins(run):
        timer.time(run)
        return 1.0 if timer.launches[-1]["BN"] == 64 else 2.0

    monkeypatch.setattr(autotune, "timer_for", lambda device: lambda runs: [wide_wins(run) for run in runs])
    timer.most_stages = 9
    case = make_case(E=2, dtype=torch.bfloat16)
    x, weights, *experts = (tensor.detach().requires_grad_() for tensor in case.tensors.values())
    experts = [ep_ops.fp8.quantize(each.detach(), (1, 32), pow2_scale=True) if frozen else each for each in experts]
    for _ in range(2):
        timer.calls = 0
        timer.launches.clear()
        with config.patch(max_autotune=True):
            generated_source(Call(fused, (case.ids, x, weights, *experts), {"fp8": recipe}), "cpu")
    assert timer.calls == 0 and [each["BN"] for each in timer.launches[:2]] == [64, 64]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ep_ops.lowering.triton.tuning.WrongValues")
@pytest.mark.parametrize("fp8", [None, "blockwise"])
def test_backward_in_two_steps_is_tuned_too(timer, monkeypatch, fp8):
    tuned, compete = [], autotune._compete
    monkeypatch.setattr(autotune, "_compete", lambda op, *rest: tuned.append(op._opname) or compete(op, *rest))
    timer.most_stages = 9
    args = backward_arguments(make_case(E=2, dtype=torch.bfloat16), fp8=fp8)
    with config.patch(max_autotune=True):
        generated_source(as_call(in_two_steps, args), "cpu")
    assert tuned == ["moe_backward_rows", "moe_backward_weight", "moe_backward_weight"]


def test_the_fastest_tile_is_dropped_if_its_values_are_wrong(timer, monkeypatch, tmp_path):
    spy = launcher.launch

    def skips_work(*args, **options):
        timer.launches.append(options) if options["num_warps"] == 2 else spy(*args, **options)

    monkeypatch.setattr(launcher, "launch", skips_work)
    op = torch.ops.ep_ops.grouped_mm.default
    args = torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor([3, 8]), None, torch.float16, "triton"
    args = *(each.half() for each in args[:2]), *args[2:]
    with pytest.warns(UserWarning, match="2 warps.* gives wrong values"):
        form = autotune.fastest_form(op, op, args, tmp_path)
    assert form(*args).eq(4).all() and timer.launches[-1]["num_warps"] == 4


@pytest.mark.parametrize(("torch_ms", "width", "wins"), [(0.5, 16, True), (9.0, 16, False), (0.5, 12, False)])
def test_torchs_product_competes_where_it_applies(timer, torch_ms, width, wins):
    timer.torch_ms = torch_ms
    args = torch.ones(9, 16).bfloat16(), torch.ones(2, 16, width).bfloat16(), torch.tensor([3, 5], dtype=torch.int32)
    with config.patch(max_autotune=True):
        graphs = ep_ops.testing.capture(ep_ops.grouped_mm, *args, stage="lowered", dynamic=True)
    assert ("aten._grouped_mm" in graphs.forward) == wins != ("grouped_gemm_kernel" in graphs.forward)


def test_torchs_product_keeps_the_promises():
    rows, weight = torch.randn(9, 16).bfloat16(), torch.randn(2, 16, 8).bfloat16()
    rows[5:] = torch.nan
    got = autotune.torch_grouped_mm(rows, weight, torch.tensor([3, 5]), None, torch.bfloat16)
    assert_near(got, ep_ops.grouped_mm(rows, weight, torch.tensor([3, 5], dtype=torch.int32)))
    with pytest.raises(RuntimeError, match="offsets"):
        autotune.torch_grouped_mm(rows, weight, torch.tensor([3, 10]), None, torch.bfloat16)


def test_a_damaged_record_is_timed_again(timer, tmp_path):
    op, args = (
        torch.ops.ep_ops.grouped_wgrad.default,
        (torch.ones(8, 4), torch.ones(8, 4), torch.tensor([3, 8]), "triton"),
    )
    for damage, timed in ((False, True), (True, False), (False, True)):
        timer.calls = 0
        autotune.fastest_form(op, op, args, tmp_path)
        assert (timer.calls > 0) == timed
        if damage:
            next(tmp_path.iterdir()).write_text("{")


def test_the_sweep_reports_every_product_and_writes_a_table(timer, tmp_path, capsys):
    path = tmp_path / "timings.json"
    assert tune.main(["--device", "cpu", "--shape", "8,40,16,2,2", "--json", str(path), "--out", str(tmp_path)]) == 0
    chosen = [line for line in capsys.readouterr().out.splitlines() if "chosen" in line]
    assert len(chosen) == 6 and sum("2 warps" in row and "| 2.00 |" in row for row in chosen) == 4
    assert {timing["ms"] for timing in json.loads(path.read_text())["timings"]} == {1.0, 2.0, float("inf")}
    table = tuning.decode(json.loads((tmp_path / tuning.table_name("rehearsal")).read_text()))
    assert [tile.warps for tile in table.values()] == [2] * 4


def test_the_sweep_needs_a_gpu(capsys):
    assert tune.main(["--device", "cpu"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
