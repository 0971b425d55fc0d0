"""The expert layer and the GEMM ops, written once over a backend's :class:`Steps`, for plain and quantized operands.

A plan gives each route, which is one token's choice of one expert, a row. The rows are grouped by expert, and each
product below takes the weights of the row's own expert. The forward pass is::

    pre    = x[token] @ w_in.T + b_in                                        # [R, 2F]
    hidden = activation(pre)                                                 # [R, F]
    y      = the sum over a token's rows of weight * (hidden @ w_out.T + b_out)

The backward pass keeps only ``x`` and ``pre``. It applies the routing weight on the narrow side of each GEMM, so it
needs neither the experts' results nor their gradient as ``[R, D]``::

    d_hidden = dy[token] @ w_out
    d_weight = <d_hidden, hidden> + <dy[token], b_out>
    d_w_out  = dy[token].T @ (weight * hidden)
    d_pre    = the activation's gradient at pre, from weight * d_hidden
    d_w_in   = d_pre.T @ x[token]
    dx       = the sum over a token's rows of d_pre @ w_in

LoRA adds a low-rank :class:`Update` to each product with a weight. A backend may take the experts a few at a time, in
waves, so that the matrices between the GEMMs never exist for all rows.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops.lowering.registry import Kernel, Test
from ep_ops.lowering.steps import Columnwise, Derivative, Product, Rowwise, Steps, Update, Wave, required, row_major
from ep_ops.meta import checks, fakes
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows

# The forward pass


def moe_forward(backend: type[Steps], layer: Layer, keep_pre: bool) -> tuple[Tensor, Tensor]:
    steps = backend.of_plan(layer.routes, forward_only=not keep_pre)
    pre = layer.x.tensor.new_empty((steps.rows, layer.w_in.tensor.shape[1]) if keep_pre else 0)
    for wave in steps.waves(layer, layer.w_out.tensor.shape[2], [pre]):
        make_y = _forward(wave, wave.own_rows(pre) if keep_pre else None)
    return make_y(), pre


def _forward(wave: Wave[Rowwise, Columnwise], pre: Tensor | None) -> Callable[[], Tensor]:
    steps, layer, lora = wave.steps, wave.layer, wave.layer.lora
    hidden = steps.activate(layer, pre, _update(wave, layer.x, lora.a_in, lora.b_in, layer.routes))
    update, dtype = _update(wave, hidden, lora.a_out, lora.b_out), layer.x.tensor.dtype
    product = Product(hidden, layer.w_out, None, layer.b_out, update, dtype)
    return steps.combine(product, dtype, layer.routes, layer.topk_weights, transposed=True)


def _update(
    wave: Wave[Rowwise, Columnwise],
    rows: Operand | Rowwise | None,
    a: Tensor | None,
    b: Tensor | None,
    routes: Routes | None = None,
    *,
    backward: bool = False,
) -> Update | None:
    """For a weight with LoRA's factors: ``scale * rows @ a.T @ b.T`` or, for a gradient, ``scale * rows @ b @ a``."""
    if a is None or b is None:
        return None
    assert isinstance(rows, Operand)
    first, second = (b, a) if backward else (a.mT, b.mT)
    return Update(wave.steps.narrow(rows.tensor, first, wave.layer.lora_scale(), routes), second)


# The backward pass

# The last wave gives these gradients whole. Of the others, each wave gives its own experts' part.
_OVER_ALL_EXPERTS = ("x", "topk_weights", "captured")


def moe_backward(
    backend: type[Steps], layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, transposed: list[bool]
) -> tuple[Tensor, ...]:
    dy, (in_transposed, out_transposed) = row_major(dy), transposed
    grads = {}
    if needs.w_in:
        grads["w_in"] = fakes.gradient(layer.w_in.tensor, in_transposed)
    if needs.w_out:
        grads["w_out"] = fakes.gradient(layer.w_out.tensor, out_transposed)

    def multiply(name: str, wave: Wave[Rowwise, Columnwise], rows: Columnwise) -> None:
        steps, routes, out = wave.steps, wave.layer.routes, wave.own_experts(grads[name])
        if name == "w_in":
            _weight_gradient(steps, rows, steps.columnwise(layer.x, routes), out, in_transposed)
        else:
            _weight_gradient(steps, steps.columnwise(Operand(dy, layer.grad_format), routes), rows, out, out_transposed)

    # For each row, the pass holds d_pre, hidden, and perhaps pre and the terms of the captured values' gradient.
    width = layer.w_in.tensor.shape[1] * (2 if pre is None else 1) + layer.w_out.tensor.shape[2]
    width += layer.captured.numel() if needs.captured and layer.captured is not None else 0
    for wave in backend.of_plan(layer.routes).waves(layer, width, [*grads.values()]):
        for name, part in _backward(wave, dy, wave.own_rows(pre), needs, multiply).items():
            if wave.experts is None or name in _OVER_ALL_EXPERTS:
                grads[name] = part
                continue
            if name not in grads:
                grads[name] = part.new_empty_strided((len(layer.w_in.tensor), *part.shape[1:]), part.stride())
            grads[name][wave.experts] = part
    names = Needs._fields[: len(layer.differentiable())]
    return tuple(grads[name] if name in grads else dy.new_empty(0) for name in names)


