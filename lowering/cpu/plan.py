"""Where each route's row lies."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering import routing, values
from ep_ops.lowering.cpu.library import call
from ep_ops.lowering.reference import plan as reference
from ep_ops.meta import fakes


def sort_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layout = fakes.sort_routes(ids, groups, align, pad_empty, rows)
    wide = ids if ids.dtype in (torch.int32, torch.int64) else ids.long()
    call("sort_routes", align, pad_empty, wide, *layout, explain=lambda: values.valid_ids(ids, groups))
    return layout


plan_sends = functools.partial(routing.plan_sends, sort_routes)
plan_received = functools.partial(routing.plan_received, sort_routes)


def index_padding(
    offsets: Tensor, rows: int, padded_rows: int, align: int, pad_empty: bool
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = (offsets, rows, padded_rows, align, pad_empty)
    layout = fakes.index_padding(*arguments)
    call("index_padding", align, pad_empty, offsets, *layout, explain=lambda: reference.index_padding(*arguments))
    return layout
