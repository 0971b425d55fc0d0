"""What the backends' steps for quantized operands share, so that they round the same values."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.steps import Columnwise, Product, Steps, required
from ep_ops.lowering.target import gpu_of, settled
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Operand, Routes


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
    combine_backward: Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    quantize: Callable[[Tensor, Format], tuple[Tensor, Tensor]]

    @abc.abstractmethod
    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        """As ``quantize``, but the experts that have no rows are neither read nor written."""

    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        routes = layer.routes
        rows, _ = self.combine_backward(dy, None, layer.topk_weights, routes.row_of_route, routes.route_of_row)
        return self.group_sum(rows, self.offsets, dtype)

    def _settled(self, fmt: Format | None) -> Format:
        return settled(required(fmt), gpu_of(self.offsets.device))

    def _quantized(self, operand: Operand, *, weight: bool = False) -> Quantized:
        fmt = self._settled(operand.format)
        if operand.data is None or operand.scale is None:
            return Quantized(*(self.quantize_weight if weight else self.quantize)(operand.tensor, fmt), fmt)
        return Quantized(operand.data, operand.scale, fmt)

    def _sides(self, product: Product[Quantized]) -> tuple[Quantized, Quantized]:
        """The product's ``a``, and its ``b`` as ``[e, N, K]``."""
        assert product.update is None
        a = product.a if isinstance(product.a, Quantized) else self._quantized(product.a)
        return a, self._quantized(product.b.transposed(), weight=True)
