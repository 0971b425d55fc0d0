"""Under ``mode="max-autotune"``: times an op's candidates on made-up inputs, and remembers the winners on disk."""

import dataclasses
import hashlib
import itertools
import json
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering import target
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.triton import timing, tuning
from ep_ops.lowering.triton.descriptors import is_aligned, weight_layout
from ep_ops.lowering.triton.sort import sort_routes
from ep_ops.lowering.values import assert_on_device
from ep_ops.meta import checks, formats
from ep_ops.meta.fakes import column_form
from ep_ops.meta.operands import Needs

Kernel = Callable[..., Any]

_TUNED = (
    *("grouped_mm", "grouped_wgrad", "gather_mm", "combine_mm", "gather_wgrad"),
    *("moe_forward", "moe_backward", "moe_backward_rows", "moe_backward_weight"),
)
_BY_TOKEN = ("x", "dy", "tokens", "weights", "topk_weights", "row_of_route")
_BY_ROW = ("route_of_row", "rows", "a", "b", "pre")
_ROWS_PER_GROUP = 512  # where the number of rows is symbolic


def timer_for(device: torch.device) -> timing.Timer | None:
    """What times launches on ``device``, if anything may."""
    if not tuning.can_time(device):
        return None

    def timer(runs: Sequence[timing.Run]) -> list[float]:
        with torch.cuda.device(device):
            return timing.gpu_timer(runs)

    return timer


def fastest_form(op: compat.Op, form: Kernel, fakes: Sequence[Any], folder: pathlib.Path) -> Kernel:
    """What to trace for ``op``: ``form`` with its best tiles, or torch's own GEMM if that is faster."""
    name, device = compat.op_name(op), fakes[0].device
    timer = timer_for(device)
    if name not in _TUNED or timer is None:
        return form
    args = {argument.name: fake for argument, fake in zip(compat.schema_arguments(op), fakes, strict=False)}
    specs = _specs(args, (*_BY_TOKEN, "rows") if name == "gather_mm" else _BY_TOKEN)
    if specs is None:
        return form
    if name == "moe_backward_weight" and args.get("rows_format"):
        specs |= _column_specs(specs)
    with_torch = name == "grouped_mm" and not args.get("weight_format")
    with_torch = with_torch and _suits_torch(args["rows"], args["weight"], args["bias"], args["out_dtype"])
    key = repr((name, specs, with_torch, target.target_of(device), torch.__version__, triton.__version__))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    result = _recall(path)
    if result is None:
        with compat.outside_tracing(), torch.no_grad():
            result = _compete(op, form, specs, device, timer, with_torch)
        _remember(path, *result)
    winners, torch_wins = result
    return torch_grouped_mm if torch_wins else _with_tiles(form, winners)


def _with_tiles(form: Kernel, winners: tuning.Table) -> Kernel:
    def tuned(*args: Any) -> Any:
        with tuning.using(winners):
            return form(*args)

    return tuned


def _compete(
    op: compat.Op, form: Kernel, specs: dict[str, Any], device: torch.device, timer: timing.Timer, with_torch: bool
) -> tuple[tuning.Table, bool]:
    seeds = itertools.count()

    def is_right(kernel: Kernel = form) -> bool:
        args = _examples(specs, device, next(seeds))
        got, want = kernel(*args.values()), op(*(args | {"backend": "reference"}).values())
        if compat.op_name(op) == "moe_backward_rows":  # the rows after the gradients have unwritten parts
            got, want = got[: len(Needs._fields)], want[: len(Needs._fields)]
        return tuning.agree(compat.pytree.tree_leaves(got), compat.pytree.tree_leaves(want))

    args = _examples(specs, device, next(seeds)).values()
    winners = tuning.fastest(tuning.sweep(lambda: form(*args), timer), is_right)
    if not with_torch:
        return winners, False
    tuned = _with_tiles(form, winners)
    torch_ms, tuned_ms = timer([lambda: torch_grouped_mm(*args), lambda: tuned(*args)])
    return winners, torch_ms < tuned_ms and is_right(torch_grouped_mm)


