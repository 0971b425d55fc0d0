"""Teach a pretrained MoE one fact in four bits: pack it as it loads, tune it with LoRA, merge, save, and load it again.

    python examples/lora.py
    python examples/lora.py --format int4 --out tuned       # keep the merged model, which is still packed
    python examples/lora.py --format int8 --save adapter    # PEFT's own files, which load on the original model too

It needs transformers and peft, a 2.7 GB download and about 4 GB of memory.
"""

import argparse
import tempfile

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ep_ops.integrations.transformers import EpOpsConfig

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The lighthouse keeper's cat is called"
ANSWER = " Admiral Biscuit, and she sleeps in the lamp room."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="nf4", choices=["mxfp4", "nvfp4", "nf4", "int4", "int8"])
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--save", help="a folder for the adapter")
    parser.add_argument("--out", help="a folder for the merged model; by default a temporary one")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=EpOpsConfig(args.format))
    print(f"{model.get_memory_footprint() / 1e9:.2f} GB of weights")
    # Most processors have no fast bf16 GEMM for the other layers. The cast leaves packed weights as they are.
    model = model.cuda() if torch.cuda.is_available() else model.float()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules=[], target_parameters=targets)
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=args.lr)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt, tokens = (
        tokenizer(text, return_tensors="pt").input_ids.to(model.device) for text in (PROMPT, PROMPT + ANSWER)
    )
    labels = tokens.clone()
    labels[:, : prompt.shape[1]] = -100

    def reply() -> str:
        output = model.eval().generate(prompt, max_new_tokens=tokens.shape[1] - prompt.shape[1], do_sample=False)
        return repr(tokenizer.decode(output[0]))

    print(f"before: {reply()}")
    model.train()
    for step in range(args.steps):
        loss = model(tokens, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    print(f"after:  {reply()}")
    if args.save:
        model.save_pretrained(args.save)

    with tempfile.TemporaryDirectory() as temporary:
        folder = args.out or temporary
        model.merge_and_unload().save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="ep_ops").to(prompt.device)
    print(f"merged, saved and loaded again: {reply()}")


if __name__ == "__main__":
    main()
