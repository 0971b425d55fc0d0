"""What users stored with the first release loads and runs. ``fixtures/release_1/write.py`` made the files."""

import pathlib
import subprocess
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

import ep_ops
from tests.support.oracle import relative_error

pytestmark = pytest.mark.versions

FOLDER = pathlib.Path(__file__).parent / "fixtures/release_1"
RESULTS = torch.load(FOLDER / "results.pt")
PROGRAMS = sorted(path.stem for path in FOLDER.glob("*.pt2"))


def assert_as_released(got, name):
    # The kernels have changed the order of their sums since, which moves a bf16 result by an ulp here and there.
    errors = list(map(relative_error, pytree.tree_leaves(got), pytree.tree_leaves(RESULTS[name])))
    assert len(errors) == len(pytree.tree_leaves(RESULTS[name])) and max(errors) < 1e-2, errors


def test_a_pickled_model_runs_and_trains():
    layers = torch.load(FOLDER / "modules.pt", weights_only=False)
    y = layers(RESULTS["x"])
    assert_as_released(y, "layers")
    y.sum().backward()
    assert all(parameter.grad.any() for parameter in layers.parameters())
    ep_ops.fp8.cache_weights(layers, torch.optim.SGD(layers.parameters()))
    assert torch.equal(layers(RESULTS["x"]), y)


def test_a_state_dict_loads():
    options = {"bias": True, "shared_hidden_dim": 8, "shared_gate": True, "selection_bias": True}
    gpt_oss = ep_ops.Activation("swiglu", alpha=1.702, limit=7.0, up_bias=1.0, interleaved=True)
    layers = torch.nn.Sequential(
        ep_ops.nn.MoE(32, 16, 4, 2, activation=gpt_oss, **options),
        ep_ops.nn.MoE(32, 16, 4, 2, fp8="rowwise", **options),
    ).bfloat16()
    layers.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert_as_released(layers(RESULTS["x"]), "layers")


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_runs(name):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    args, kwargs = program.example_inputs
    assert_as_released(program.module()(*args, **kwargs), name)
    assert_as_released(program.run_decompositions().module()(*args, **kwargs), name)


def test_an_exported_program_compiles():
    program = torch.export.load(FOLDER / "functions_fp8.pt2")
    with torch.no_grad():
        assert_as_released(torch.compile(program.module())(*program.example_inputs[0]), "functions_fp8")


def test_an_old_fp8_program_refuses_to_train_without_its_experts():
    y = torch.export.load(FOLDER / "moe_rowwise.pt2").module()(RESULTS["x"])
    with pytest.raises(RuntimeError, match="Export it again"):
        y.sum().backward()


def test_importing_the_package_is_enough_to_load_them():
    script = "import sys, torch, ep_ops; print(len([torch.export.load(path) for path in sys.argv[1:]]))"
    command = [sys.executable, "-c", script, *FOLDER.glob("*.pt2")]
    done = subprocess.run(command, cwd=FOLDER.parents[2], capture_output=True, text=True, timeout=600)
    assert done.stdout == "9\n", done.stderr
