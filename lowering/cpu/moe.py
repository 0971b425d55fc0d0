"""The whole expert layer, expert by expert: their rows live in scratch memory, never in an ``[R, D]`` tensor."""

import functools
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering.cpu.decode import few_rows_forward, has_few_rows
from ep_ops.lowering.cpu.lanes import over_experts
from ep_ops.lowering.cpu.pages import in_huge_pages
from ep_ops.lowering.cpu.products import Scratch, product_dtype
from ep_ops.lowering.reference.activation import activate, activate_backward
from ep_ops.lowering.reference.rows import take, token_of_row, weight_of_row
from ep_ops.meta import fakes, sizes
from ep_ops.meta.activation import decode

_PIECE_ROWS = 1024  # enough for BLAS to reach its speed, and it bounds the scratch memory


def _pieces(counts: list[int], offsets: Tensor) -> list[list[slice]]:
    """Each expert's real rows, in pieces of even size."""
    pieces = []
    for start, count in zip([0, *offsets.tolist()], counts, strict=False):
        step = sizes.cdiv(count, sizes.cdiv(count, _PIECE_ROWS)) if count else 1
        pieces.append([slice(first, min(first + step, start + count)) for first in range(start, start + count, step)])
    return pieces


def _token_sums(x: Tensor) -> Tensor:
    return in_huge_pages(x.new_empty(x.shape, dtype=torch.float32)).zero_()


def _of(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]


def moe_forward(
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    row_of_route: Tensor,
    route_of_row: Tensor,
    activation: str,
    keep_pre: bool,
) -> tuple[Tensor, Tensor]:
    curve, heights = decode(activation), counts.tolist()
    if has_few_rows(heights, w_in):
        return few_rows_forward(x, weights, (w_in, w_out, b_in, b_out), counts, route_of_row, curve, keep_pre)
    tokens = token_of_row(row_of_route, route_of_row).long()
    scale = weight_of_row(weights, route_of_row).float()
    kept = in_huge_pages(x.new_empty((tokens.shape[0], w_in.shape[1]) if keep_pre else (0,)))
    pieces = _pieces(heights, offsets)

    def lane(experts: list[int], scratch: Scratch) -> Tensor:
        y = _token_sums(x)
        for expert in filter(heights.__getitem__, experts):
            first = scratch.weight("w_in", w_in[expert].T, heights[expert])
            second = scratch.weight("w_out", w_out[expert].T, heights[expert])
            for piece in pieces[expert]:
                index = tokens[piece]
                pre = kept[piece] if keep_pre else scratch.empty("pre", x.dtype, index.shape[0], w_in.shape[1])
                scratch.linear(scratch.select("rows", x, index, first.dtype), first, _of(b_in, expert), out=pre)
                hidden = activate(scratch.cast("pre", pre, torch.float32), curve).mul_(scale[piece])
                out = scratch.empty("rows", torch.float32, index.shape[0], x.shape[1])
                scratch.linear(hidden, second, None, out=out)
                if b_out is not None:
                    out.addcmul_(scale[piece], b_out[expert])
                y.index_add_(0, index, out)
        return y

    y = functools.reduce(Tensor.add_, over_experts(lane, heights, w_in.shape[1] * w_in.shape[2]))
    if keep_pre:
        kept.index_fill_(0, (tokens < 0).nonzero()[:, 0], 0)
    return y.to(x.dtype), kept


