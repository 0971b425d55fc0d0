"""Argument checks. They look at shapes, dtypes and devices only, so they run the same eager and traced."""

import sys

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ep_ops.meta import sizes
from ep_ops.meta.operands import LoRA

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def tensor(name: str, value: object, dims: str) -> None:
    """``value`` is a tensor with one dimension for each comma-separated name in ``dims``."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor of shape [{dims}], but it is a {type(value).__name__}.")
    if value.dim() != dims.count(",") + 1:
        raise ValueError(f"{name} must have shape [{dims}], but it has {value.dim()} dimensions.")


def floating(name: str, value: Tensor, dims: str) -> None:
    """As :func:`tensor`, in a dtype that the kernels compute in."""
    tensor(name, value, dims)
    float_dtype(name, value.dtype)


def float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise ValueError(f"{name} has dtype {dtype}; use bfloat16, float16, float32 or float64.")


def fp8_result_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"{name} is {dtype}, but FP8 GEMMs sum in fp32. Use bfloat16, float16 or float32.")


def integral(name: str, value: Tensor, dims: str) -> None:
    """As :func:`tensor`, in an integer dtype."""
    tensor(name, value, dims)
    if value.dtype.is_floating_point or value.dtype.is_complex or value.dtype == torch.bool:
        raise ValueError(f"{name} has dtype {value.dtype}; use an integer dtype.")


def integer(name: str, value: int, low: int, high: int) -> None:
    """``value`` is an int in ``[low, high]``."""
    if not is_dynamo_compiling() and type(value) is int and low <= value <= high:
        return
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, but it is a {type(value).__name__}.")
    # A guard on a number of rows would narrow the range of an exported program's dynamic sizes, which export refuses.
    is_true = statically_known_true if high == sizes.MAX_ROWS else guard_or_false
    if guard_or_false(value < low) or is_true(value > high):
        raise ValueError(f"{name} is {value}; it must be between {low} and {high}.")


def size(name: str, got: int, what: str, expected: int, source: str) -> None:
    """``name`` has ``expected`` of ``what``, which ``source`` dictates. Sizes may depend on the routing."""
    # Plain ints cost a fraction of the symbolic checks. To Dynamo, a symbol is an int too.
    if not is_dynamo_compiling() and type(got) is int and type(expected) is int and got == expected:
        return
    if guard_or_false(got != expected):
        raise ValueError(f"{name} has {got} {what}, but {source} {expected}.")
    torch._check(got == expected)


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device}, but {other_name} is on {other.device}. Move them together.")


def multiplies(name: str, value: Tensor, other_name: str, other: Tensor, converted: bool) -> None:
    """The weight ``value`` can multiply ``other``. If the op quantizes or rounds it, it may have any dtype."""
    same_device(name, value, other_name, other)
    if not converted and value.dtype != other.dtype:
        raise ValueError(
            f"{name} has dtype {value.dtype}, but {other_name} has {other.dtype}. Cast one, or use torch.autocast."
        )


def dense(name: str, buffer: Tensor) -> None:
    if not (buffer.is_contiguous() or buffer.mT.is_contiguous()):
        raise ValueError(f"{name} has strides {buffer.stride()}; it or its transpose must be contiguous.")


def gradient_buffer(name: str, buffer: Tensor, weight: Tensor) -> None:
    """Backward can add the gradient of ``weight`` to ``buffer``."""
    tensor(name, buffer, "e, out, in")
    same_device(name, buffer, "its weight", weight)
    if buffer.shape != weight.shape:
        raise ValueError(f"{name} has shape {tuple(buffer.shape)}, but its weight has {tuple(weight.shape)}.")
    if buffer.dtype not in (torch.float32, weight.dtype):
        raise ValueError(f"{name} has dtype {buffer.dtype}; use float32, or its weight's {weight.dtype}.")
    if buffer.requires_grad:
        raise ValueError(f"{name} requires a gradient, but backward writes to it. Pass a detached tensor.")
    dense(name, buffer)


def padded_rows(name: str, routes: int, groups: int, align: int, pad_empty: bool) -> int:
    """The rows that ``name`` needs once its groups are padded, if that is within the limit."""
    rows = sizes.max_rows(routes, groups, align, pad_empty)
    row_count(f"With its padding, {name}", rows)
    return rows


def row_count(name: str, rows: int) -> None:
    if statically_known_true(rows > sizes.MAX_ROWS):
        raise ValueError(f"{name} needs {rows} rows, but the limit is {sizes.MAX_ROWS}. Split the batch.")


def routing(topk_ids: Tensor, num_experts: int, align: int) -> None:
    """The arguments of ``make_plan`` that do not involve other ranks."""
    integral("topk_ids", topk_ids, "T, K")
    integer("num_experts", num_experts, 1, sizes.MAX_EXPERTS)
    integer("align", align, 1, sizes.MAX_ALIGN)
    tokens, top_k = topk_ids.shape
    integer("top-k, the second dimension of topk_ids,", top_k, 0, sizes.MAX_TOP_K)
    row_count("topk_ids", tokens * top_k)


def capacity(capacity_factor: float | None, max_tokens: int | None, has_group: bool) -> None:
    """The arguments that select bounded mode."""
    if max_tokens is not None:
        integer("max_tokens", max_tokens, 0, sizes.MAX_ROWS)
    if capacity_factor is None:
        return
    if not has_group:
        raise ValueError("capacity_factor bounds what ranks send each other, so it needs a group.")
    if max_tokens is None:
        raise ValueError("capacity_factor needs max_tokens, the most tokens on any rank, to size its buffers.")
    if not 0 < capacity_factor <= sys.float_info.max:
        raise ValueError(f"capacity_factor is {capacity_factor}; it must be positive and finite, or None.")


def token_limit(tokens: int, max_tokens: int | None) -> None:
    """For a rank that exchanges no tokens. Those that do compare their reports, so that all raise together."""
    if max_tokens is None:
        return
    if guard_or_false(tokens > max_tokens):
        raise ValueError(
            f"topk_ids has {tokens} tokens, but max_tokens is {max_tokens}. Raise max_tokens, or split the batch."
        )
    torch._check(tokens <= max_tokens)


def levels(chunks: int, ranks_per_node: int | None, ranks: int | None = None) -> None:
    """The options that shape an exchange among ``ranks``, if those are known yet."""
    integer("chunks", chunks, 1, sizes.MAX_CHUNKS)
    if ranks_per_node is not None:
        integer("ranks_per_node", ranks_per_node, 1, sizes.MAX_EXPERTS)
        if ranks is not None and ranks % ranks_per_node != 0:
            raise ValueError(f"ranks_per_node is {ranks_per_node}, which does not divide the group's {ranks} ranks.")


def layer_number(layer: int | Tensor | None) -> None:
    if isinstance(layer, Tensor):
        if layer.dim() != 0 or layer.is_floating_point():
            raise ValueError(f"layer is a {layer.dtype} tensor of shape {list(layer.shape)}; it must be one integer.")
    elif layer is not None:
        integer("layer", layer, 0, 2**62)


def even_experts(num_experts: int, ranks: int) -> None:
    if num_experts % ranks != 0:
        raise ValueError(f"num_experts is {num_experts}, which does not divide evenly over {ranks} ranks.")


def groups(name: str, rows: Tensor, offsets: Tensor) -> None:
    """``offsets`` can describe groups of ``rows``."""
    integral("offsets", offsets, "e")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"offsets has dtype {offsets.dtype}; use int32 or int64.")
    same_device("offsets", offsets, name, rows)
    integer("the length of offsets", offsets.shape[0], 0, sizes.MAX_EXPERTS)
    row_count(name, rows.shape[0])


def bias(name: str, value: Tensor | None, weight_name: str, weight: Tensor, width: int) -> None:
    """``value`` is None, or ``[e, width]`` to go with ``weight``."""
    if value is not None:
        floating(name, value, "e, out")
        same_device(name, value, weight_name, weight)
        size(name, value.shape[0], "experts", weight.shape[0], f"{weight_name} has")
        size(name, value.shape[1], "columns", width, f"the output width of {weight_name} is")


def grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, bias_: Tensor | None, converted: bool) -> None:
    floating("rows", rows, "R, in")
    floating("weight", weight, "e, in, out")
    multiplies("weight", weight, "rows", rows, converted)
    groups("rows", rows, offsets)
    experts, depth, width = weight.shape
    size("weight", experts, "experts", offsets.shape[0], "the length of offsets is")
    size("weight [e, in, out]", depth, "input features", rows.shape[1], "the width of rows is")
    bias("bias", bias_, "weight", weight, width)


def local_experts(name: str, weight: Tensor, experts: int, ranks: int) -> None:
    """``weight`` holds this rank's experts and no others."""
    if weight.shape[0] == experts:
        return
    if ranks == 1:
        raise ValueError(f"{name} has {weight.shape[0]} experts, but the plan was made with num_experts={experts}.")
    raise ValueError(
        f"{name} has {weight.shape[0]} experts, but this rank holds {experts} "
        f"(num_experts={experts * ranks} over {ranks} ranks). Pass the local shard."
    )


