"""``python -m bench.checkpoint FOLDER``: load a large int4 checkpoint, generate with it, and take a LoRA step.

The checkpoint has Qwen3-30B-A3B's shape and random values, in compressed-tensors' layout with groups of 128. Its
attention is quantized too. It is written once, takes 17 GB of disk, and needs about 20 GB of memory. Linux only.
"""

import argparse
import json
import os
import pathlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import ep_ops
from bench.report import describe_machine, heading

GROUP = 128
QWEN3_30B = {"vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
QUICK = dict.fromkeys(QWEN3_30B, 2) | {"vocab_size": 128, "hidden_size": 128, "moe_intermediate_size": 128}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}


def _stored(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Random tensors for the meta tensor ``weight``."""
    if not name.endswith("_proj.weight"):
        yield name, (torch.randn(weight.shape) * 0.02 if weight.dim() == 2 else torch.ones(weight.shape)).bfloat16()
        return
    out, width = weight.shape
    words = torch.empty(out, width // 16, dtype=torch.int64).random_(-(2**63), None).view(torch.int32)
    signs = torch.randint(2, (out, width // GROUP)) * 2 - 1  # so that the weights' mean is zero
    yield from ((f"{name}_packed", words), (f"{name}_scale", (signs * 0.004).bfloat16()))
    yield f"{name}_shape", torch.tensor([out, width])


def write(folder: pathlib.Path, sizes: dict[str, int]) -> None:
    """A file for each layer. The config comes last, and so marks a whole checkpoint."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**sizes, head_dim=128, norm_topk_prob=True, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    files: dict[str, dict[str, Tensor]] = {}
    for name, weight in revert_weight_conversion(model, model.state_dict()).items():
        layer = re.search(r"layers\.(\d+)", name)
        files.setdefault(f"model-{layer[1] if layer else 'ends'}.safetensors", {})[name] = weight
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for file, weights in files.items():
        tensors = {key: part for name, weight in weights.items() for key, part in _stored(name, weight)}
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config.quantization_config = QUANTIZATION
    config.save_pretrained(folder)


def evict(files: list[pathlib.Path]) -> None:
    """Drop them from the page cache, so that the next reader waits for the disk."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(files: list[pathlib.Path]) -> None:
    """Into one small buffer, which is the least that reading can cost."""
    buffer = bytearray(2**22)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measured(run: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds, and the whole process's peak resident memory in GB."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    started = time.perf_counter()
    result = run()
    seconds, status = time.perf_counter() - started, pathlib.Path("/proc/self/status").read_text()
    return result, seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checkpoint", description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="where the checkpoint is, or is to be written")
    parser.add_argument("--tokens", type=int, default=16, help="of the prompt, and of the LoRA step")
    parser.add_argument("--quick", action="store_true", help="a tiny model: a smoke test, not figures")
    args = parser.parse_args(argv)
    import peft
    import transformers

    if not (args.folder / "config.json").exists():
        write(args.folder, QUICK if args.quick else QWEN3_30B)
    ep_ops.integrations.transformers.register()
    files = sorted(args.folder.glob("*.safetensors"))
    size = sum(path.stat().st_size for path in files) / 1e9
    print(heading(describe_machine(torch.device("cpu"))), flush=True)
    print("| | Seconds | Peak memory, GB | |\n|---|---|---|---|")

    def row(name: str, run: Callable[[], Any], note: Callable[[float, float], str]) -> tuple[Any, float]:
        result, seconds, peak = measured(run)
        print(f"| {name} | {seconds:.1f} | {peak:.1f} | {note(seconds, peak)} |", flush=True)
        return result, seconds

    evict(files)
    _, reading = row(f"Reading the files, {size:.1f} GB", lambda: read(files), lambda s, _: f"{size / s:.2f} GB/s")
    evict(files)
    model, _ = row(
        "`from_pretrained`",
        lambda: transformers.AutoModelForCausalLM.from_pretrained(args.folder, experts_implementation="ep_ops"),
        lambda seconds, peak: f"{seconds / reading:.2f} x the time of reading; {peak / size:.2f} x the files' size",
    )
    tokens = torch.randint(model.config.vocab_size, (1, args.tokens))

    def generate(count: int) -> Tensor:
        return model.generate(tokens, min_new_tokens=count, max_new_tokens=count, do_sample=False)

    generate(1)  # builds the kernels, if this machine has not
    _, prompt = row(f"A prompt of {args.tokens}", lambda: generate(1), lambda s, _: f"{args.tokens / s:.1f} tokens/s")
    row("That, and 32 more tokens", lambda: generate(33), lambda s, _: f"{32 / (s - prompt):.1f} tokens/s for those")

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets)
    tuned = peft.get_peft_model(model, adapters).train()
    optimizer = torch.optim.AdamW([weight for weight in tuned.parameters() if weight.requires_grad], fused=True)

    profile = torch.autograd.profiler.profile()

    def step() -> None:
        with profile:
            loss = tuned(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
        assert loss.isfinite(), loss

    def shares(seconds: float, _: float) -> str:
        events = profile.key_averages()
        ours, dense = (
            sum(e.self_cpu_time_total for e in events if key in e.key) / 1e6 for key in ("ep_ops", "aten::mm")
        )
        return f"{args.tokens / seconds:.2f} tokens/s; {ours:.1f} s in ep_ops, {dense:.0f} s in torch's dense GEMMs"

    row("A LoRA step, rank 4 on every expert", step, shares)
    print(f"\nget_memory_footprint(), adapters included: {model.get_memory_footprint() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
