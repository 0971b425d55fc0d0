"""The routing of a real model, recorded once so that benchmarks and tests need neither the model nor a network.

``python -m bench.record_routing`` records it again; that needs transformers and a 2.7 GB download.
"""

import argparse
import inspect
import pathlib
import sysconfig

import numpy as np
import torch
from torch import Tensor

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NUM_EXPERTS = 32
TOKENS = 1024
PATH = pathlib.Path(__file__).parent / "data" / "granite_routing.npz"


def load() -> Tensor:
    """The recorded expert ids, uint8 ``[texts, layers, tokens, 8]``, best first."""
    with np.load(PATH) as recording:
        return torch.from_numpy(recording["ids"])


def texts() -> dict[str, str]:
    """Technical prose, source code and legal prose, from Python's own distribution."""
    from pydoc_data.topics import topics

    licence = (pathlib.Path(sysconfig.get_path("stdlib")) / "LICENSE.txt").read_text()
    return {"prose": topics["execmodel"], "code": inspect.getsource(argparse.HelpFormatter), "licence": licence}


@torch.inference_mode()
def record() -> None:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # bf16 rounding changes some choices, and differently on each processor.
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    chosen: list[Tensor] = []
    for layer in model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    sources = texts()
    for name, text in sources.items():
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
        if tokens.shape[1] < TOKENS:
            raise SystemExit(f"This Python's {name} text has {tokens.shape[1]} tokens, but {TOKENS} are needed.")
        model(tokens, use_cache=False)
    ids = torch.stack(chosen).unflatten(0, (len(sources), -1)).to(torch.uint8)
    np.savez_compressed(PATH, ids=ids.numpy(), texts=list(sources))
    print(f"{PATH}: {list(ids.shape)}, {PATH.stat().st_size} bytes")


if __name__ == "__main__":
    record()
