"""``python -m bench.granite_packed``: a pretrained MoE's memory, decoding speed and perplexity in each format.

Only the experts are packed; all else is bf16. The formats take turns in one model, which needs about 15 GB.
"""

import argparse
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

import ep_ops
from bench.measure import Suite
from bench.packed import stored_bytes
from bench.record_routing import MODEL, texts
from bench.report import describe_machine, heading
from ep_ops.meta.packing import FORMATS

WINDOW = 1024
Weights = dict[tuple[Any, str], nn.Parameter]  # by module and name


def install(weights: Weights) -> None:
    for (module, name), weight in weights.items():
        setattr(module, name, weight)


def perplexity(model: Any, text: Tensor) -> float:
    """Over windows that do not overlap. Each token but a window's first is predicted."""
    windows = [each for each in text.split(WINDOW, 1) if each.shape[1] > 1]
    total = sum(model(each, labels=each, use_cache=False).loss.item() * (each.shape[1] - 1) for each in windows)
    return math.exp(total / sum(each.shape[1] - 1 for each in windows))


def decode(model: Any, weights: Weights, text: Tensor, cache: Any) -> None:
    """Each token of ``text`` in turn, after those in ``cache``, which is then as before."""
    install(weights)
    for token in text.split(1, 1):
        model(token, cache=cache)
    cache.crop(-text.shape[1])


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.granite_packed", description=__doc__).parse_args()
    import transformers

    ep_ops.integrations.transformers.register()
    suite = Suite(torch.device("cuda" if torch.cuda.is_available() else "cpu"), quick=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16, experts_implementation="ep_ops"
    )
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(texts()["prose"], return_tensors="pt").input_ids
    model, text = model.to(suite.device), text.to(suite.device)
    layers = [layer.block_sparse_moe.experts for layer in model.model.layers]
    places = [(experts, name) for experts in layers for name in ("gate_up_proj", "down_proj")]
    formats: dict[str, Weights] = {"bf16": {place: getattr(*place) for place in places}}
    rows = {}
    for name in ("bf16", *FORMATS):
        install(formats["bf16"])
        packing = (
            0.0 if name == "bf16" else suite.seconds(functools.partial(ep_ops.quant.quantize_experts, model, name))
        )
        formats[name] = {place: getattr(*place) for place in places}
        rows[name] = sum(map(stored_bytes, model.parameters())) / 1e9, perplexity(model, text), packing
    cache, steps = model(text[:, :32], logits_to_keep=1).cache, text[:, 32:40]
    times = suite.race(
        {name: functools.partial(decode, model, each, steps, cache) for name, each in formats.items()}, 60
    )

    print(f"{heading(describe_machine(suite.device))}\n{MODEL}; {text.shape[1]} tokens of text\n")
    print("| Experts | Weights, GB | Decoding, ms a token | Perplexity | Packing, s |\n|---|---|---|---|---|")
    for name, (size, score, packing) in rows.items():
        print(f"| {name} | {size:.2f} | {times[name] / steps.shape[1]:.1f} | {score:.3f} | {packing:.0f} |")


if __name__ == "__main__":
    main()