def moe_backward(
    dy: Tensor,
    pre: Tensor | None,
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    row_of_route: Tensor,
    route_of_row: Tensor,
    activation: str,
    needs: list[bool],
    transposed: list[bool],
) -> tuple[Tensor, ...]:
    layout = (counts, offsets, row_of_route, route_of_row)
    grads = fakes.moe_backward(dy, pre, x, weights, w_in, w_out, b_in, b_out, *layout, activation, needs, transposed)
    dx, d_weights, dw_in, dw_out, db_in, db_out = (
        in_huge_pages(grad) if need else None for grad, need in zip(grads, needs, strict=True)
    )
    curve, heights = decode(activation), counts.tolist()
    tokens = token_of_row(row_of_route, route_of_row).long()
    scale = weight_of_row(weights, route_of_row).float()
    dots = torch.empty_like(scale)
    dtype = product_dtype(x.dtype)
    pieces = _pieces(heights, offsets)

    def lane(experts: list[int], scratch: Scratch) -> Tensor | None:
        dx_sum = None if dx is None else _token_sums(x)
        for expert in experts:
            sums = [
                _ExpertSum(scratch, f"sum{i}", _of(grad, expert), len(pieces[expert]))
                for i, grad in enumerate((dw_in, dw_out, db_in, db_out))
            ]
            if heights[expert]:
                first, second = scratch.cast("w_in", w_in[expert], dtype), scratch.cast("w_out", w_out[expert], dtype)
            for piece in pieces[expert]:
                index, factor = tokens[piece], scale[piece]
                height = index.shape[0]
                if pre is None or dw_in is not None:
                    rows = scratch.select("rows", x, index, dtype)
                if pre is None:
                    piece_pre = scratch.empty("pre", x.dtype, height, w_in.shape[1])
                    scratch.linear(rows, first.T, _of(b_in, expert), out=piece_pre)
                else:
                    piece_pre = pre[piece]
                grad = scratch.select("dy", dy, index, dtype)
                d_hidden = scratch.empty("d_hidden", torch.float32, height, w_out.shape[2])
                scratch.linear(grad, second, None, out=d_hidden)
                d_pre = scratch.empty("d_pre", torch.float32, height, w_in.shape[1])
                hidden = activate_backward(
                    d_hidden * factor, scratch.cast("pre", piece_pre, torch.float32), curve, d_pre=d_pre
                )
                if d_weights is not None:
                    torch.sum(d_hidden.mul_(hidden), 1, keepdim=True, out=dots[piece])
                    if b_out is not None:
                        dots[piece].addmm_(grad.float(), b_out[expert, :, None].float())
                if dw_in is not None:
                    sums[0].add_product(scratch.cast("d_pre", d_pre, dtype).T, rows)
                if dw_out is not None:
                    sums[1].add_product(grad.T, scratch.cast("hidden", hidden.mul_(factor), dtype))
                if db_in is not None:
                    sums[2].add_product(torch.ones_like(factor).T, d_pre)
                if db_out is not None:
                    sums[3].add_product(factor.T, grad.float())
                if dx_sum is not None:
                    d_rows = scratch.empty("rows", torch.float32, height, x.shape[1])
                    dx_sum.index_add_(0, index, scratch.linear(d_pre, first, None, out=d_rows))
            for total in sums:
                total.store()
        return dx_sum

    dx_sums: list[Any] = over_experts(lane, heights, w_in.shape[1] * w_in.shape[2])
    if dx is not None:
        dx.copy_(functools.reduce(Tensor.add_, dx_sums))
    if d_weights is not None:
        d_weights.copy_(take(dots, row_of_route)[..., 0])
    return grads


class _ExpertSum:
    """One expert's gradient: a sum of products over its pieces, in fp32, and zero if there are none."""

    def __init__(self, scratch: Scratch, name: str, out: Tensor | None, pieces: int) -> None:
        self._scratch, self._name, self._pieces = scratch, name, pieces
        self._out = out if out is None or out.dim() == 2 else out[None]
        self._total: Tensor | None = None

    def add_product(self, a: Tensor, b: Tensor) -> None:
        assert self._out is not None
        if self._total is None:
            total = self._out if self._pieces == 1 else self._scratch.like(self._name, self._out, torch.float32)
            self._total = self._scratch.linear(a, b, None, out=total)
        elif a.dtype == torch.float32:
            self._total.addmm_(a, b)
        else:
            self._total.add_(a @ b)

    def store(self) -> None:
        if self._out is None:
            return
        if self._total is None:
            self._out.zero_()
        elif self._total is not self._out:
            self._out.copy_(self._total)
