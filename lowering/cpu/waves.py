"""Cuts a layer into waves of experts, so that its temporary memory does not grow with the number of rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ep_ops.meta.operands import Layer, Operand, Routes

# Threads wait for each other after every GEMM of a wave, so a wave must not be small.
WAVE_VALUES = 2**22
_ROWS_PER_THREAD = 128


def cut(offsets: Tensor, width: int) -> Iterator[tuple[slice, slice]]:
    """The experts and the rows of each wave, for ``width`` values a row. The kernels check the offsets later.

    An expert is never split, so that the gradients of its weights are written once.
    """
    most_rows = max(WAVE_VALUES // width, _ROWS_PER_THREAD * torch.get_num_threads())
    first_expert = first_row = start = 0
    for expert, end in enumerate(offsets.tolist()):
        if first_row < start < end and end - first_row > most_rows:
            yield slice(first_expert, expert), slice(first_row, start)
            first_expert, first_row = expert, start
        start = end
    yield slice(first_expert, len(offsets)), slice(first_row, start)


def part_of(layer: Layer, experts: slice, rows: slice) -> Layer:
    """The layer of just these experts, on views of the whole layer's tensors.

    Its ``row_of_route`` stays that of the whole layer: only the last wave reads it, for the rows of all the waves.
    """

    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[experts]

    def weight(whole: Operand) -> Operand:
        return Operand._make(part[experts] if isinstance(part, Tensor) else part for part in whole)

    routes, lora = layer.routes, layer.lora
    offsets = routes.offsets[experts] - rows.start
    return layer._replace(
        w_in=weight(layer.w_in),
        w_out=weight(layer.w_out),
        b_in=own(layer.b_in),
        b_out=own(layer.b_out),
        lora=lora._replace(a_in=own(lora.a_in), b_in=own(lora.b_in), a_out=own(lora.a_out), b_out=own(lora.b_out)),
        routes=Routes(routes.counts[experts], offsets, routes.row_of_route, routes.route_of_row[rows]),
    )