def _backward(
    wave: Wave[Rowwise, Columnwise],
    dy: Tensor,
    pre: Tensor | None,
    needs: Needs,
    for_weight: Callable[[str, Wave[Rowwise, Columnwise], Columnwise], None],
) -> dict[str, Tensor]:
    """All gradients but those of w_out and w_in. If one is needed, ``for_weight`` gets its name and its operand."""
    steps, layer, lora, routes = wave.steps, wave.layer, wave.layer.lora, wave.layer.routes
    grad, grads = Operand(dy, layer.grad_format), {}

    # What the forward pass did not save is computed again: LoRA's narrow rows always, and pre if it is None.
    x_update = _update(wave, layer.x, lora.a_in, lora.b_in, routes) if pre is None or needs.lora_b_in else None
    dy_update = _update(wave, grad, lora.a_out, lora.b_out, routes, backward=True)
    if pre is None:
        pre = steps.linear(Product(layer.x, layer.w_in.transposed(), routes, layer.b_in, x_update), dy.dtype)

    # Back through the second GEMM, and the gradients of what it multiplies.
    if needs.captured and layer.captured is not None:
        grads["captured"] = fakes.gradient(layer.captured, False)
    hidden, make_d_pre = steps.activate_backward(Derivative(layer, grad, pre, needs, grads.get("captured"), dy_update))
    if needs.topk_weights:
        grads["topk_weights"] = steps.routing_gradient(layer, dy, required(hidden.aux).sum(1, keepdim=True))
    if needs.w_out:
        for_weight("w_out", wave, required(hidden.columnwise))
    if needs.lora_a_out:
        grads["lora_a_out"] = _a_gradient(steps, lora.a_out, dy_update, hidden.columnwise)
    if needs.lora_b_out:
        hidden_update = _update(wave, hidden.rowwise, lora.a_out, lora.b_out)
        grads["lora_b_out"] = _b_gradient(steps, lora.b_out, hidden_update, steps.columnwise(grad, routes))
    del hidden

    # Back through the activation and the first GEMM.
    d_pre = make_d_pre()
    del make_d_pre  # it holds d_hidden
    if needs.w_in:
        for_weight("w_in", wave, required(d_pre.columnwise))
    d_pre_update = None
    if needs.x or needs.lora_a_in:
        d_pre_update = _update(wave, d_pre.rowwise, lora.a_in, lora.b_in, backward=True)
    if needs.lora_a_in:
        grads["lora_a_in"] = _a_gradient(steps, lora.a_in, d_pre_update, steps.columnwise(layer.x, routes))
    if needs.lora_b_in:
        grads["lora_b_in"] = _b_gradient(steps, lora.b_in, x_update, d_pre.columnwise)
    if needs.b_in and layer.b_in is not None:
        grads["b_in"] = steps.group_sum(required(d_pre.aux), routes.offsets, layer.b_in.dtype)
    if needs.b_out and layer.b_out is not None:
        grads["b_out"] = steps.weighted_group_sum(layer, dy, layer.b_out.dtype)
    if needs.x:
        product = Product(required(d_pre.rowwise), layer.w_in.for_backward(), update=d_pre_update, dtype=dy.dtype)
        grads["x"] = steps.combine(product, dy.dtype, routes, None)()
    return grads


def _weight_gradient(
    steps: Steps[Rowwise, Columnwise],
    a: Columnwise,
    b: Columnwise,
    out: Tensor,
    transposed: bool,
    add: float | None = None,
) -> Tensor:
    """``Steps.weight_gradient``, into an ``out`` whose transpose is contiguous if it is ``transposed``."""
    steps.weight_gradient(*((b, a, out.mT) if transposed else (a, b, out)), add)
    return out


def _a_gradient(
    steps: Steps[Rowwise, Columnwise], a: Tensor | None, of_gradient: Update | None, inputs: Columnwise | None
) -> Tensor:
    """The gradient of LoRA's first factor: ``(scale * d_outputs @ b).T @ inputs``."""
    narrow = steps.columnwise(Operand(required(of_gradient).narrow), None)
    return _weight_gradient(steps, narrow, required(inputs), fakes.gradient(required(a), False), False)


def _b_gradient(
    steps: Steps[Rowwise, Columnwise], b: Tensor | None, of_inputs: Update | None, d_outputs: Columnwise | None
) -> Tensor:
    """The gradient of LoRA's second factor, stored transposed: ``d_outputs.T @ (scale * inputs @ a.T)``."""
    narrow = steps.columnwise(Operand(required(of_inputs).narrow), None)
    return _weight_gradient(steps, required(d_outputs), narrow, fakes.gradient(required(b), True), True)


