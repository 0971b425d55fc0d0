"""``python -m bench.kernels``: each kernel's traffic, registers and occupancy, from its machine code. Needs no GPU."""

import argparse
import math
from collections.abc import Sequence

import torch
from torch import Tensor

import ep_ops
from bench.audit import Report, audit
from ep_ops.lowering.target import KNOWN
from ep_ops.meta.sizes import cdiv

DEFAULT_SHAPE = (32768, 4096, 1024, 128, 8)
_COLUMNS = ("kernel", "tile", "least MiB", "requested MiB", "ratio", "registers", "shared KiB", "programs", "warps")


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.split(",")
    if len(sizes) != 5 or not all(size.isdigit() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not five positive integers T,D,F,E,K, as in 4096,1024,512,32,8")
    return tuple(map(int, sizes))


def layer_inputs(shape: Sequence[int], dtype: torch.dtype, device: str) -> tuple[Tensor, ...]:
    """ids, x, topk_weights, w_in and w_out, under a uniform routing."""
    tokens, dim, hidden, experts, top_k = shape
    shapes = ((tokens, dim), (tokens, top_k), (experts, 2 * hidden, dim), (experts, dim, hidden))
    floats = (torch.randn(each, dtype=dtype, device=device).div_(math.sqrt(each[-1])) for each in shapes)
    return torch.randint(experts, (tokens, top_k), device=device), *(tensor.requires_grad_() for tensor in floats)


def fused_layer(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    return ep_ops.fused_moe(x, ep_ops.make_plan(ids, w_in.shape[0]), weights, w_in, w_out)


def every_kernel(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> tuple[Tensor, Tensor]:
    plan = ep_ops.make_plan(ids, w_in.shape[0])
    return ep_ops.fused_moe(x, plan, weights, w_in, w_out), ep_ops.combine(ep_ops.dispatch(x, plan), plan, weights)


def traffic(report: Report) -> tuple[int, int] | None:
    """The least bytes that a launch can move, each operand once, and the bytes that its programs ask for.

    The groups are taken to be equal. Indices are left out, and so are the kernels that move nothing else.
    """
    operands, c = report.operands, report.constants
    size = {name: tensor.nbytes for name, tensor in operands.items() if tensor.is_floating_point()}
    asked = dict(size)
    if report.name == "grouped_gemm_kernel":
        rows, item = operands["out"].shape[0], operands["a"].element_size()
        asked["a"] = rows * c["K"] * item * cdiv(c["N"], c["BN"])
        asked["b"] *= cdiv(cdiv(rows, c["E"]), c["BM"])
    elif report.name == "grouped_wgrad_kernel":
        rows, item = max(operands["a"].shape[0], operands["b"].shape[0]), operands["a"].element_size()
        asked["a"] = rows * c["M"] * item * cdiv(c["N"], c["BN"])
        asked["b"] = rows * c["N"] * item * cdiv(c["M"], c["BM"])
    elif report.name == "gather_kernel":
        asked["x"] = size["out"]
    elif report.name not in ("gather_sum_kernel", "combine_backward_kernel"):
        return None
    return sum(size.values()), sum(asked.values())


def _cells(report: Report) -> tuple[object, ...]:
    c, moved = report.constants, traffic(report)
    name = report.name.removesuffix("_kernel")
    if "BN" in c:
        sizes = " x ".join(str(c[size]) for size in "MNK" if size in c)
        name = " ".join(filter(None, (name, c.get("EPILOGUE"), f"({sizes})")))
    elif name == "gather_sum":
        name += f" (D = {c['D']}{'' if 'topk_weights' in c else ', weighted'})"
    tile = " x ".join(str(c[edge]) for edge in ("BM", "BR", "BT", "BN", "BK", "BD") if edge in c)
    tile += ", TMA" * (c.get("TMA", "none") != "none")
    mebibytes = ("", "", "") if moved is None else (*(f"{n / 2**20:.0f}" for n in moved), f"{moved[1] / moved[0]:.1f}")
    usage = (report.registers, f"{report.shared_memory / 1024:.0f}", report.resident, report.resident * report.warps)
    return name, tile, *mebibytes, *usage


def table(shape: Sequence[int], target: str) -> str:
    """A Markdown table of the kernels of a training step, and of ``dispatch`` and ``combine``."""
    reports = audit(every_kernel, *layer_inputs(shape, torch.bfloat16, "meta"), target=target)
    rows = [_COLUMNS, ("---",) * len(_COLUMNS), *map(_cells, reports)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("--target", choices=list(KNOWN), default="sm_90")
    parser.add_argument("--shape", type=parse_shape, default=DEFAULT_SHAPE, metavar="T,D,F,E,K")
    options = parser.parse_args(argv)
    print(f"bf16, (T, D, F, E, K) = {options.shape}, compiled for {options.target}; nothing is run.\n")
    print(table(options.shape, options.target))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
