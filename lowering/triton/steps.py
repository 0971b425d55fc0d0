"""The layer's steps as Triton launches. Gathers and activations ride inside the GEMMs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.layer import GemmOperands, Steps, Update, row_major
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton import rows, tuning, wgrad
from ep_ops.lowering.triton.activation import activation_options, is_brief
from ep_ops.lowering.triton.gemm import Epilogue, Gather, grouped_gemm
from ep_ops.lowering.triton.launch import above, at_most
from ep_ops.lowering.triton.packed import operand_dtype
from ep_ops.lowering.triton.schedule import Schedule, make_schedule
from ep_ops.lowering.triton.tiles import FEW_ROWS, Site, Tile, busy_groups, row_class
from ep_ops.meta import packing
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows
from ep_ops.meta.sizes import cdiv, static


class Batch(NamedTuple):
    """A class of row counts, which has tiles of its own."""

    height: int
    groups: int  # see ``Site.groups``
    active: int  # 1, or a symbol that is 1 for the counts of this class and 0 for others
    most_rows: int  # when it is active


def site_of(kind: str, b: Tensor, batch: Batch, routes: Routes | None) -> Site:
    _, depth, width = map(static, b.shape)
    return Site(kind, b.dtype, batch.height, width, depth, "" if routes is None else "left", batch.groups)


def _plain_site(
    a: Tensor, b: Operand, batch: Batch, routes: Routes | None, bias: Tensor | None, epilogue: Epilogue
) -> Site:
    site = site_of(epilogue.kind, b.tensor, batch, routes)._replace(dtype=a.dtype, updated=epilogue.update is not None)
    if b.format is not None and b.data is not None:
        turned = packing.is_turned(b.data.mT.stride(), b.format.transposed())
        site = site._replace(dtype=operand_dtype(a.dtype), packed=b.format.element + " turned" * turned)
    if epilogue.activation is None:
        return site
    c = activation_options(epilogue.activation, site.kind == "differentiate")
    return site._replace(heavy=bias is not None or c["GATE"] == "interleaved", long=not is_brief(c["ACTIVATION"]))


def gather_of(routes: Routes | None) -> Gather | None:
    return None if routes is None else Gather(routes.route_of_row.contiguous(), static(routes.row_of_route.shape[1]))


def captured_of(layer: Layer) -> Tensor | None:
    return None if layer.captured is None else layer.captured.contiguous()


class Scheduled(Steps):
    gather_sum_into = staticmethod(rows.sum_rows)
    group_sum = staticmethod(wgrad.group_sum)

    def __init__(self, offsets: Tensor, rows: int, *, check: bool, forward_only: bool = False) -> None:
        super().__init__(offsets, rows, check=check, forward_only=forward_only)
        self.groups, self.gpu = static(offsets.shape[0]), target_of(offsets.device)
        self._schedules: dict[tuple[int, str], Schedule] = {}

    def schedule(self, height: int, active: int = 1) -> Schedule:
        """All the launches with one height of tile share a schedule."""
        key = height, str(active)
        if key not in self._schedules:
            self._schedules[key] = make_schedule(self.offsets, self.rows, height, check=self.check, active=active)
        return self._schedules[key]

    def batches(self, dtype: torch.dtype) -> list[Batch]:
        """The class of the rows. In inference, a symbolic number of them gets two, and one of those launches."""
        height = row_class(dtype, self.rows, self.groups)
        if not self.forward_only or height == FEW_ROWS or torch.are_deterministic_algorithms_enabled():
            return [Batch(height, busy_groups(height, self.rows, self.groups), 1, self.rows)]
        limit = (FEW_ROWS + 1) * self.groups - 1
        few = at_most(self.rows, limit)
        if isinstance(few, int):
            return [Batch(height, 0, 1, self.rows)]
        return [Batch(height, 0, above(self.rows, limit), self.rows), Batch(FEW_ROWS, 1, few, limit)]


class PlainSteps(Scheduled):
    def _launch(
        self,
        a: Tensor,
        b: Operand,
        bias: Tensor | None,
        out: Tensor,
        routes: Routes | None,
        epilogue: Epilogue,
        zero_tail: bool,
    ) -> Tensor:
        a, gathered = row_major(a), gather_of(routes)

        def run(active: int, tile: Tile) -> None:
            grouped_gemm(a, b, bias, out, self.schedule(tile.m, active), tile, gathered, epilogue, zero_tail, active)

        for batch in self.batches(a.dtype):
            site = _plain_site(a, b, batch, routes, bias, epilogue)
            tuning.with_tile(self.gpu, site, functools.partial(run, batch.active))
        return out

    def gemm(
        self, a: Any, b: Operand, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        return self._launch(a.tensor, b, bias, out, routes, Epilogue(), zero_tail)

    def narrow(self, a: Tensor, factor: Tensor, scale: Tensor | float, routes: Routes | None) -> Tensor:
        out = a.new_empty(self.rows, factor.shape[2])
        return self._launch(a, Operand(factor), None, out, routes, Epilogue(times=scale), False)

    def linear(
        self,
        a: Any,
        b: Operand,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        routes: Routes | None = None,
        update: Update | None = None,
    ) -> Tensor:
        out = a.tensor.new_empty((self.rows, b.tensor.shape[2]), dtype=dtype)
        return self._launch(a.tensor, b, bias, out, routes, Epilogue(update=update), False)

    def columnwise(self, a: Operand, routes: Routes | None) -> wgrad.Side:
        return wgrad.Side(row_major(a.tensor), gather_of(routes))

    def save_columnwise(self, columns: wgrad.Side, width: int, fmt: Format | None) -> SavedRows:
        return SavedRows(columns.values)

    def load_columnwise(self, rows: SavedRows) -> wgrad.Side:
        return wgrad.Side(row_major(rows.values))

    def weight_gradient(self, a: wgrad.Side, b: wgrad.Side, out: Tensor, transposed: bool) -> Tensor:
        return wgrad.weight_gradient(*((b, a) if transposed else (a, b)), self.offsets, self.rows, out)

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Operand:
        x, w_in = layer.x.tensor, layer.w_in.transposed()
        hidden = x.new_empty(self.rows, layer.w_out.tensor.shape[2])
        epilogue = Epilogue("activate", layer.activation, pre, captured=captured_of(layer), update=update)
        return Operand(self._launch(x, w_in, layer.b_in, hidden, layer.routes, epilogue, pre is not None))

    def activate_backward(
        self,
        layer: Layer,
        dy: Operand,
        pre: Tensor,
        needs: Needs,
        d_captured: Tensor | None,
        update: Update | None = None,
    ) -> tuple[GemmOperands, Callable[[], GemmOperands]]:
        grad, w_out = dy.tensor, layer.w_out.tensor
        hidden = grad.new_empty(self.rows, w_out.shape[2]) if needs.weighted_hidden() else None
        d_pre = grad.new_empty(self.rows, layer.w_in.tensor.shape[1])
        given = ("differentiate", layer.activation, pre.contiguous(), layer.topk_weights.contiguous(), hidden)
        epilogue = Epilogue(*given, captured=captured_of(layer), update=update)

        def run(tile: Tile) -> Tensor | None:
            schedule, tiles = self.schedule(tile.m), cdiv(static(w_out.shape[2]), tile.n)
            dots = grad.new_empty((self.rows, tiles), dtype=torch.float32) if needs.topk_weights else None
            parts = None if d_captured is None else schedule.partial_sums(d_captured)
            own = epilogue._replace(dots=dots, d_captured=parts)
            grouped_gemm(grad, layer.w_out, None, d_pre, schedule, tile, gather_of(layer.routes), own, False)
            if d_captured is not None and parts is not None:
                d_captured.copy_(parts.sum(0))
            return dots

        (batch,) = self.batches(grad.dtype)
        dots = tuning.with_tile(self.gpu, _plain_site(grad, layer.w_out, batch, layer.routes, None, epilogue), run)
        weighted = (
            GemmOperands(None, None, dots)
            if hidden is None
            else GemmOperands(Operand(hidden), wgrad.Side(hidden), dots)
        )
        return weighted, lambda: GemmOperands(Operand(d_pre), wgrad.Side(d_pre), d_pre)

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        if layer.b_out is not None:
            column = Operand(layer.b_out.to(dy.dtype)[:, :, None])
            dots = dots + self.linear(Operand(dy), column, dots.dtype, None, layer.routes)
        out, routes = layer.topk_weights.new_empty(layer.topk_weights.shape), layer.topk_weights.numel()
        per_route = rows.sum_rows(dots, None, layer.routes.row_of_route.reshape(routes, 1), out.new_empty(routes, 1))
        return out.copy_(per_route.view(out.shape))

    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        out = dy.new_empty((self.groups, dy.shape[1]), dtype=dtype)
        return wgrad.sum_groups(dy, self.offsets, out, gather_of(layer.routes), layer.topk_weights.contiguous())
