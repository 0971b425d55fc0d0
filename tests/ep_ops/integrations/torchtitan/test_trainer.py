"""torchtitan's own trainer at EP = 2, with each override named on its command line, against a run without one."""

import json
import os
import random
import threading
from unittest import mock

import pytest
import tokenizers
import torch
import tqdm
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.torchtitan import stand_ins
from tests.ep_ops.integrations.torchtitan.recipe import LENGTH, STEPS, TOP_K, VOCABULARY
from tests.ep_ops.integrations.torchtitan.stand_ins import V04
from tests.support import oracle
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

OVERRIDES = ("experts", "token_dispatcher")
DROPPING = "experts=" + json.dumps({"capacity_factor": 0.75, "max_tokens": LENGTH}, separators=(",", ":"))
# Relative. From the second step on the weights differ by rounding, and a few tokens choose other experts.
TOLERANCES = {"loss": 2e-3, "grad_norm": 3e-2}


def write_assets(folder):
    """A tokenizer and a text, where torchtitan's debug recipe looks for them.

    Rounding sends a word whose scores nearly tie to another expert. No word is frequent, so that moves little.
    """
    assets = folder / "tests" / "assets"
    for name in ("tokenizer", "c4_test"):
        (assets / name).mkdir(parents=True)
    words = [f"w{index}" for index in range(VOCABULARY)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(assets / "tokenizer" / "tokenizer.json"))
    lines = [json.dumps({"text": " ".join(words[start : start + 100])}) for start in range(0, 150, 3)]
    random.Random(0).shuffle(lines)
    (assets / "c4_test" / "data.json").write_text("\n".join(lines))


def train(override):
    """The steps of ``torchtitan.train.main``, which would also destroy the process group that the runs share."""
    from torchtitan import config

    arguments = ["--module", f"{__package__}.recipe", "--config", "tiny_moe"]
    if override is not None:
        arguments += ["--override" if V04 else "--override.imports", f"ep_ops.integrations.torchtitan.{override}"]
    _clear_sharding_prop_cache()  # it would hand FSDP the last run's meshes
    trainer = (config.ConfigLoader().load if V04 else config.ConfigManager().parse_args)(arguments).build()
    (model,), metrics, gradients = (trainer.engine if V04 else trainer).model_parts, trainer.metrics_processor, {}

    def keep_first_gradients(*_):
        if not gradients:
            gradients.update({name: weight.grad.full_tensor().clone() for name, weight in model.named_parameters()})

    with (
        register_optimizer_step_pre_hook(keep_first_gradients),
        mock.patch.object(metrics, "log", wraps=metrics.log) as logged,
        OpLog() as ops,
    ):
        trainer.train()
    trainer.close()
    assert len(ops.layers()) == (len(model.layers) if override in OVERRIDES else 0)
    _, loss, _, grad_norm = torch.tensor([call.args for call in logged.call_args_list]).T
    return {
        "loss": loss,
        "grad_norm": grad_norm,
        "first_gradients": gradients,
        "ops": {name: len(calls) for name, calls in ops.calls.items()},
    }


def train_each(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), HF_HUB_OFFLINE="1", HF_HOME=str(folder), HF_DATASETS_CACHE=str(folder))
    os.chdir(folder)
    tqdm.tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which a killed rank leaves behind
    stand_ins.install()
    return {override: train(override) for override in (None, *OVERRIDES, DROPPING)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtitan")
    write_assets(folder)
    return run_ranks(2, train_each, folder)


def test_the_stock_trainer_learns_without_ep_ops(ranks):
    for runs in ranks:
        loss = runs[None]["loss"]
        assert len(loss) == STEPS
        assert loss[-1] < loss[0] * (1 - 10 * TOLERANCES["loss"])
        assert runs[None]["ops"] == {}


@pytest.mark.parametrize("quantity", TOLERANCES)
@pytest.mark.parametrize("override", OVERRIDES)
def test_an_override_follows_the_stock_trainer(ranks, override, quantity):
    for runs in ranks:
        torch.testing.assert_close(runs[override][quantity], runs[None][quantity], rtol=TOLERANCES[quantity], atol=0)


@pytest.mark.parametrize("override", OVERRIDES)
def test_the_first_step_gives_every_parameter_the_stock_gradient(ranks, override):
    for runs in ranks:
        oracle.assert_near(runs[override]["first_gradients"], runs[None]["first_gradients"], torch.bfloat16)


@pytest.mark.parametrize("override", OVERRIDES)
def test_an_override_runs_in_every_layer_and_step(ranks, override):
    passes = STEPS * len(TOP_K)
    forward, backward = ("moe_forward", "moe_backward_weight") if V04 else ("grouped_mm", "grouped_wgrad")
    for runs in ranks:
        ops = runs[override]["ops"]
        assert ops["start_exchange"] >= 2 * passes  # forward and backward
        for name in (forward, backward):
            assert ops[name] >= passes if override == "experts" else name not in ops


@pytest.mark.parametrize("quantity", TOLERANCES)
def test_options_arrive_and_dropped_routes_exceed_the_tolerance(ranks, quantity):
    for runs in ranks:
        assert (runs[DROPPING][quantity] / runs[None][quantity] - 1).abs().max() > 2 * TOLERANCES[quantity]
