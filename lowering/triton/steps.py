"""The layer's steps as Triton launches. Gathers ride inside the GEMMs, and for plain operands activations do too."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering import layer as algorithm
from ep_ops.lowering.layer import Forms, Steps, row_major
from ep_ops.lowering.quantized_steps import Quantized, QuantizedSteps, Source
from ep_ops.lowering.target import Method, method, target_of
from ep_ops.lowering.triton import fp8_gemm, fp8_quantize, fp8_rows, fp8_wgrad, rows, wgrad
from ep_ops.lowering.triton.gemm import Gather, grouped_gemm, tile_for
from ep_ops.lowering.triton.schedule import Schedule, make_schedule
from ep_ops.lowering.triton.tiles import row_tile
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes
from ep_ops.meta.sizes import cdiv, static


def _gather(routes: Routes | None) -> Gather | None:
    return None if routes is None else Gather(routes.route_of_row.contiguous(), static(routes.row_of_route.shape[1]))


def _captured(layer: Layer) -> Tensor | None:
    return None if layer.captured is None else layer.captured.contiguous()


class _Scheduled(Steps):
    gather_sum_into = staticmethod(rows.sum_rows)
    group_sum = staticmethod(wgrad.group_sum)

    def __init__(self, offsets: Tensor, rows: int, *, check: bool) -> None:
        super().__init__(offsets, rows, check=check)
        self.groups = static(offsets.shape[0])
        self._schedules: dict[int, Schedule] = {}

    def schedule(self, dtype: torch.dtype, height: int | None = None) -> Schedule:
        """All the launches with one height of tile share a schedule."""
        height = height or row_tile(dtype, self.rows, self.groups)
        if height not in self._schedules:
            self._schedules[height] = make_schedule(self.offsets, self.rows, height, check=self.check)
        return self._schedules[height]


class PlainSteps(_Scheduled):
    def _launch(self, a: Tensor, b: Tensor, out: Tensor, routes: Routes | None, **options: Any) -> Tensor:
        schedule = self.schedule(a.dtype)
        return grouped_gemm(row_major(a), b, schedule, out=out, gathered=_gather(routes), **options)

    def gemm(
        self, a: Any, b: Operand, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        return self._launch(a.tensor, b.tensor, out, routes, bias=bias, zero_tail=zero_tail)

    def columns(self, a: Operand, routes: Routes | None) -> wgrad.Side:
        return wgrad.Side(row_major(a.tensor), _gather(routes))

    def weight_gradient(self, a: wgrad.Side, b: wgrad.Side, out: Tensor, transposed: bool) -> Tensor:
        return wgrad.weight_gradient(*((b, a) if transposed else (a, b)), self.offsets, self.rows, out)

    def activate(self, layer: Layer, pre: Tensor | None) -> Operand:
        x, w_in = layer.x.tensor, layer.w_in.tensor.mT
        hidden = x.new_empty(self.rows, layer.w_out.tensor.shape[2])
        epilogue = {"epilogue": "activate", "activation": layer.activation, "captured": _captured(layer), "pre": pre}
        return Operand(
            self._launch(x, w_in, hidden, layer.routes, bias=layer.b_in, zero_tail=pre is not None, **epilogue)
        )

    def activate_backward(
        self, layer: Layer, dy: Operand, pre: Tensor, needs: Needs, d_captured: Tensor | None
    ) -> tuple[Forms, Callable[[], Forms]]:
        grad, w_out = dy.tensor, layer.w_out.tensor
        tiles = cdiv(static(w_out.shape[2]), tile_for(grad, w_out, self.schedule(grad.dtype), "differentiate").n)
        dots = grad.new_empty((self.rows, tiles), dtype=torch.float32) if needs.topk_weights else None
        hidden = grad.new_empty(self.rows, w_out.shape[2]) if needs.w_out else None
        parts = None if d_captured is None else self.schedule(grad.dtype).partial_sums(d_captured)
        d_pre = self._launch(
            *(grad, w_out, grad.new_empty(self.rows, layer.w_in.tensor.shape[1]), layer.routes),
            epilogue="differentiate",
            activation=layer.activation,
            captured=_captured(layer),
            pre=pre.contiguous(),
            topk_weights=layer.topk_weights.contiguous(),
            scaled_hidden=hidden,
            dots=dots,
            d_captured=parts,
        )
        if d_captured is not None and parts is not None:
            d_captured.copy_(parts.sum(0))
        weighted = Forms(None, None if hidden is None else wgrad.Side(hidden), dots)
        return weighted, lambda: Forms(Operand(d_pre), wgrad.Side(d_pre), d_pre)

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        if layer.b_out is not None:
            column = Operand(layer.b_out.to(dy.dtype)[:, :, None])
            dots = dots + self.linear(Operand(dy), column, dots.dtype, None, layer.routes)
        out, routes = layer.topk_weights.new_empty(layer.topk_weights.shape), layer.topk_weights.numel()
        per_route = rows.sum_rows(dots, None, layer.routes.row_of_route.reshape(routes, 1), out.new_empty(routes, 1))
        return out.copy_(per_route.view(out.shape))

    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        out = dy.new_empty((self.groups, dy.shape[1]), dtype=dtype)
        return wgrad.sum_groups(dy, self.offsets, out, _gather(layer.routes), layer.topk_weights.contiguous())


class Fp8Steps(_Scheduled, QuantizedSteps):
    gather = staticmethod(rows.gather)
    gather_sum = staticmethod(rows.gather_sum)
    combine_backward = staticmethod(rows.combine_backward)
    grouped_mm = staticmethod(functools.partial(algorithm.grouped_mm, PlainSteps))
    quantize = staticmethod(fp8_quantize.quantize)

    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        return fp8_quantize.quantize(weight, fmt, self.offsets.contiguous())

    def quantize_source(self, source: Source, fmt: Format, *, rows: bool, columns: bool, extra: bool) -> Forms:
        schedule = self.schedule(torch.uint8, fp8_rows.EDGE if columns else None)
        return fp8_rows.quantize_source(source, schedule, self.groups, fmt, rows, columns, extra)

    def quantized_gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        gpu = target_of(out.device)
        how = method(a.format, b.format, gpu)
        height = 128 if how is Method.SCALED else row_tile(torch.uint8, self.rows, self.groups)  # the scaled dot's rows
        if how is Method.NATIVE and gpu.capability == 90 and height >= 64 and b.data.stride(2) != 1:
            # Hopper's FP8 instructions cannot transpose. One copy of the bytes beats transposing them for every tile.
            b = b._replace(data=b.data.contiguous())
        return fp8_gemm.fp8_gemm(a, b, self.schedule(torch.uint8, height), bias, _gather(routes), out, zero_tail)

    def weight_gradient(self, a: Quantized, b: Quantized, out: Tensor, transposed: bool) -> Tensor:
        schedule = self.schedule(torch.uint8, fp8_rows.EDGE)
        return fp8_wgrad.fp8_weight_gradient(*((b, a) if transposed else (a, b)), self.offsets, schedule, out)
