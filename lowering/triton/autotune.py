"""Under ``mode="max-autotune"``: times an op's candidates on made-up inputs, and remembers the winners on disk."""

import hashlib
import itertools
import json
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering import target
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.launch import Arguments
from ep_ops.lowering.triton.routing.sort import sort_routes
from ep_ops.lowering.triton.tiles import is_aligned, weight_layout
from ep_ops.lowering.values import assert_on_device
from ep_ops.meta import checks, formats, packing
from ep_ops.meta.fakes import column_form
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Needs

Launcher = Callable[..., object]  # of an op's flat arguments

_TUNED = (
    *("grouped_mm", "grouped_wgrad", "gather_mm", "combine_mm", "gather_wgrad"),
    *("moe_forward", "moe_backward", "moe_backward_rows", "moe_backward_weight"),
)
_BY_TOKEN = ("x", "dy", "tokens", "weights", "topk_weights", "row_of_route")
_BY_ROW = ("route_of_row", "rows", "a", "b", "pre")
_ROWS_PER_GROUP = 512  # where the number of rows is symbolic


class _Spec(NamedTuple):
    """What a made-up tensor must be like."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool


def timer_for(device: torch.device) -> tuning.Timer | None:
    """What times launches on ``device``, if anything may."""

    def timer(runs: Sequence[tuning.Run]) -> list[float]:
        with torch.cuda.device(device):
            return tuning.gpu_timer(runs)

    return timer if tuning.can_time(device) else None


def fastest_form(op: compat.Op, launcher: Launcher, fakes: Sequence[object], folder: pathlib.Path) -> Launcher:
    """What to trace for ``op``: ``launcher`` with its fastest tiles, or torch's own GEMM if that is faster still."""
    name = compat.op_name(op)
    args = {argument.name: fake for argument, fake in zip(compat.schema_arguments(op), fakes, strict=False)}
    tensors = {argument: fake for argument, fake in args.items() if isinstance(fake, Tensor)}
    device = next(iter(tensors.values())).device
    timer = timer_for(device)
    if name not in _TUNED or timer is None:
        return launcher
    specs = _specs(tensors, (*_BY_TOKEN, "rows") if name == "gather_mm" else _BY_TOKEN)
    if specs is None:
        return launcher
    if name == "moe_backward_weight" and args.get("rows_format"):
        specs |= _columnwise_specs(specs, str(args["rows_format"]))
    inputs = args | specs
    with_torch = name == "grouped_mm" and not args.get("weight_format") and args["bias"] is None
    with_torch = with_torch and _suits_torch(tensors["rows"], tensors["weight"], args["out_dtype"])
    key = repr((name, inputs, with_torch, target.target_of(device), torch.__version__, triton.__version__))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    result = _recall(path)
    if result is None:
        with compat.outside_tracing(), torch.no_grad():
            result = _compete(op, launcher, inputs, device, timer, with_torch)
        _remember(path, *result)
    winners, torch_wins = result
    return torch_grouped_mm if torch_wins else tuning.using(winners)(launcher)


def _compete(
    op: compat.Op, launcher: Launcher, inputs: Arguments, device: torch.device, timer: tuning.Timer, with_torch: bool
) -> tuple[tuning.Table, bool]:
    """Each GEMM's fastest configuration, and whether torch's own GEMM beats that."""
    seeds = itertools.count()

    def is_right(kernel: Launcher = launcher) -> bool:
        args = _examples(inputs, device, next(seeds))
        got, want = kernel(*args.values()), op(*(args | {"backend": "reference"}).values())
        # The saved rows that this op returns after its gradients have unwritten parts.
        compared = len(Needs._fields) if compat.op_name(op) == "moe_backward_rows" else None
        return tuning.agree(compat.pytree.tree_leaves(got)[:compared], compat.pytree.tree_leaves(want)[:compared])

    args = _examples(inputs, device, next(seeds)).values()
    winners = tuning.fastest(tuning.sweep(lambda: launcher(*args), timer), is_right)
    if not with_torch:
        return winners, False
    tuned = tuning.using(winners)(launcher)
    torchs: Launcher = torch_grouped_mm
    torch_ms, tuned_ms = timer([lambda: torchs(*args), lambda: tuned(*args)])
    return winners, torch_ms < tuned_ms and is_right(torchs)


