"""A pretrained MoE in bf16, whole: ep_ops' experts against transformers' default, switched in one process.

``python -m bench.granite`` needs transformers and a 2.7 GB download. Before any timing, both implementations run
each of three layers on the same tokens and routing, and are compared with transformers' loop in fp32. Whole-model
logits cannot be compared in bf16: one rounding changes a token's experts, and everything after it.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ep_ops
from bench.record_routing import MODEL, texts

IMPLEMENTATIONS = ("auto", "ep_ops")
TOLERANCE = 1.5e-2


def check(model: Any, tokens: Tensor) -> dict[str, float]:
    """Each implementation's largest relative error, over outputs and gradients, for many tokens and for one."""
    layers = model.model.layers
    inputs: dict[Any, tuple[Tensor, ...]] = {}
    hooks = [
        layers[index].block_sparse_moe.experts.register_forward_pre_hook(inputs.__setitem__)
        for index in (0, len(layers) // 2, -1)
    ]
    model.set_experts_implementation("ep_ops")
    with torch.no_grad():
        model.model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    errors = dict.fromkeys(IMPLEMENTATIONS, 0.0)
    for experts, routed in inputs.items():
        loop = copy.deepcopy(experts).float()
        loop.config._experts_implementation = "eager"
        for count in (tokens.shape[1], 1):
            x, ids, weights = (tensor[-count:] for tensor in routed)
            # The loop's backward builds every expert's gradient once for each expert, so the weights' are left out.
            want = _results(loop, x.float(), ids, weights.float())
            for name in IMPLEMENTATIONS:
                model.set_experts_implementation(name)
                for got, wanted in zip(_results(experts, x, ids, weights), want, strict=True):
                    error = ((got.float() - wanted).norm() / wanted.norm()).item()
                    if not error <= TOLERANCE:
                        raise SystemExit(f"{name} is wrong: a relative error of {error:.3g} exceeds {TOLERANCE}.")
                    errors[name] = max(errors[name], error)
    return errors


def _results(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = experts(x, ids, weights)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(y)
    return y.detach(), *torch.autograd.grad(y, (x, weights), dy)


def compare(model: Any, work: Callable[[], object], repeats: int) -> dict[str, float]:
    """Median seconds. The implementations take turns, so that a busy moment costs both."""
    seconds: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    # check() has warmed a CPU. A GPU compiles kernels for each new shape, so there the first round is left out.
    warm_up = int(model.device.type == "cuda")
    for _ in range(warm_up + repeats):
        for name in IMPLEMENTATIONS:
            model.set_experts_implementation(name)
            start = _now(model.device)
            work()
            seconds[name].append(_now(model.device) - start)
    return {name: statistics.median(values[warm_up:]) for name, values in seconds.items()}


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.granite", description=__doc__)
    parser.add_argument("--prefill-tokens", type=int, default=128)
    parser.add_argument("--train-tokens", type=int, default=32)
    parser.add_argument("--train-layers", type=int, default=24, help="the last layers, whose experts are trained")
    parser.add_argument("--decode-steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3, help="of the prefill and of the fine-tuning step")
    args = parser.parse_args()
    for name, value in vars(args).items():
        if value < 1:
            parser.error(f"--{name.replace('_', '-')} is {value}; it must be at least 1")

    import transformers

    ep_ops.integrations.transformers.register()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(device)
    model.requires_grad_(False)
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(texts()["prose"], return_tensors="pt").input_ids.to(device)
    prompt, batch = text[:, : args.prefill_tokens], text[:, : args.train_tokens]
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{MODEL}, bf16, eager, {hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    errors = check(model, batch)
    print(f"Largest relative error against fp32: default {errors['auto']:.4f}, ep_ops {errors['ep_ops']:.4f}\n")
    print("| Work | Default, ms | ep_ops, ms | Speed-up |\n|---|---|---|---|")

    def row(label: str, work: Callable[[], object], repeats: int) -> None:
        default, ours = compare(model, work, repeats).values()
        print(f"| {label} | {default * 1e3:.1f} | {ours * 1e3:.1f} | {default / ours:.2f} |", flush=True)

    with torch.inference_mode():
        row(f"Prefill, {prompt.shape[1]} tokens", lambda: model(prompt, logits_to_keep=1), args.repeats)
        cache = model(batch, logits_to_keep=1).cache

        def decode() -> None:
            model(text[:, batch.shape[1] - 1, None], cache=cache)
            cache.crop(-1)

        row(f"Decode, 1 token after {batch.shape[1]}", decode, args.decode_steps)

    trained = model.model.layers[-args.train_layers :]
    weights = [weight.requires_grad_() for layer in trained for weight in layer.block_sparse_moe.experts.parameters()]
    optimizer = torch.optim.SGD(weights, lr=1e-4)

    def train() -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    row(f"Fine-tuning step, {batch.shape[1]} tokens, the experts of {len(trained)} layers", train, args.repeats)


if __name__ == "__main__":
    main()
