"""Quantization-aware training multiplies the packed values, and gives the weights the gradient of those."""

import copy
import pickle

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import ep_ops
from ep_ops import quant
from ep_ops.meta.packing import FORMATS
from ep_ops.parallel import ExpertParallel
from tests.support.gates import normed, soft_capped
from tests.support.ranks import run_ranks

WEIGHTS = ("w_in", "w_out")


def make_pair(format, packing=(), **options):
    """A prepared layer, and a plain one whose weights are the packed values."""
    torch.manual_seed(0)
    moe = ep_ops.nn.MoE(64, 64, 4, 2, **options)
    plain = copy.deepcopy(moe)
    for name in WEIGHTS:
        weight = getattr(plain.experts, name).data
        weight.copy_(quant.quantize(weight, format, **dict(packing)).dequantize())
    quant.prepare_qat(moe, format, **dict(packing))
    return moe, plain


def step(moe, forward=None, tokens=slice(None)):
    x, dy = torch.randn(2, 6, 64, generator=torch.Generator().manual_seed(1))[:, tokens]
    moe.zero_grad()
    y = (moe if forward is None else forward)(x.requires_grad_())
    y.backward(dy.to(y.dtype))
    grads = {name: getattr(moe.experts, name).grad for name in WEIGHTS}
    return {
        "y": y.detach(),
        "x": x.grad,
        **{n: g.full_tensor() if hasattr(g, "to_local") else g for n, g in grads.items()},
    }


def assert_same(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_then_packing_changes_no_bit(format):
    moe, plain = make_pair(format)
    got = step(moe)
    assert_same(got, step(plain))
    quant.quantize_experts(moe, format)
    x = torch.randn(2, 6, 64, generator=torch.Generator().manual_seed(1))[0]
    assert torch.equal(moe(x.requires_grad_()), got["y"])


@pytest.mark.parametrize("options", [{}, {"activation": soft_capped, "recompute": True}, {"activation": normed}])
def test_every_backend(backend, options):
    moe, plain = make_pair("int4", {"block": 16, "zero_point": True}, **options)
    assert_same(step(moe), step(plain))


@pytest.mark.versions
@pytest.mark.parametrize(
    ("backend", "format", "activation"),
    [("cpu", "mxfp8", soft_capped), pytest.param("triton", "nvfp4", "swiglu", marks=pytest.mark.slow)],
    indirect=["backend"],
)
def test_compiled_code_follows_the_weights(backend, format, activation):
    moe, plain = make_pair(format, activation=activation)
    compiled = torch.compile(moe, fullgraph=True)
    assert_same(step(moe, compiled), step(plain))
    for layer in (moe, plain):
        layer.experts.w_out.data *= 2
    assert_same(step(moe, compiled), step(plain))


def test_autocast_packs_the_fp32_weights_and_main_grad_takes_their_gradient():
    moe, plain = make_pair("mxfp4", main_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = step(moe), step(plain)
    assert_same(got, want, 2e-2)
    assert moe.experts.w_in.main_grad.any()
    assert_same(moe.experts.w_in.main_grad, plain.experts.w_in.main_grad, 2e-2)


def test_a_copy_stays_prepared_and_the_state_dict_is_a_plain_layers():
    moe, plain = make_pair("nf4")
    assert_same(step(pickle.loads(pickle.dumps(moe))), step(plain))
    assert moe.state_dict().keys() == plain.state_dict().keys()


def test_what_cannot_be_packed_is_refused_at_once():
    with pytest.raises(ValueError, match="w_out has 24 input features"):
        quant.prepare_qat(ep_ops.nn.MoE(64, 24, 4, 2), "int4")
    with pytest.raises(ValueError, match="has an FP8 recipe"):
        quant.prepare_qat(ep_ops.nn.MoE(64, 64, 4, 2, fp8="rowwise"), "int4")
    moe, _ = make_pair("int4")
    quant.quantize_experts(moe, "int4")
    with pytest.raises(ValueError, match="already quantized"):
        quant.prepare_qat(moe, "int4")


def _sharded(rank):
    mesh, own = init_device_mesh("cpu", (2,)), slice(3 * rank, 3 * rank + 3)
    want = step(make_pair("nvfp4")[1])
    want |= {"y": want["y"][own], "x": want["x"][own]} | {name: want[name] / 2 for name in WEIGHTS}
    for shard in (lambda moe: parallelize_module(moe, mesh, ExpertParallel()), lambda moe: fully_shard(moe, mesh=mesh)):
        moe = shard(make_pair("nvfp4")[0])
        assert_same(step(moe, tokens=own), want)
    moe = parallelize_module(make_pair("int8")[0], mesh, ExpertParallel(chunks=2))
    quant.prepare_qat(moe, "nvfp4")
    assert_same(step(moe, torch.compile(moe, fullgraph=True, backend="aot_eager"), own), want)

    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("ep", "tp"))
    moe = parallelize_module(make_pair("int8")[0], grid["ep"], ExpertParallel(weight_mesh=grid))
    with pytest.raises(ValueError, match="does not go with weight_mesh"):
        step(moe)


def test_across_ranks():
    run_ranks(2, _sharded)
