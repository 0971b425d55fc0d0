"""transformers' ``Trainer`` on ep_ops, on one rank and on two, against the same run of its own loop in one process."""

import collections
import dataclasses
import os

import peft
import pytest
import torch
import transformers

from tests.ep_ops.integrations.transformers.test_parallel import OWN_BATCHES, load
from tests.ep_ops.integrations.transformers.test_peft import adapted
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, whole
from tests.support.ranks import run_ranks

STEPS, MICROBATCHES, BATCH = 4, 2, 4
DATA = [{"input_ids": row, "labels": row} for row in make_tokens(STEPS * MICROBATCHES * BATCH)]


@dataclasses.dataclass
class Run:
    losses: list
    grad_norms: list  # AdamW and clipping both hide a gradient that is off by a factor
    weights: dict
    ops: collections.Counter  # of the last step


class LastStepOps(transformers.TrainerCallback):
    """Counts with the profiler. A dispatch mode would also intercept FSDP's and the optimizer's ops."""

    def on_step_begin(self, args, state, control, **_):
        self.profile = torch.autograd.profiler.profile(enabled=state.global_step == STEPS - 1)
        self.profile.__enter__()

    def on_step_end(self, *args, **_):
        self.profile.__exit__(None, None, None)

    def counts(self):
        names = (event.name() for event in self.profile.kineto_results.events())
        return collections.Counter(name.removeprefix("ep_ops::") for name in names if name.startswith("ep_ops::"))


def train(model, folder, *, batch=BATCH, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=MICROBATCHES,
        learning_rate=1e-2,
        adam_epsilon=1e-3,  # with the default, a gradient that is only rounding error makes a whole step
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **{"save_strategy": "no"} | options,
    )
    ops = LastStepOps()
    trainer = transformers.Trainer(model, arguments, train_dataset=DATA, callbacks=[ops])
    trainer.train(resume_from_checkpoint=resume)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(steps) == STEPS
    return Run([step["loss"] for step in steps], [step["grad_norm"] for step in steps], weights_of(model), ops.counts())


def weights_of(model):
    return {name: whole(parameter.detach()).clone() for name, parameter in model.named_parameters()}


def assert_same_run(got, want):
    assert_same(got.losses, want.losses)
    assert_same(got.grad_norms, want.grad_norms)
    assert_same(got.weights, want.weights)


def assert_fused(run, *, recomputed):
    assert run.ops["moe_forward"] == (1 + recomputed) * MICROBATCHES
    assert run.ops["moe_backward"] + run.ops["moe_backward_rows"] == MICROBATCHES


def pretrained(folder, implementation):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation=implementation)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model("qwen3_moe", "eager").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def stock(saved, tmp_path_factory):
    runs = {}
    for kind, model in (("full", pretrained(saved, "eager")), ("lora", adapted(pretrained(saved, "eager")))):
        before = weights_of(model)
        runs[kind] = run = train(model, tmp_path_factory.mktemp(kind))
        assert not run.ops
        for name, parameter in model.named_parameters():  # by far more than the comparisons allow
            assert ((run.weights[name] - before[name]).abs().max() > 2e-3) == parameter.requires_grad, name
    return runs


def test_full_fine_tuning_recomputes_and_resumes(saved, stock, tmp_path):
    options = {"activation_checkpointing": True, "save_strategy": "steps", "save_steps": STEPS // 2}
    run = train(pretrained(saved, "ep_ops"), tmp_path / "first", **options)
    assert_same_run(run, stock["full"])
    assert_fused(run, recomputed=True)

    halfway = tmp_path / "first" / f"checkpoint-{STEPS // 2}"
    # Resuming alone skips experts that are stored one by one, under any implementation. from_pretrained joins them.
    resumed = train(pretrained(halfway, "ep_ops"), tmp_path / "second", resume=halfway, **options)
    assert_fused(resumed, recomputed=True)
    torch.testing.assert_close((resumed.losses, resumed.weights), (run.losses, run.weights), rtol=0, atol=0)
    assert_same_run(train(pretrained(halfway, "eager"), tmp_path / "third", resume=halfway), stock["full"])


def assert_adapter_loads_on_a_stock_model(adapter, saved, want):
    assert_same(weights_of(peft.PeftModel.from_pretrained(pretrained(saved, "eager"), adapter)), want.weights)


@pytest.mark.parametrize("recompute", [False, True])
def test_lora_trains_unmerged_and_its_adapter_loads_on_a_stock_model(saved, stock, recompute, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.utils.parametrize, "register_parametrization", None)  # how PEFT forms a whole weight
        model = adapted(pretrained(saved, "ep_ops"))
        run = train(model, tmp_path, activation_checkpointing=recompute, save_strategy="steps")
    assert_same_run(run, stock["lora"])
    assert_fused(run, recomputed=recompute)
    assert_adapter_loads_on_a_stock_model(tmp_path / f"checkpoint-{STEPS}", saved, stock["lora"])


# None has tp_size > 1, which accelerate refuses on CPUs.
LAYOUTS = {"ddp": None, "expert parallel": OWN_BATCHES}


def _on_two_ranks(rank, saved, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")  # accelerate wants one, though the group exists
    runs = {}
    for name, layout in LAYOUTS.items():
        for kind in ("full", "lora"):
            model = load(saved, layout, experts_implementation="ep_ops") if layout else pretrained(saved, "ep_ops")
            model = adapted(model, seed=1 + rank) if kind == "lora" else model
            options = {"activation_checkpointing": True, "save_strategy": "steps", "save_only_model": True}
            runs[name, kind] = train(model, folder / name / kind, batch=BATCH // 2, **options)
    return runs


@pytest.fixture(scope="module")
def two_ranks(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, run_ranks(2, _on_two_ranks, saved, folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "lora"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_train_and_save_what_one_process_does(layout, kind, two_ranks, saved, stock):
    folder, ranks = two_ranks
    for runs in ranks:
        run = runs[layout, kind]
        assert_same_run(run, stock[kind])
        assert_fused(run, recomputed=True)
        assert ("start_exchange" in run.ops) == (layout != "ddp")
    checkpoint = folder / layout / kind / f"checkpoint-{STEPS}"
    if kind == "lora":
        assert_adapter_loads_on_a_stock_model(checkpoint, saved, stock[kind])
    else:
        assert_same(weights_of(pretrained(checkpoint, "eager")), stock[kind].weights)
