"""What users stored with each release loads and runs. The ``write`` scripts in ``fixtures`` made the files."""

import pathlib
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import _pytree as pytree

import ep_ops
from tests.ep_ops.cli.job import assert_follows, here, losses
from tests.fixtures import write_sharded
from tests.fixtures.release_2 import write
from tests.support.oracle import relative_error
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.versions

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
FIRST, SECOND = FIXTURES / "release_1", FIXTURES / "release_2"
RESULTS = {release: torch.load(release / "results.pt") for release in (FIRST, SECOND)}
PROGRAMS = sorted(FIXTURES.glob("release_*/*.pt2"))


def assert_as_released(got, release, name):
    # The kernels have changed the order of their sums since, which moves a bf16 result by an ulp here and there.
    pairs = zip(pytree.tree_leaves(got), pytree.tree_leaves(RESULTS[release][name]), strict=True)
    errors = [relative_error(*pair) for pair in pairs]
    assert all(error < 1e-2 for error in errors), (name, errors)


def short_name(path):
    return f"{path.parent.name}/{path.stem}"


def test_a_pickled_model_runs_and_trains():
    layers = torch.load(FIRST / "modules.pt", weights_only=False)
    y = layers(RESULTS[FIRST]["x"])
    assert_as_released(y, FIRST, "layers")
    y.sum().backward()
    assert all(parameter.grad.any() for parameter in layers.parameters())
    ep_ops.fp8.cache_weights(layers, torch.optim.SGD(layers.parameters()))
    assert torch.equal(layers(RESULTS[FIRST]["x"]), y)


def test_a_state_dict_loads():
    options = {"bias": True, "shared_hidden_dim": 8, "shared_gate": True, "selection_bias": True}
    gpt_oss = ep_ops.Activation("swiglu", alpha=1.702, limit=7.0, up_bias=1.0, interleaved=True)
    layers = torch.nn.Sequential(
        ep_ops.nn.MoE(32, 16, 4, 2, activation=gpt_oss, **options),
        ep_ops.nn.MoE(32, 16, 4, 2, fp8="rowwise", **options),
    ).bfloat16()
    layers.load_state_dict(torch.load(FIRST / "state_dict.pt"))
    assert_as_released(layers(RESULTS[FIRST]["x"]), FIRST, "layers")


def assert_train_as_released(layers):
    assert list(layers) == [name.removesuffix("_step") for name in RESULTS[SECOND] if name.endswith("_step")]
    for name, layer in layers.items():
        assert_as_released(write.step(layer, RESULTS[SECOND]["x"]), SECOND, f"{name}_step")


def test_pickled_layers_with_packed_weights_lora_and_callables_train():
    assert_train_as_released(torch.load(SECOND / "modules.pt", weights_only=False))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_with_packed_weights_and_lora_loads(assign):
    torch.manual_seed(1)  # the stored weights came from seed 0
    layers = write.make_layers()
    layers.load_state_dict(torch.load(SECOND / "state_dict.pt"), assign=assign)
    assert_train_as_released(layers)


def _sharded_pickle(rank, release):
    mesh = init_device_mesh("cpu", (2,))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            return mesh

    with (release / f"sharded_rank_{rank}.pickle").open("rb") as file:
        (experts, optimizer, state_dict), want = Unpickler(file).load(), pickle.load(file)
    if release == FIRST:  # its pickles do not say what order an optimizer's state is in
        optimizer.load_state_dict(state_dict)
    again = pickle.loads(pickle.dumps((experts, optimizer)))
    torch.testing.assert_close(write_sharded.go_on(experts, optimizer), want)
    torch.testing.assert_close(write_sharded.go_on(*again), want)


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)
def test_moved_experts_that_were_pickled_with_their_optimizer_train_on(release):
    run_ranks(2, _sharded_pickle, release)


def test_a_pickled_plan_dispatches():
    plan = torch.load(SECOND / "plan.pt", weights_only=False)
    got = [plan.counts, plan.offsets, ep_ops.dispatch(RESULTS[SECOND]["x"], plan)]
    torch.testing.assert_close(got, RESULTS[SECOND]["plan"], rtol=0, atol=0)


@pytest.mark.parametrize("path", PROGRAMS, ids=short_name)
def test_an_exported_program_runs(path):
    program = torch.export.load(path)
    args, kwargs = program.example_inputs
    assert_as_released(program.module()(*args, **kwargs), path.parent, path.stem)
    assert_as_released(program.run_decompositions().module()(*args, **kwargs), path.parent, path.stem)


@pytest.mark.parametrize("path", [FIRST / "functions_fp8.pt2", SECOND / "functions_strict.pt2"], ids=short_name)
def test_an_exported_program_compiles(path):
    program = torch.export.load(path)
    with torch.no_grad():
        assert_as_released(torch.compile(program.module())(*program.example_inputs[0]), path.parent, path.stem)


@pytest.mark.parametrize("name", ["nf4_lora", "callable", "fp8"])
def test_an_exported_program_trains(name):
    layer = torch.export.load(SECOND / f"{name}.pt2").module()
    assert_as_released(write.step(layer, RESULTS[SECOND]["x"]), SECOND, f"{name}_step")


def test_an_old_fp8_program_refuses_to_train_without_its_experts():
    y = torch.export.load(FIRST / "moe_rowwise.pt2").module()(RESULTS[FIRST]["x"])
    with pytest.raises(RuntimeError, match="Export it again"):
        y.sum().backward()


def test_importing_the_package_is_enough_to_load_them():
    script = "import sys, torch, ep_ops; print(len([torch.export.load(path) for path in sys.argv[1:]]))"
    command = [sys.executable, "-c", script, *PROGRAMS]
    done = subprocess.run(command, cwd=FIXTURES.parents[1], capture_output=True, text=True, timeout=600)
    assert done.stdout == "22\n", done.stderr


def test_a_training_checkpoint_of_two_ranks_resumes_on_one(tmp_path):
    shutil.copytree(SECOND / "train", tmp_path, dirs_exist_ok=True)
    output = here(*write.TRAIN.split(), "--data", SECOND / "text.txt", "--steps", 14, "--checkpoint-dir", tmp_path)
    assert_follows(losses(output), losses((SECOND / "output.txt").read_text()), range(11, 15))
