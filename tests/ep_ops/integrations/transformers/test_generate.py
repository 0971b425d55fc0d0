"""``generate`` with a static cache and a decoding step that Inductor compiles whole, against transformers' own loop."""

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens

NEW_TOKENS = 6
OPTIONS = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.slow
def test_one_graph_decodes_every_step_of_every_prompt():
    loop, model = (make_model("qwen3_moe", implementation).eval() for implementation in ("eager", "ep_ops"))
    config = transformers.CompileConfig(fullgraph=True)
    config._compile_all_devices = True  # or transformers compiles only on accelerators
    counters.clear()
    for seed, length, stance in ((0, 7, "default"), (1, 7, "fail_on_recompile"), (2, 4, "fail_on_recompile")):
        tokens = make_tokens(2, length, seed)
        mask = torch.ones_like(tokens)
        mask[0, :2] = 0
        want = loop.generate(tokens, attention_mask=mask, **OPTIONS)
        with torch.compiler.set_stance(stance), torch.autograd.profiler.profile() as profile:
            got = model.generate(
                tokens, attention_mask=mask, cache_implementation="static", compile_config=config, **OPTIONS
            )
        assert torch.equal(got.sequences, want.sequences)
        assert_same(got.logits, want.logits)
        if stance != "default":  # or the calls of the tracer would count too
            names = [event.name() for event in profile.kineto_results.events()]
            assert names.count("ep_ops::moe_forward") == NEW_TOKENS
            assert sum("Call CompiledFxGraph" in name for name in names) == NEW_TOKENS - 1  # the prefill is eager
    assert counters["stats"]["unique_graphs"] == 1
