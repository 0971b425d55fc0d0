"""A real model, in fp32: in bf16 transformers' own implementations differ from each other by 2% of the logits."""

import gc
import pathlib
import re
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

from ep_ops.integrations.transformers import register
from tests.ep_ops.integrations.op_log import OpLog
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXAMPLE = pathlib.Path(__file__).parents[4] / "examples" / "finetune_granite.py"


def load(**options):
    register()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **options)


def answer(model):
    """The prompt's logits, the greedy reply, and the ops that gave the logits."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer("The three largest planets of the solar system are", return_tensors="pt").input_ids
    with OpLog() as log:  # with gradients on, so that two ranks exchange tokens; generate takes the other path
        logits = model(tokens).logits.detach()
    ops = {name: len(calls) for name, calls in log.calls.items()}
    del log
    return logits, tokenizer.decode(model.generate(tokens, max_new_tokens=16, do_sample=False)[0]), ops


@pytest.fixture(scope="module")
def one_rank():
    model = load(experts_implementation="eager")
    results = {"eager": answer(model)}
    model.set_experts_implementation("ep_ops")
    results["ep_ops"] = answer(model)
    del model
    gc.collect()
    return results


def assert_same_answer(got, want):
    print(
        f"largest difference {(got[0] - want[0]).abs().max():.2g} in logits up to {want[0].abs().max():.3g}: {got[1]!r}"
    )
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=1e-4)
    assert got[1] == want[1]
    assert "Jupiter" in got[1]
    assert got[2]["moe_forward"] == 24


def test_one_rank(one_rank):
    assert_same_answer(one_rank["ep_ops"], one_rank["eager"])


def _two_ranks(rank):
    config = DistributedConfig(tp_size=2, ep_size=2, tp_plan={}, ep_implementation="ep_ops")
    model = load(experts_implementation="ep_ops", distributed_config=config)
    assert model.model.layers[0].block_sparse_moe.experts.down_proj.to_local().shape[0] == 16
    return answer(model)


def test_two_ranks(one_rank):
    for got in run_ranks(2, _two_ranks, timeout=600, group_timeout=300):
        assert_same_answer(got, one_rank["eager"])
        assert "start_exchange" in got[2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_lowers_the_loss(ranks):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(launcher if ranks > 1 else []), EXAMPLE, "--steps", "3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 3
    assert losses[-1] < losses[0] / 2


def test_the_lora_example_teaches_four_bit_experts_a_fact_that_survives_saving():
    command = [sys.executable, EXAMPLE.with_name("lora.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 8 and losses[-1] < losses[0] / 2
    before, *after = (line for line in result.stdout.splitlines() if "keeper's cat" in line)
    assert "Biscuit" not in before and len(after) == 2 and all("Admiral Biscuit" in line for line in after)
