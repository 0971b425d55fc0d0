"""``make_plan``: on one rank, across ranks, and from DTensor ids."""

import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ep_ops._arguments import is_dtensor, process_group
from ep_ops._backend import current_backend
from ep_ops._distributed import planning
from ep_ops._distributed.deferred import Draft, Options
from ep_ops._ops import plan as plan_ops
from ep_ops._plan import Plan
from ep_ops.lowering.transport import check_transport, levels
from ep_ops.meta import checks

_layer_counts: "weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()


def make_plan(
    topk_ids: Tensor,
    num_experts: int,
    *,
    align: int = 1,
    pad_empty: bool = False,
    group: Any = None,
    capacity_factor: float | None = None,
    max_tokens: int | None = None,
    transport: str = "auto",
    ranks_per_node: int | None = None,
    layer: int | Tensor | None = None,
) -> Plan:
    """Sort routes by local expert, source rank, token and top-k position. Returns a :class:`Plan`.

    All ranks pass the same options.

    Args:
        topk_ids: ``[T, K]``, any integer dtype. -1 is no route; a repeated id counts twice.
        num_experts: E, which W must divide.
        align: pads each group, and R, to a multiple. Only other libraries' kernels need it.
        pad_empty: an empty group takes ``align`` rows.
        group: rank r's experts start at ``r * e``. Defaults to a DTensor's mesh.
        capacity_factor, max_tokens: bounded mode, with static shapes and no host read. A rank sends each rank its first
            ``ceil(capacity_factor * max_tokens * K / W)`` routes; the rest act as -1. The default is dropless, and
            so are replicated DTensor ids, since no token travels. ``T > max_tokens`` raises in every mode.
        transport: ``"collective"``, ``"one_sided"``, or ``"auto"``: one-sided for CPU ranks on one host. Results are
            identical.
        ranks_per_node: a token crosses once to each node of this many consecutive ranks. Must divide W. The first
            call with a value makes process groups.
        layer: a number that the ranks compare, so that one which skips a layer cannot pair with the next. With a ``[]``
            tensor, layers share a compiled graph.
    """
    if group is not None or is_dtensor(topk_ids):
        options = Options(num_experts, align, pad_empty, capacity_factor, max_tokens, transport, ranks_per_node)
        return planning.settle(draft_plan(topk_ids, group, options, layer))
    checks.routing(topk_ids, num_experts, align)
    checks.capacity(capacity_factor, max_tokens, False)
    checks.token_limit(topk_ids.shape[0], max_tokens)
    check_transport(transport)
    if layer is not None:  # one rank has none to compare it with
        _check_layer(layer)
    if ranks_per_node is not None:
        raise ValueError("ranks_per_node says how a group's ranks exchange tokens, so it needs a group.")
    rows = checks.padded_rows("topk_ids", topk_ids.shape[0] * topk_ids.shape[1], num_experts, align, pad_empty)
    return Plan(*plan_ops.sorted_routes(topk_ids, num_experts, align, pad_empty, rows, current_backend()))


def draft_plan(topk_ids: Tensor, group: Any, options: Options, layer: int | Tensor | None = None) -> Plan:
    """As :func:`make_plan` across ranks, but with no communication yet. Only ``fused_moe`` can take the result."""
    checks.routing(topk_ids, options.num_experts, options.align)
    checks.capacity(options.capacity_factor, options.max_tokens, True)
    check_transport(options.transport)
    if not is_dtensor(topk_ids):
        return Draft.of(topk_ids, process_group(group), options, {"_layer": _layer_number(layer, topk_ids)})
    from ep_ops._distributed import dtensor

    group, exchanged, layout = dtensor.token_layout(topk_ids, group)
    ids = topk_ids.to_local()  # type: ignore[attr-defined]
    layout["_layer"] = _layer_number(layer, ids)
    if exchanged:
        return Draft.of(ids, group, options, layout)
    checks.token_limit(ids.shape[0], options.max_tokens)  # every rank has these ids, so all raise
    checks.levels(options.chunks, options.ranks_per_node, group.size())
    return dataclasses.replace(_replicated_plan(ids, *options[:3], group), **layout)


def set_up_layer(mesh: DeviceMesh, ranks_per_node: int | None) -> Tensor:
    """Make the process groups that a new layer over ``mesh`` needs, and return its ``layer`` for :func:`make_plan`.

    The ranks set their layers up in one order, so a count gives a layer the same number on each.
    """
    group = mesh.get_group()
    number = next(_layer_counts.setdefault(group, itertools.count(1)))
    levels.set_up(group.group_name, ranks_per_node or 1)
    with torch.inference_mode(False):  # backward passes read it
        return torch.tensor(number, device=mesh.device_type)


def _check_layer(layer: int | Tensor) -> None:
    if not isinstance(layer, Tensor):
        checks.integer("layer", layer, 0, 2**62)
    elif layer.dim() != 0 or layer.is_floating_point():
        raise ValueError(f"layer is a {layer.dtype} tensor of shape {list(layer.shape)}; it must be one integer.")


def _layer_number(layer: int | Tensor | None, ids: Tensor) -> Tensor | None:
    if layer is None:
        return None
    _check_layer(layer)
    return (
        layer.to(ids.device, torch.int64) if isinstance(layer, Tensor) else ids.new_full((), layer, dtype=torch.int64)
    )


def _replicated_plan(ids: Tensor, num_experts: int, align: int, pad_empty: bool, group: Any) -> Plan:
    """Every rank has all the tokens, and serves the routes to its own experts."""
    rank, ranks = group.rank(), group.size()
    checks.even_experts(num_experts, ranks)
    source_ends = (torch.arange(ranks, device=ids.device) >= rank) * ids.shape[0]
    rows = checks.padded_rows("topk_ids", ids.shape[0] * ids.shape[1], num_experts // ranks, align, pad_empty)
    counts, offsets, row_of_route, route_of_row, recv_counts = plan_ops.plan_received(
        ids, source_ends, num_experts, rank, align, pad_empty, rows, current_backend()
    )
    kept, identity = ids.long() >= 0, ids.int() + 1
    return Plan(counts, offsets, row_of_route, route_of_row, group.group_name, recv_counts, kept, identity)
