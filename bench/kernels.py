"""``python -m bench.kernels``: each kernel's traffic, registers and occupancy, from its machine code. Needs no GPU.

``loop`` is the instructions that a warp issues in one step of the main loop. ``least`` counts each operand once, and
``requested`` every tile that a program loads or stores; L2 serves most repeats, so traffic to memory lies between the
two. ``registers`` are a thread's, and ``programs`` is how many fit on one multiprocessor.
"""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

import ep_ops
from bench.audit import Report, audit, operands_of
from bench.gpu_report.precompile import collect
from bench.workloads import ours
from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.triton.launch import logged
from ep_ops.meta.sizes import cdiv

DEFAULT_SHAPE = (32768, 4096, 1024, 128, 8)
_COLUMNS = ("kernel", "tile", "form", "loop", "least MiB", "requested MiB", "registers", "shared KiB", "programs")
_TECHNIQUES = {"TMA": "TMA A, TMA B", "A_TMA": "TMA A", "B_TMA": "TMA B", "OUT_TMA": "TMA out"}
_TECHNIQUES |= {"FLATTEN": "flat", "SPECIALIZE": "specialised", "PREFETCH": "prefetch"}


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.split(",")
    if len(sizes) != 5 or not all(size.isdigit() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not five positive integers T,D,F,E,K, as in 4096,1024,512,32,8")
    return tuple(map(int, sizes))


def layer_inputs(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, *, random: bool = True
) -> tuple[Tensor, ...]:
    """ids, x, topk_weights, w_in and w_out, under a uniform routing. Unless ``random``, no value is written."""
    tokens, dim, hidden, experts, top_k = shape
    shapes = ((tokens, dim), (tokens, top_k), (experts, 2 * hidden, dim), (experts, dim, hidden))
    floats = [torch.empty(each, dtype=dtype, device=device) for each in shapes]
    for tensor in floats if random else ():
        tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.dim() == 3 else 1)
    return torch.randint(experts, (tokens, top_k), device=device), *(tensor.requires_grad_() for tensor in floats)


def every_kernel(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> tuple[Tensor, Tensor]:
    plan = ep_ops.make_plan(ids, w_in.shape[0])
    return ep_ops.fused_moe(x, plan, weights, w_in, w_out), ep_ops.combine(ep_ops.dispatch(x, plan), plan, weights)


def traffic(report: Report) -> tuple[int, int] | None:
    """The least bytes that a launch can move, each operand once, and the bytes that its programs ask for.

    The groups are taken to be equal. Indices are left out, and so are the kernels that move nothing else, and FP8's.
    """
    operands, c = report.operands, report.constants
    size = {name: tensor.nbytes for name, tensor in operands.items() if tensor.is_floating_point()}
    asked = dict(size)
    if report.name == "grouped_gemm_kernel" and not c.get("METHOD"):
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


def least_bytes(operands: Mapping[str, Tensor]) -> int:
    """Each operand of a launch once."""
    return sum(tensor.nbytes for tensor in operands.values())


def cast_bytes(shape: Sequence[int], step: Callable[[Sequence[Tensor]], object]) -> int:
    """The least bytes of the launches of ``step`` that only cast, on an H100. It takes ``layer_inputs``."""
    with collect(KNOWN["sm_90"]), logged() as launches:
        step(layer_inputs(shape, torch.bfloat16, "cpu", random=False))
    casts = [each for each in launches if each.kernel.__name__ in ("fp8_quantize_kernel", "fp8_rows_kernel")]
    return sum(least_bytes(operands_of(each.kernel, each.args)) for each in casts)


def title(kernel: str, constants: Mapping[str, object]) -> str:
    c, name = constants, kernel.removesuffix("_kernel")
    sizes = " x ".join(str(c[size]) for size in "MNKCD" if size in c and (size != "K" or "N" in c))
    name = "fp8_gemm" if name == "grouped_gemm" and c.get("METHOD") else name
    return " ".join(str(word) for word in (name, c.get("EPILOGUE"), c.get("KIND"), sizes and f"({sizes})") if word)


def _cells(report: Report) -> tuple[object, ...]:
    c, moved = report.constants, traffic(report)
    name = title(report.name, c) + " weighted" * (report.name == "gather_sum_kernel" and "topk_weights" not in c)
    tile = " x ".join(str(c[edge]) for edge in ("BM", "BR", "BT", "BN", "BK", "BD") if edge in c)
    techniques = ", ".join(word for name, word in _TECHNIQUES.items() if c.get(name) not in (None, False, "none"))
    mebibytes = ("", "") if moved is None else (f"{size / 2**20:.0f}" for size in moved)
    usage = (report.registers, f"{report.shared_memory / 1024:.0f}", report.resident)
    return name, tile, techniques, len(report.main_loop) or "", *mebibytes, *usage


def table(shape: Sequence[int], target: str, fp8: str | None = None) -> str:
    """A Markdown table of the kernels of a training step: in FP8 the GEMMs, and otherwise all, with the row movers."""
    step = every_kernel if fp8 is None else functools.partial(ours, fp8=fp8)
    reports = audit(step, *layer_inputs(shape, torch.bfloat16, "meta"), target=target)
    shown = [report for report in reports if fp8 is None or report.constants.get("METHOD")]
    rows = [_COLUMNS, ("---",) * len(_COLUMNS), *map(_cells, shown)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("--target", choices=list(KNOWN), default="sm_90")
    parser.add_argument("--shape", type=parse_shape, default=DEFAULT_SHAPE, metavar="T,D,F,E,K")
    parser.add_argument("--fp8", choices=["rowwise", "blockwise", "mxfp8"])
    options = parser.parse_args(argv)
    print(
        f"{options.fp8 or 'bf16'}, (T, D, F, E, K) = {options.shape}, compiled for {options.target}; nothing is run.\n"
    )
    print(table(options.shape, options.target, options.fp8))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