def _recall(path: pathlib.Path) -> tuple[tuning.Table, bool] | None:
    try:
        stored = json.loads(path.read_text())
        return tuning.decode(stored["tiles"]), bool(stored["torch"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # absent or damaged: time again
        return None


def _remember(path: pathlib.Path, winners: tuning.Table, torch_wins: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")  # ranks share the folder, and must never read half a file
    partial.write_text(json.dumps({"tiles": tuning.encode(winners), "torch": torch_wins}))
    partial.replace(path)


def _specs(tensors: dict[str, Tensor], by_token: Sequence[str]) -> dict[str, _Spec] | None:
    """A description of each tensor, with a guess for each symbolic length. None if there is nothing to time."""
    groups = int(tensors["offsets"].shape[0])
    top_k = int(tensors["row_of_route"].shape[1]) if "row_of_route" in tensors else 1
    tokens, rows = -(-groups * _ROWS_PER_GROUP // max(top_k, 1)), groups * _ROWS_PER_GROUP
    specs = {}
    for name, tensor in tensors.items():
        operand, (length, *widths) = name.removesuffix("_data").removesuffix("_scale"), tensor.shape
        guess = tokens if operand in by_token else rows if operand in _BY_ROW else groups
        shape = (int(length) if is_concrete_int(length) else guess, *map(int, widths))
        if 0 in shape:
            return None
        transposed = len(shape) == 3 and is_concrete_int(tensor.stride(1)) and tensor.stride(1) == 1
        specs[name] = _Spec(shape, tensor.dtype, transposed)
    return specs


def _columnwise_specs(specs: dict[str, _Spec], fmt: str) -> dict[str, _Spec]:
    """Those of ``rows`` as a columnwise FP8 operand, whose first dimension counts tiles and not rows."""
    offsets, rows = torch.empty(specs["offsets"].shape, device="meta"), specs["route_of_row"].shape[0]
    data, scale = column_form(offsets, rows, specs["rows"].shape[1], formats.decode(fmt))
    return {name: _Spec(tuple(t.shape), t.dtype, False) for name, t in (("rows", data), ("rows_scale", scale))}


def _values(name: str, spec: _Spec, generator: torch.Generator, fmt: Format | None) -> Tensor:
    """Random values, since a GPU's clock depends on the bits that it moves. A weight keeps its GEMM's results near 1.

    ``fmt`` is the format of the operand that ``name`` is a part of.
    """
    shape = (spec.shape[0], spec.shape[2], spec.shape[1]) if spec.transposed else spec.shape
    values = torch.empty(shape, dtype=spec.dtype, device=generator.device)
    if name.endswith("_zero_point"):
        values.random_(-2, 3, generator=generator)
    elif name.endswith("_expert_scale"):
        values.fill_(1)
    elif name.endswith("_scale") and spec.dtype == torch.uint8:  # about 2**-6, in e8m0 or in e4m3
        values.random_(*((120, 123) if fmt and fmt.pow2 else (4, 16)), generator=generator)
    elif spec.dtype == torch.uint8:  # in every FP8 format, these are numbers of either sign, and under 2 in size
        values.random_(0x61, 0x80, generator=generator)
        values = (values >> 1) | (values << 7)
    elif name.endswith("_scale"):
        element = packing.ELEMENTS.get(fmt.element) if fmt else None
        has_large_levels = element is not None and max(element.levels, default=0) > 16
        values.random_(0, 3, generator=generator).sub_(1 if len(shape) < 3 else 13 if has_large_levels else 7).exp2_()
    elif name == "captured":  # an activation may divide by these
        values.uniform_(0.5, 1.5, generator=generator)
    else:
        values.normal_(0, max(shape[1:]) ** -0.5 if len(shape) == 3 else 1, generator=generator)
    return values.mT if spec.transposed else values


def _examples(inputs: Arguments, device: torch.device, seed: int) -> Arguments:
    """``inputs``, with a tensor in place of each spec, under an even routing. The user's seed is left alone."""
    generator = torch.Generator(device).manual_seed(seed)
    args, specs = dict(inputs), {name: spec for name, spec in inputs.items() if isinstance(spec, _Spec)}
    for name, spec in specs.items():
        if spec.dtype.is_floating_point or spec.dtype.itemsize == 1:
            fmt = args.get(f"{name.removesuffix('_scale')}_format")
            args[name] = _values(name, spec, generator, formats.decode(str(fmt)) if fmt else None)
    groups = specs["offsets"].shape[0]
    rows = next(specs[name].shape[0] for name in _BY_ROW if name in specs)
    if "row_of_route" in specs:
        ids = torch.randint(groups, specs["row_of_route"].shape, device=device, generator=generator)
        ids.view(-1)[rows:] = -1  # across ranks, most of a received token's routes lead elsewhere
        layout = sort_routes(ids, groups, 1, False, rows)
        args.update(zip(("counts", "offsets", "row_of_route", "route_of_row"), layout, strict=True))
    else:
        args["offsets"] = (torch.arange(1, groups + 1, device=device) * rows // groups).to(specs["offsets"].dtype)
    return args


def _suits_torch(rows: Tensor, weight: Tensor, out_dtype: object) -> bool:
    """Whether ``F.grouped_mm`` has a real kernel for this. Elsewhere it refuses, or reads the offsets on the host."""
    groups, depth, width = map(int, weight.shape)
    return (
        target.target_of(rows.device).capability in (90, 100)
        and rows.dtype == out_dtype == torch.bfloat16
        and groups < 1024
        and depth % 8 == width % 8 == 0
        and weight_layout(weight, paired=False) != "none"
        and is_aligned(rows)
        and statically_known_true(rows.stride(1) == 1)
    )


def torch_grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, *unused: object) -> Tensor:
    """``F.grouped_mm``, which trusts its offsets and leaves the tail unwritten, made to keep ep_ops' promises."""
    ends = offsets.clamp(0, rows.shape[0]).cummax(0).values
    assert_on_device((ends == offsets).all(), checks.BAD_OFFSETS_MESSAGE)
    live = torch.arange(rows.shape[0], device=rows.device) < ends[-1]
    return torch.where(live[:, None], F.grouped_mm(rows, weight, offs=ends.int()), 0)