def expert_weights(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    gated: bool | None,
    converted: tuple[bool, bool],
) -> None:
    """The weights of ``fused_moe``. ``gated`` is None for a callable, whose output width is not known yet."""
    floating("w_in", w_in, "e, 2F, D")
    floating("w_out", w_out, "e, D, F")
    multiplies("w_in", w_in, "x", x, converted[0])
    multiplies("w_out", w_out, "x", x, converted[1])
    (experts, wide, in_width), (out_experts, out_width, hidden), width = w_in.shape, w_out.shape, x.shape[1]
    size("w_in [e, 2F, D]", in_width, "input features", width, "the width of x is")
    size("w_out", out_experts, "experts", experts, "w_in has")
    size("w_out [e, D, F]", out_width, "output features", width, "the width of x is")
    if gated is not None:
        source = "a gated activation needs twice w_out's F," if gated else "an ungated activation needs w_out's F,"
        size("w_in", wide, "output features", hidden * (2 if gated else 1), source)
    bias("b_in", b_in, "w_in", w_in, wide)
    bias("b_out", b_out, "w_out", w_out, out_width)


def lora(given: object) -> None:
    """What can be asked of a ``lora`` argument before its factors are unwrapped."""
    if not isinstance(given, LoRA):
        raise TypeError(f"lora must be an ep_ops.LoRA or None, but it is a {type(given).__name__}.")
    for side, a, b in (("in", given.a_in, given.b_in), ("out", given.a_out, given.b_out)):
        if (a is None) != (b is None):
            raise ValueError(f"lora has only one of a_{side} and b_{side}. Give both, or None for both.")
    if isinstance(given.scale, bool) or not isinstance(given.scale, (int, float, torch.SymFloat)):
        raise TypeError(f"lora.scale must be a number, but it is a {type(given.scale).__name__}.")
    if not -sys.float_info.max <= given.scale <= sys.float_info.max:
        raise ValueError(f"lora.scale is {given.scale}; it must be finite.")


def factors(side: str, a: Tensor | None, b: Tensor | None, weight: Tensor, x: Tensor) -> None:
    """A pair of LoRA's factors fits ``weight [e, out, in]``."""
    if a is None or b is None:
        return
    first, second, source = f"lora.a_{side}", f"lora.b_{side}", f"w_{side} has"
    for name, factor, dims in ((first, a, "e, r, in"), (second, b, "e, out, r")):
        floating(name, factor, dims)
        multiplies(name, factor, "x", x, False)
        size(name, factor.shape[0], "experts", weight.shape[0], source)
    size(f"{first} [e, r, in]", a.shape[2], "input features", weight.shape[2], source)
    size(f"{second} [e, out, r]", b.shape[1], "output features", weight.shape[1], source)
    size(f"{second} [e, out, r]", b.shape[2], "as its rank", a.shape[1], f"{first} has")


class BadId(ValueError):
    """An expert id is out of range."""


def bad_id_message(num_experts: int, name: str = "topk_ids") -> str:
    return f"{name} holds an id that is neither -1 nor in [0, {num_experts})"


BAD_OFFSETS_MESSAGE = "offsets must not be negative, decrease, or pass the last row"