# The backward pass in two steps, so that the weights' gradients can run while that of the tokens travels


def moe_backward_rows(
    backend: type[Steps], layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, rows_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """The first step. It keeps the weights' operands for all rows, so waves would save little."""
    kept = {}

    def save(name: str, wave: Wave[Rowwise, Columnwise], rows: Columnwise) -> None:
        if name == "w_in":
            kept[name] = wave.steps.save_columnwise(rows, layer.w_in.tensor.shape[1], layer.grad_format)
        else:
            kept[name] = wave.steps.save_columnwise(rows, layer.w_out.tensor.shape[2], layer.x.format)

    grads = _backward(Wave(backend.of_plan(layer.routes), layer), row_major(dy), pre, needs, save)
    results = [grads.get(name) for name in Needs._fields]
    for rows in (kept.get("w_in"), kept.get("w_out")):
        assert rows is None or rows.format is not None or rows.values.dtype == rows_dtype
        results += (None, None) if rows is None else (rows.values, rows.scale)
    return tuple(dy.new_empty(0) if result is None else result for result in results)


def moe_backward_weight(
    backend: type[Steps],
    tokens: Operand,
    rows: SavedRows,
    routes: Routes,
    out_dtype: torch.dtype,
    rows_first: bool,
    transposed: bool,
) -> Tensor:
    """The second step, for one of the two weights."""
    steps = backend.of_plan(routes)
    out = fakes.moe_backward_weight(tokens, rows, routes, out_dtype, rows_first, transposed)
    return _weight_gradient(steps, *_sides(steps, tokens, rows, routes, rows_first), out, transposed)


def add_weight_gradient(
    backend: type[Steps], tokens: Operand, rows: SavedRows, routes: Routes, out: Tensor, scale: float, rows_first: bool
) -> None:
    """The second step, for a weight whose gradient accumulates in ``out``."""
    checks.dense("A buffer of grad_into", out)
    steps = backend.of_plan(routes)
    _weight_gradient(steps, *_sides(steps, tokens, rows, routes, rows_first), out, not out.is_contiguous(), scale)


def _sides(
    steps: Steps[Rowwise, Columnwise], tokens: Operand, rows: SavedRows, routes: Routes, rows_first: bool
) -> tuple[Columnwise, Columnwise]:
    """The left and right operands of the second step's GEMM."""
    by_token, by_row = steps.columnwise(tokens, routes), steps.load_columnwise(rows)
    return (by_row, by_token) if rows_first else (by_token, by_row)


# The GEMMs as ops of their own


def grouped_mm(
    backend: type[Steps], rows: Operand, weight: Operand, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    out = fakes.grouped_mm(rows, weight, offsets, bias, out_dtype)
    return backend(offsets, out.shape[0]).gemm(Product(rows, weight, None, bias), out, True)


def grouped_wgrad(backend: type[Steps], a: Operand, b: Operand, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    steps = backend(offsets, a.tensor.shape[0])
    left, right = steps.columnwise(a, None), steps.columnwise(b, None)
    return _weight_gradient(steps, left, right, fakes.grouped_wgrad(a, b, offsets, out_dtype), False)


def gather_mm(
    backend: type[Steps], rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype
) -> Tensor:
    out = fakes.gather_mm(rows, weight, bias, routes, out_dtype)
    return backend.of_plan(routes).gemm(Product(rows, weight, routes, bias), out, True)


def combine_mm(
    backend: type[Steps],
    rows: Operand,
    weight: Operand,
    bias: Tensor | None,
    routes: Routes,
    out_dtype: torch.dtype,
    topk_weights: Tensor | None,
) -> Tensor:
    return backend.of_plan(routes).combine(Product(rows, weight, None, bias), out_dtype, routes, topk_weights)()


def gather_wgrad(
    backend: type[Steps], tokens: Operand, rows: Operand, routes: Routes, out_dtype: torch.dtype, transposed: bool
) -> Tensor:
    steps, out = backend.of_plan(routes), fakes.gather_wgrad(tokens, rows, routes, out_dtype, transposed)
    return _weight_gradient(steps, steps.columnwise(tokens, routes), steps.columnwise(rows, None), out, transposed)


def kernels(backend: type[Steps], supports: tuple[Test, ...], *, inline: bool = False) -> list[Kernel]:
    """The ops above, on ``backend``'s steps."""
    gemms = (grouped_mm, grouped_wgrad, gather_mm, combine_mm, gather_wgrad)
    ops = (*gemms, moe_forward, moe_backward, moe_backward_rows, moe_backward_weight)
    # The last stays a call, because Inductor may hand an inlined kernel a copy of what it is to write to.
    adding = Kernel("add_weight_gradient", functools.partial(add_weight_gradient, backend), supports, capturable=inline)
    return [*(Kernel(op.__name__, functools.partial(op, backend), supports, inline) for op in ops), adding]
