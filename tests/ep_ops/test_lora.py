"""LoRA equals the merged weights, with all gradients."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.flop_counter import FlopCounterMode

import ep_ops
from bench.measure import saved_mib
from tests.lowering.triton.shapes import layer, meta
from tests.support.gates import normed, soft_capped
from tests.support.oracle import GPT_OSS, assert_near, fused, relative_error
from tests.support.packed import FACTORS, adapted, frozen_case

SHAPE = (9, 24, 20, 3)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        ((3, 5), {"names": (), "bias": True}),
        ((16, 16), {"dtype": torch.bfloat16, "activation": GPT_OSS}),
        ((17, 0), {"dtype": torch.float16, "activation": "gelu"}),
        ((0, 1), {"activation": soft_capped}),
        ((2, 2), {"activation": normed, "names": ("w_in",)}),
    ],
)
def test_it_equals_the_merged_weights(backend, ranks, options):
    case = frozen_case(None, *SHAPE, ranks=ranks, **options)
    for recompute in (False, True):
        assert_near(case.run(recompute=recompute), case.expected(), options.get("dtype", torch.float32))


def test_over_packed_weights(backend):
    case = frozen_case("nf4", 9, 64, 64, 2, ranks=(4, 2))
    assert_near(case.run(), case.expected(), torch.float32)


@pytest.mark.parametrize("name", FACTORS)
def test_one_factor_alone_is_trained(backend, name, poisoned_memory):
    case = frozen_case(None, *SHAPE, ranks=(3, 2))
    want = case.expected()[name]
    case.weights |= {other: case.case.tensors.pop(other) for other in list(case.case.tensors) if other != name}
    assert_near(case.run()[name], want, torch.float32)


def test_no_tokens_and_rank_zero(backend):
    grads = frozen_case(None, 0, 24, 20, ranks=(3, 2)).run()
    assert all(grads[name].numel() and not grads[name].any() for name in FACTORS)
    case = frozen_case(None, *SHAPE)
    case.case.tensors |= {"a_in": torch.ones(3, 0, 24), "up_in": torch.ones(3, 40, 0)}
    assert_near(case.run(), case.expected(), torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
def test_beside_fp8_gemms(compiled):
    """The update itself is not quantized, so the layer is as near the exact one as it is without LoRA."""
    case = frozen_case(None, 30, 64, 32, ranks=(4, 4), names=())
    run = torch.compile(adapted, fullgraph=True, backend="aot_eager") if compiled else adapted
    got, want = case.run(run, fp8="rowwise"), case.expected()
    assert all(0.005 < relative_error(got[name], want[name]) < 0.09 for name in want)
    text = ep_ops.explain(adapted, case.case.ids, **case.case.tensors, fp8="rowwise")
    assert "with LoRA, FP8 GEMMs run one by one" in text


@pytest.mark.parametrize("activation", ["swiglu", soft_capped, normed])
def test_compiled_with_a_scale_that_changes(activation):
    case = frozen_case(None, *SHAPE, ranks=(3, 2), activation=activation)
    compiled = torch.compile(adapted, fullgraph=True, backend="aot_eager")
    for scale in (0.5, 2.0, -0.25):
        assert_near(case.run(compiled, scale=scale), case.expected(scale=scale), torch.float32)


def test_gradients_of_any_order():
    case = frozen_case(None, 3, 4, 3, 2, ranks=(2, 1), holes=False, dtype=torch.float64)
    leaves = {name: tensor.requires_grad_() for name, tensor in case.case.tensors.items()}

    def run(*tensors):
        return adapted(case.case.ids, **dict(zip(leaves, tensors, strict=True)), **case.weights)

    assert torch.autograd.gradcheck(run, tuple(leaves.values()), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, tuple(leaves.values()), fast_mode=True)


def test_it_saves_what_the_plain_layer_saves_and_counts_its_own_flops():
    case = frozen_case(None, 40, 64, 32, ranks=(4, 4), holes=False)
    given = {name: tensor.requires_grad_() for name, tensor in case.case.tensors.items()} | case.weights
    parameters = [tensor for name, tensor in given.items() if name not in ("x", "weights")]
    plain = functools.partial(fused, case.case.ids, **{n: t for n, t in given.items() if n not in FACTORS})
    assert saved_mib(functools.partial(adapted, case.case.ids, **given), parameters) == saved_mib(plain, parameters)
    with FlopCounterMode(display=False) as counter:
        case.run()
    weights, first, second = 3 * 64 * 32, 4 * 64, 4 * 64  # w_in and w_out; a_in; b_in. a_out is half as large
    assert counter.get_total_flops() == 2 * 80 * (2 * weights + 4 * first + 3 * second + 4 * first // 2 + 3 * second)


def test_a_step_of_rank_16_takes_at_most_26_launches_on_an_h100():
    ids, x, weights, w_in, w_out = layer(8192, 2048, 768, 32, 4)
    lora = ep_ops.LoRA(meta(32, 16, 2048), meta(32, 1536, 16), meta(32, 16, 768), meta(32, 2048, 16), 2.0)
    arguments = (ids, x, weights, w_in.detach(), w_out.detach())
    graphs = ep_ops.testing.capture(functools.partial(fused, lora=lora), *arguments, stage="lowered", target="sm_90")
    launches = (graphs.forward + graphs.backward).splitlines()
    assert sum("RANK=16" in line for line in launches) == 4 and len(launches) <= 26


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a_in": None}, ValueError, "only one of a_in and b_in"),
        (
            {"a_out": torch.ones(3, 2, 24)},
            ValueError,
            r"lora.a_out \[e, r, in\] has 24 input features, but w_out has 20",
        ),
        ({"up_in": torch.ones(3, 40, 2)}, ValueError, "has 2 as its rank, but lora.a_in has 3"),
        ({"up_out": torch.ones(2, 24, 2)}, ValueError, "lora.b_out has 2 experts"),
        ({"a_in": torch.ones(3, 3, 24).bfloat16()}, ValueError, "lora.a_in has dtype torch.bfloat16"),
        ({"scale": float("nan")}, ValueError, "lora.scale is nan"),
        ({"scale": torch.tensor(1.0)}, TypeError, "lora.scale must be a number"),
    ],
)
def test_bad_factors(change, error, message):
    case = frozen_case(None, *SHAPE, ranks=(3, 2), names=())
    with pytest.raises(error, match=message):
        adapted(case.case.ids, **case.case.tensors | change)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_module_trains_its_factors_alone_and_merges_them(format):
    experts, inputs = (
        ep_ops.nn.Experts(4, 32, 32, bias=True),
        (torch.randn(16, 32), torch.randint(4, (16, 2)), torch.rand(16, 2)),
    )
    if format:
        ep_ops.quant.quantize_experts(experts, format)
    base, before, names = copy.deepcopy(experts), experts(*inputs), list(experts.state_dict())
    experts.add_lora(2, alpha=4)
    assert torch.equal(experts(*inputs), before)
    trained = {name: p for name, p in experts.named_parameters() if p.requires_grad}
    assert list(trained) == ["lora_a_in", "lora_b_in", "lora_a_out", "lora_b_out"]
    optimizer, losses = torch.optim.Adam(trained.values(), lr=0.02), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append((experts(*inputs) - 0.5).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    with pytest.raises(ValueError, match="already have LoRA"):
        experts.add_lora(2, 4)

    want = experts(*inputs)
    base.add_lora(2, 4)
    base.load_state_dict(experts.state_dict())
    assert torch.equal(base(*inputs), want)
    with torch.autocast("cpu"):  # which must not round the weights
        experts.merge_lora()
    assert list(experts.state_dict()) == names and type(experts.w_in) is torch.nn.Parameter
    assert_near(experts(*inputs), want)
    with pytest.raises(ValueError, match="no LoRA to merge"):
        experts.merge_lora()


def adapted_experts(alpha, **options):
    torch.manual_seed(0)
    experts = ep_ops.nn.Experts(4, 8, 8, **options)
    experts.add_lora(2, alpha)
    for factor in (experts.lora_b_in, experts.lora_b_out):
        torch.nn.init.normal_(factor)
    return experts, (torch.randn(5, 8), torch.randint(4, (5, 2)), torch.rand(5, 2))


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_scale_is_stored_with_the_factors(tmp_path):
    saved, inputs = adapted_experts(16 / 3)
    want, state = saved(*inputs), saved.state_dict()
    assert copy.deepcopy(saved).bfloat16().to_empty(device="cpu").state_dict()["lora_scale"].item() == 8 / 3

    dcp.save(state, checkpoint_id=tmp_path)
    loaded = adapted_experts(2)[0]
    compiled = torch.compile(loaded, fullgraph=True, backend="aot_eager")
    before = compiled(*inputs)
    loaded.load_state_dict({name: value for name, value in state.items() if name != "lora_scale"})
    assert torch.equal(compiled(*inputs), before)  # a file without a scale leaves the module's
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)  # which writes in place
    assert torch.equal(compiled(*inputs), want) and torch.equal(loaded(*inputs), want)
    loaded.load_state_dict(adapted_experts(2)[0].state_dict())
    assert torch.equal(compiled(*inputs), before)

    loaded = adapted_experts(2, device="meta")[0]
    loaded.load_state_dict(state, assign=True)
    assert torch.equal(loaded(*inputs), want)

    loaded = adapted_experts(2, device="meta")[0].to_empty(device="cpu")
    wrapped = torch.compile(loaded)  # whose names torch's helpers translate
    target = get_model_state_dict(wrapped)
    assert target["lora_scale"] == 1
    dcp.load(target, checkpoint_id=tmp_path)
    set_model_state_dict(wrapped, target)
    assert torch.equal(loaded(*inputs), want)

    dcp.save({name: value for name, value in state.items() if name != "lora_scale"}, checkpoint_id=tmp_path / "older")
    loaded = adapted_experts(16 / 3, device="meta")[0].to_empty(device="cpu")
    target = loaded.state_dict()
    dcp.load(target, checkpoint_id=tmp_path / "older", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    loaded.load_state_dict(target)
    assert torch.equal(loaded(*inputs), want)


def test_the_scale_is_whatever_the_buffer_holds(backend):
    (saved, inputs), (other, _) = adapted_experts(16 / 3), adapted_experts(2)
    want, state = saved(*inputs), saved.state_dict()
    a_in, b_in, a_out, b_out = (value for name, value in saved.named_parameters() if "lora" in name)
    plan, lora = ep_ops.make_plan(inputs[1], 4), ep_ops.LoRA(a_in, b_in, a_out, b_out, 8 / 3)
    by_number = ep_ops.fused_moe(inputs[0], plan, inputs[2], saved.w_in, saved.w_out, lora=lora)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), lora[:4])) for y in (want, by_number)))

    assert torch.equal(torch.func.functional_call(other, state, inputs), want)
    exported = torch.export.export(other, inputs).module()
    exported.load_state_dict(state, strict=False)
    assert torch.equal(exported(*inputs), want)
    other.lora_scale.data.copy_(state["lora_scale"])
    assert torch.equal(other(*inputs), want)


def test_the_scale_goes_through_safetensors():
    from safetensors.torch import load, save

    (saved, inputs), (loaded, _) = adapted_experts(16), adapted_experts(2)
    loaded.load_state_dict(load(save(saved.state_dict())))
    assert torch.equal(loaded(*inputs), saved(*inputs))


def test_a_merge_leaves_a_layer_that_shares_the_weight_as_it_was():
    (first, inputs), (second, _) = adapted_experts(4), adapted_experts(1)
    second.w_in = first.w_in
    want = [layer(*inputs) for layer in (first, second)]
    for merged in (first, second):
        merged.merge_lora()
        for experts, y in zip((first, second), want, strict=True):
            assert_near(experts(*inputs), y)


def test_lowered_triton_kernels_read_the_scale():
    experts, inputs = adapted_experts(16 / 3)
    factors = [value for name, value in experts.named_parameters() if "lora" in name]
    compiled = torch.compile(experts, fullgraph=True)
    for scale in (8 / 3, -0.5):
        experts.lora_scale.fill_(scale)
        want = experts(*inputs)
        with ep_ops.testing.interpret():
            got = compiled(*inputs)
            grads = torch.autograd.grad(got.sum(), factors)
        torch.testing.assert_close((got, grads), (want, torch.autograd.grad(want.sum(), factors)))
