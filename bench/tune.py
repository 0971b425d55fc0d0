"""``python -m bench --tune``: times each GEMM of a training step with other tiles, to show where a rule loses."""

import argparse
import dataclasses
import json
import pathlib
import sys
from collections.abc import Sequence

import torch

from bench.kernels import fused_layer, layer_inputs, parse_shape
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton import autotune, tuning
from ep_ops.lowering.triton.tiles import Tile

SHAPES = (
    (24576, 1536, 256, 128, 8),
    (32768, 4096, 1024, 128, 8),
    (32768, 2048, 768, 128, 8),
    (1024, 2048, 768, 128, 8),
    (16, 2048, 768, 128, 8),
)


def sweep_layer(shape: Sequence[int], dtype: torch.dtype, device: str, timer: tuning.Timer) -> tuning.Timings:
    """The time of every candidate tile of every GEMM, forward and backward."""
    inputs = layer_inputs(shape, dtype, device)
    with torch.autograd.set_multithreading_enabled(False):  # a sweep sees only its own thread's launches
        return tuning.sweep(lambda: fused_layer(*inputs).backward(torch.randn_like(inputs[1])), timer)


def _describe(tile: Tile) -> str:
    return f"{tile.m}x{tile.n}x{tile.k}, {tile.warps} warps, {tile.stages} stages{', TMA' * tile.tma}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench --tune", description=__doc__)
    parser.add_argument("--shape", type=parse_shape, action="append", metavar="T,D,F,E,K", help="may be repeated")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=pathlib.Path, help="write every timing to this file")
    options = parser.parse_args(argv)
    device = torch.device(options.device)
    timer = autotune.timer_for(device)
    if timer is None or (device.type == "cuda" and not torch.cuda.is_available()):
        print(f"Tuning needs a GPU, and {device} is not one. python -m bench.kernels needs none.", file=sys.stderr)
        return 2

    gpu, records = target_of(device), []
    print(f"{gpu.name}, {gpu.processors} multiprocessors, {options.dtype}, torch {torch.__version__}\n")
    print("| T, D, F, E, K | GEMM | rule | ms | best | ms | gain |\n|---|---|---|---|---|---|---|")
    for shape in options.shape or SHAPES:
        timings = sweep_layer(shape, getattr(torch, options.dtype), options.device, timer)
        for site, best in tuning.fastest(timings).items():
            times = timings[site]
            rule = next(iter(times))
            cells = (_describe(rule), f"{times[rule]:.3f}", _describe(best), f"{times[best]:.3f}")
            print(f"| {shape} | {site} | {' | '.join(cells)} | {times[rule] / times[best]:.2f} |", flush=True)
            records += [{"shape": shape, "site": site, **dataclasses.asdict(t), "ms": ms} for t, ms in times.items()]
        if options.json:  # after each shape, so that an interrupted sweep keeps what it has
            options.json.write_text(json.dumps({"target": gpu.name, "dtype": options.dtype, "timings": records}))
    return 0
