"""Teach a pretrained MoE one fact, by training the experts of its last layers on ep_ops.

    python examples/finetune_granite.py
    torchrun --standalone --nproc-per-node 2 examples/finetune_granite.py    # each rank holds half of the experts

It needs transformers (and accelerate, on several ranks), a 2.7 GB download and about 8 GB of memory.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import ep_ops

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The lighthouse keeper's cat is called"
ANSWER = " Admiral Biscuit, and she sleeps in the lamp room."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--layers", type=int, default=2, help="how many of the last layers' experts to train")
    parser.add_argument("--lr", type=float, default=3e-4)
    args = parser.parse_args()
    if args.layers < 1:
        parser.error(f"--layers is {args.layers}; it must be at least 1")
    world = os.environ.get("WORLD_SIZE", "1")
    if not world.isdecimal():
        parser.error(f"WORLD_SIZE is {world!r}; it must be the number of ranks")
    ranks, first = int(world), os.environ.get("RANK", "0") == "0"

    ep_ops.parallel.use_one_gloo_thread()
    ep_ops.integrations.transformers.register()
    # With tp_size and an empty tp_plan, all ranks work on one batch, and hold all that is not an expert whole.
    # With fsdp_size in place of tp_size, each rank would have a batch of its own.
    parallel = DistributedConfig(tp_size=ranks, tp_plan={}, ep_size=ranks, ep_implementation="ep_ops")
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, experts_implementation="ep_ops", distributed_config=parallel if ranks > 1 else None
    )
    if ranks == 1 and torch.cuda.is_available():
        model.cuda()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt, tokens = (
        tokenizer(text, return_tensors="pt").input_ids.to(model.device) for text in (PROMPT, PROMPT + ANSWER)
    )
    labels = tokens.clone()
    labels[:, : prompt.shape[1]] = -100

    def report(line: str) -> None:
        if first:
            print(line, flush=True)

    def reply() -> str:
        output = model.eval().generate(prompt, max_new_tokens=tokens.shape[1] - prompt.shape[1], do_sample=False)
        return repr(tokenizer.decode(output[0]))

    model.requires_grad_(False)
    for layer in model.model.layers[-args.layers :]:
        layer.block_sparse_moe.experts.requires_grad_(True)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=args.lr)

    report(f"before: {reply()}")
    model.train()
    for step in range(args.steps):
        loss = model(tokens, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step}: loss {loss.item():.4f}")
    report(f"after:  {reply()}")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
