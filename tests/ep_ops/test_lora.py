"""The LoRA example equals the same experts with merged weights."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

from examples import lora
from tests.support.oracle import assert_near, make_case, per_token
from tests.support.ranks import run_ranks


def check_against_merged_weights(mine, mesh=None, dtype=torch.float32):
    case = make_case(dtype=dtype)
    torch.manual_seed(0)
    layer = lora.LoRAExperts(case.tensors["w_in"], case.tensors["w_out"], rank=4, alpha=2, mesh=mesh)
    whole = (lambda tensor: tensor) if mesh is None else (lambda tensor: tensor.full_tensor())
    for product in (layer.up, layer.down):
        b = torch.randn(product.b.shape, dtype=dtype) / 2
        product.b.detach().copy_(b if mesh is None else distribute_tensor(b, mesh, product.b.placements))
    wide = {name: whole(p.detach()).double().requires_grad_() for name, p in layer.named_parameters()}
    merged = [wide[f"{name}.weight"] + 0.5 * wide[f"{name}.b"] @ wide[f"{name}.a"] for name in ("up", "down")]
    wide_x = case.tensors["x"].double().requires_grad_()
    want = per_token(case.ids, wide_x, case.tensors["weights"].double(), *merged)
    want.backward(case.dy.double())

    x = case.tensors["x"][mine].requires_grad_()
    y = layer(x, case.ids[mine], case.tensors["weights"][mine])
    y.backward(case.dy[mine])
    assert_near({"y": y, "x": x.grad}, {"y": want[mine], "x": wide_x.grad[mine]})
    grads = {name: whole(p.grad) for name, p in layer.named_parameters() if p.grad is not None}
    assert_near(grads, {name: p.grad for name, p in wide.items() if not name.endswith("weight")})
    assert_near(whole(layer.up.merged()), merged[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_equals_merged_weights(dtype):
    check_against_merged_weights(slice(None), dtype=dtype)


def _across_ranks(rank):
    mesh = init_device_mesh("cpu", (2,))
    check_against_merged_weights([slice(0, 5), slice(5, None)][rank], mesh)
    return lora.train(mesh, steps=40)


def test_lora_under_expert_parallelism_equals_merged_weights_and_learns():
    for losses in run_ranks(2, _across_ranks):
        assert losses[-1] < losses[0] / 3
