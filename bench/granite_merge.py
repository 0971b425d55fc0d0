"""``python -m bench.granite_merge``: what merging an adapter into packed experts costs a pretrained MoE.

The adapter learns one sentence in 8 steps, as in ``examples/lora.py``. Its loss shows how much of that a merge keeps,
and the perplexity of other text how much noise it adds.
"""

import argparse
import time
from typing import Any

import torch
from torch import Tensor

import ep_ops
from bench.granite_packed import WINDOW, perplexity
from bench.record_routing import MODEL, texts
from bench.report import describe_machine, heading

SENTENCE = "The lighthouse keeper's cat is called Admiral Biscuit, and she sleeps in the lamp room."


def tuned(model: Any, sentence: Tensor) -> Any:
    import peft

    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets)
    )
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-4)
    for _ in range(8):
        model(sentence, labels=sentence, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def round_to_nearest(model: Any, format: str) -> None:
    """Merge in the usual way, and switch the adapters off."""
    for wrapper in (module for module in model.modules() if hasattr(module, "parameter_name")):
        weight = wrapper.get_param()
        weight.copy_(ep_ops.quant.quantize(weight.dequantize() + wrapper.get_delta_weight("default"), format))
    model.disable_adapter_layers()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.granite_merge", description=__doc__)
    parser.add_argument("formats", nargs="*", default=["int4", "nf4", "mxfp4", "int8"])
    formats = parser.parse_args().formats
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sentence, text = (tokenizer(each, return_tensors="pt").input_ids for each in (SENTENCE, texts()["prose"]))

    @torch.no_grad()
    def scores(model: Any) -> str:
        return f"{model(sentence, labels=sentence).loss:.2f}, {perplexity(model, text[:, : 2 * WINDOW]):.2f}"

    print(f"{heading(describe_machine(torch.device('cpu')))}\n{MODEL}; the sentence's loss, and the perplexity\n")
    print("| Experts | Before | With the adapter | Merged | Rounded to nearest | Merging, s |\n" + "|---" * 6 + "|")
    for format in formats:
        config = ep_ops.integrations.transformers.EpOpsConfig(format)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=config, dtype="float32")
        cells = [scores(model), scores(model := tuned(model, sentence))]
        started = time.perf_counter()
        model.merge_adapter()
        seconds = time.perf_counter() - started
        cells.append(scores(model))
        model.unmerge_adapter()
        round_to_nearest(model, format)
        print(f"| {format} | {' | '.join(cells)} | {scores(model)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
