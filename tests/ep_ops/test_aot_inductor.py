"""A package that AOTInductor compiled, run in a fresh process, against plain PyTorch."""

import functools
import subprocess
import sys

import pytest
import torch

import ep_ops
from tests.support.oracle import assert_near, per_token, relative_error
from tests.support.packed import values_of

pytestmark = pytest.mark.slow

WIDTH, EXPERTS, TOP_K = 32, 4, 2
TOKEN_COUNTS = (5, 1, 70)  # it is exported with the first

LOADER = """
import os
import sys

import torch

os.chdir(sys.argv[1])
try:
    torch._inductor.aoti_load_package("model.pt2")
    refusal = ""
except RuntimeError as error:
    refusal = str(error)
assert "ep_ops" not in sys.modules

import ep_ops

model = torch._inductor.aoti_load_package("model.pt2")
with torch.autograd.profiler.profile() as profile:
    outputs = [model(x) for x in torch.load("inputs.pt")]
ops = [event.name() for event in profile.kineto_results.events()]
torch.save({"refusal": refusal, "outputs": outputs, "ops": ops}, "results.pt")
"""


def soft_capped(pre):
    gate, up = pre.chunk(2, dim=-1)
    return torch.tanh(4 * gate) * torch.sigmoid(gate) * up


class SideBySide(torch.nn.ModuleDict):
    """Several layers in one model, so that one compile serves them all."""

    def forward(self, x):
        return {name: layer(x) for name, layer in self.items()}


def make_model():
    make = functools.partial(ep_ops.nn.MoE, WIDTH, WIDTH, EXPERTS, TOP_K)
    layers = {"plain": make(bias=True), "callable": make(activation=soft_capped), "mxfp4": make()}
    model = SideBySide(layers | {"fp8": make(fp8="rowwise"), "stored fp8": make()})
    ep_ops.quant.quantize_experts(model["mxfp4"], "mxfp4")
    for name, weight in list(model["stored fp8"].experts.named_parameters()):
        stored = ep_ops.fp8.quantize(weight.detach(), (1, -1))
        setattr(model["stored fp8"].experts, name, torch.nn.Parameter(stored, requires_grad=False))
    return model.eval()


def expected(layer, x):
    x, experts = x.double(), layer.experts
    logits, ids = (x @ layer.router.weight.double().T).topk(TOP_K)
    tensors = {name: values_of(parameter.detach()) for name, parameter in experts.named_parameters()}
    return per_token(ids, x, logits.softmax(-1), **tensors, activation=experts.activation)


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    """The model, its inputs, and what the other process reports."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("package"), make_model()
    inputs = [torch.randn(count, WIDTH) for count in TOKEN_COUNTS]
    with torch.no_grad():
        program = torch.export.export(model, (inputs[0],), dynamic_shapes=({0: torch.export.Dim("tokens")},))
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    torch.save(inputs, folder / "inputs.pt")
    loader = subprocess.run([sys.executable, "-c", LOADER, folder], capture_output=True, text=True, timeout=600)
    assert loader.returncode == 0, loader.stderr
    return model, inputs, torch.load(folder / "results.pt")


@pytest.mark.parametrize("name", ["plain", "callable", "mxfp4"])
def test_any_number_of_tokens_gives_the_plain_result(packaged, name):
    model, inputs, results = packaged
    for x, outputs in zip(inputs, results["outputs"], strict=True):
        assert_near(outputs[name], expected(model[name], x))


@pytest.mark.parametrize("name", ["fp8", "stored fp8"])
def test_fp8_rounds_as_in_eager_mode(packaged, name):
    model, inputs, results = packaged
    for x, outputs in zip(inputs, results["outputs"], strict=True):
        assert_near(outputs[name], model[name](x))
        assert 1e-3 < relative_error(outputs[name], expected(model[name], x)) < 0.1  # e4m3 has three bits of mantissa


def test_the_package_calls_the_ops_and_so_needs_ep_ops_imported(packaged):
    model, inputs, results = packaged
    assert results["ops"].count("ep_ops::moe_forward") == len(model) * len(inputs)
    assert "Could not find schema for ep_ops::" in results["refusal"]
