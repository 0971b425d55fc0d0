"""The layer's steps for quantized operands: what is quantized when, so that every backend rounds the same values."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.layer import Columnwise, Derivative, Derived, GemmOperands, Product, Steps, Update, required
from ep_ops.lowering.target import gpu_of, settled
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Operand, Routes, term_dtype
from ep_ops.meta.sizes import static


class Quantized(NamedTuple):
    """Bytes ``[..., outer, inner]``, their scales, and their format, with the element that this device uses."""

    data: Tensor
    scale: Tensor
    format: Format


class Source(NamedTuple):
    """A matrix ``[R, C]`` that is computed as it is quantized. With ``routes``, its padding rows are zeros.

    - ``"rows"``: ``values`` itself or, with ``routes``, each row's token.
    - ``"hidden"``: the activation of ``values``, times each row's routing weight if ``topk_weights`` are given.
    - ``"d_pre"``: the gradient of the pre-activation ``values``, from ``d_hidden`` times the routing weights.
      ``d_captured``, if given, gets the gradient of ``captured``.
    """

    kind: str
    values: Tensor | Quantized
    routes: Routes | None = None
    activation: str | None = None
    captured: Tensor | None = None
    topk_weights: Tensor | None = None
    d_hidden: Tensor | None = None
    d_captured: Tensor | None = None


class QuantizedSteps(Steps[Quantized, Columnwise]):
    """Steps that quantize each operand before they multiply it. A backend may fuse any of them into its GEMMs."""

    # The backend's own ops of these names.
    gather: Callable[[Tensor, Tensor, Tensor], Tensor]
    gather_sum: Callable[[Tensor, Tensor | None, Tensor, Tensor], Tensor]
    combine_backward: Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    grouped_mm: Callable[[Operand, Operand, Tensor, Tensor | None, torch.dtype], Tensor]
    quantize: Callable[[Tensor, Format], tuple[Tensor, Tensor]]

    @abc.abstractmethod
    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        """As ``quantize``, but the experts that have no rows are neither read nor written."""

    @abc.abstractmethod
    def quantize_source(
        self, source: Source, fmt: Format, *, rows: bool, columns: bool, aux: bool
    ) -> GemmOperands[Quantized, Columnwise]:
        """The rowwise operand, the columnwise one, or both. ``aux`` is as in ``Steps.activate_backward``.

        The columnwise operand is each group's transpose, quantized in ``fmt``.
        """

    @abc.abstractmethod
    def quantized_gemm(self, a: Quantized, b: Quantized, product: Product, out: Tensor, zero_tail: bool) -> Tensor:
        """As ``gemm``, with ``a`` and ``b [e, N, K]`` in the place of the product's own operands."""

    def gemm(self, product: Product[Quantized], out: Tensor, zero_tail: bool = False) -> Tensor:
        assert product.update is None
        a = product.a if isinstance(product.a, Quantized) else self._quantized(product.a)
        return self.quantized_gemm(a, self._quantized(product.b.transposed(), weight=True), product, out, zero_tail)

    def columnwise(self, a: Operand, routes: Routes | None) -> Columnwise:
        source = Source("rows", a.tensor if a.data is None else self._quantized(a), routes)
        return required(self._operands(source, a.format, columns=True).columnwise)

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Quantized:
        out = layer.x.tensor.new_empty(self.rows, layer.w_in.tensor.shape[1]) if pre is None else pre
        self.gemm(Product(layer.x, layer.w_in.transposed(), layer.routes, layer.b_in), out, pre is not None)
        hidden = Source("hidden", out, layer.routes, layer.activation, layer.captured)
        return required(self._operands(hidden, layer.x.format, rows=True).rowwise)

    def activate_backward(self, step: Derivative) -> Derived[Quantized, Columnwise]:
        product: Product[Quantized] = Product(step.dy, step.layer.w_out.for_backward(), step.layer.routes)
        return self.differentiate(step, self.linear(product, term_dtype(step.dy.tensor.dtype)))

    def differentiate(self, step: Derivative, d_hidden: Tensor) -> Derived[Quantized, Columnwise]:
        """The rest of ``activate_backward``."""
        layer, needs, fmt = step.layer, step.needs, step.dy.format
        hidden = Source(
            "hidden", step.pre, layer.routes, layer.activation, layer.captured, layer.topk_weights, d_hidden
        )
        d_pre = hidden._replace(kind="d_pre", d_captured=step.d_captured)
        return (
            self._operands(hidden, layer.x.format, columns=needs.w_out, aux=needs.topk_weights),
            lambda: self._operands(d_pre, fmt, rows=needs.x, columns=needs.w_in, aux=needs.b_in),
        )

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        row_of_route, route_of_row = layer.routes.row_of_route, layer.routes.route_of_row
        if layer.b_out is not None:
            rows, column = self.gather(dy, row_of_route, route_of_row), layer.b_out.to(dy.dtype)[:, :, None]
            dots = dots + self.grouped_mm(Operand(rows), Operand(column), self.offsets, None, torch.float32)
        tokens, top_k = row_of_route.shape[0], static(row_of_route.shape[1])
        per_route = self.gather_sum(dots, None, row_of_route.reshape(tokens * top_k, 1), route_of_row)
        return per_route.view(tokens, top_k).to(layer.topk_weights.dtype)

    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        rows, _ = self.combine_backward(
            dy, None, layer.topk_weights, layer.routes.row_of_route, layer.routes.route_of_row
        )
        return self.group_sum(rows, self.offsets, dtype)

    def _settled(self, fmt: Format | None) -> Format:
        return settled(required(fmt), gpu_of(self.offsets.device))

    def _quantized(self, operand: Operand, *, weight: bool = False) -> Quantized:
        fmt = self._settled(operand.format)
        if operand.data is None or operand.scale is None:
            return Quantized(*(self.quantize_weight if weight else self.quantize)(operand.tensor, fmt), fmt)
        return Quantized(operand.data, operand.scale, fmt)

    def _operands(
        self, source: Source, fmt: Format | None, *, rows: bool = False, columns: bool = False, aux: bool = False
    ) -> GemmOperands[Quantized, Columnwise]:
        if not (rows or columns or aux) and source.d_captured is None:
            return GemmOperands(None, None, None)
        return self.quantize_source(source, self._settled(fmt), rows=rows, columns=columns, aux=aux)