def _recall(path: pathlib.Path) -> tuple[tuning.Table, bool] | None:
    try:
        stored = json.loads(path.read_text())
        return tuning.decode(stored["tiles"]), bool(stored["torch"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # absent or damaged: time again
        return None


def _remember(path: pathlib.Path, winners: tuning.Table, torch_wins: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")  # ranks share the folder, and must never read half a file
    draft.write_text(json.dumps({"tiles": tuning.encode(winners), "torch": torch_wins}))
    draft.replace(path)


@dataclasses.dataclass(frozen=True)
class _Spec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool


def _specs(args: dict[str, Any], by_token: Sequence[str]) -> dict[str, Any] | None:
    """The arguments, with a plain description for each tensor. None if there is nothing to time."""
    groups = int(args["offsets"].shape[0])
    top_k = int(args["row_of_route"].shape[1]) if "row_of_route" in args else 1
    tokens, rows = -(-groups * _ROWS_PER_GROUP // max(top_k, 1)), groups * _ROWS_PER_GROUP
    specs = dict(args)
    for name, value in args.items():
        if isinstance(value, Tensor):
            operand = name.removesuffix("_data").removesuffix("_scale")
            guess = tokens if operand in by_token else rows if operand in _BY_ROW else groups
            shape = (int(value.shape[0]) if is_concrete_int(value.shape[0]) else guess, *map(int, value.shape[1:]))
            if 0 in shape:
                return None
            transposed = len(shape) == 3 and is_concrete_int(value.stride(1)) and value.stride(1) == 1
            specs[name] = _Spec(shape, value.dtype, transposed)
    return specs


def _column_specs(specs: dict[str, Any]) -> dict[str, _Spec]:
    """Of ``rows`` in the column form, whose first dimension counts tiles."""
    offsets, rows = torch.empty(specs["offsets"].shape, device="meta"), specs["route_of_row"].shape[0]
    data, scale = column_form(offsets, rows, specs["rows"].shape[1], formats.decode(specs["rows_format"]))
    return {name: _Spec(tuple(t.shape), t.dtype, False) for name, t in (("rows", data), ("rows_scale", scale))}


def _values(name: str, spec: _Spec, generator: torch.Generator, fmt: str) -> Tensor:
    """Random, since a GPU's clock depends on them. A weight keeps its GEMM's results near 1.

    ``fmt`` is the format of the operand that ``name`` is a part of.
    """
    shape = (spec.shape[0], spec.shape[2], spec.shape[1]) if spec.transposed else spec.shape
    values = torch.empty(shape, dtype=spec.dtype, device=generator.device)
    if name.endswith("_zero_point"):
        values.random_(-2, 3, generator=generator)
    elif name.endswith("_expert_scale"):
        values.fill_(1)
    elif name.endswith("_scale") and spec.dtype == torch.uint8:  # about 2**-6, in e8m0 or in e4m3
        values.random_(*((120, 123) if "pow2" in fmt else (4, 16)), generator=generator)
    elif spec.dtype == torch.uint8:  # in every FP8 format, these are numbers of either sign, and under 2 in size
        values.random_(0x61, 0x80, generator=generator)
        values = (values >> 1) | (values << 7)
    elif name.endswith("_scale"):
        values.random_(0, 3, generator=generator).sub_(1 if len(shape) < 3 else 13 if "int8" in fmt else 7).exp2_()
    elif name == "captured":  # an activation may divide by these
        values.uniform_(0.5, 1.5, generator=generator)
    else:
        values.normal_(0, max(shape[1:]) ** -0.5 if len(shape) == 3 else 1, generator=generator)
    return values.mT if spec.transposed else values


def _examples(specs: dict[str, Any], device: torch.device, seed: int) -> dict[str, Any]:
    """Arguments under an even routing. The user's seed is left alone."""
    generator = torch.Generator(device).manual_seed(seed)
    args = dict(specs)
    for name, spec in specs.items():
        if isinstance(spec, _Spec) and (spec.dtype.is_floating_point or spec.dtype.itemsize == 1):
            args[name] = _values(name, spec, generator, specs.get(f"{name.removesuffix('_scale')}_format", ""))
    groups = specs["offsets"].shape[0]
    rows = next(specs[name].shape[0] for name in _BY_ROW if specs.get(name) is not None)
    if "row_of_route" in specs:
        ids = torch.randint(groups, specs["row_of_route"].shape, device=device, generator=generator)
        ids.view(-1)[rows:] = -1  # across ranks, most of a received token's routes lead elsewhere
        layout = sort_routes(ids, groups, 1, False, rows)
        args.update(zip(("counts", "offsets", "row_of_route", "route_of_row"), layout, strict=True))
    else:
        args["offsets"] = (torch.arange(1, groups + 1, device=device) * rows // groups).to(specs["offsets"].dtype)
    return args


def _suits_torch(rows: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> bool:
    """Whether ``F.grouped_mm`` has a real kernel for this. Elsewhere it refuses, or reads the offsets on the host."""
    groups, depth, width = map(int, weight.shape)
    return (
        target.target_of(rows.device).capability in (90, 100)
        and bias is None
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
