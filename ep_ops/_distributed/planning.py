"""Planning across ranks. Every token goes once to each rank that it chose, with its ids, and that rank plans for it.

``make_plan`` sends the ids at once. A module defers its plan, so that the ids can travel with the tokens. The layer
then cuts the deferred plan into chunks, and each chunk gets its plan when its ids have arrived.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ep_ops._arguments import Group, is_dtensor, process_group
from ep_ops._backend import current_backend
from ep_ops._distributed.chunks import PendingPlan, open_chunks
from ep_ops._distributed.deferred import AnyPlan, DeferredPlan, Options
from ep_ops._distributed.exchange import send
from ep_ops._ops import plan as plan_ops
from ep_ops._ops.exchange import finish, start
from ep_ops._plan import Plan
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.transport import check_transport, levels
from ep_ops.meta import checks
from ep_ops.meta.exchange import Payload

_layer_counts: "weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()


def set_up_layer(mesh: DeviceMesh, ranks_per_node: int | None) -> Tensor:
    """Make the process groups that a new layer over ``mesh`` needs, and return its ``layer`` for ``make_plan``.

    The ranks set their layers up in one order, so a count gives a layer the same number on each.
    """
    group = mesh.get_group()
    number = next(_layer_counts.setdefault(group, itertools.count(1)))
    levels.set_up(group.group_name, ranks_per_node or 1)
    with torch.inference_mode(False):  # backward passes read it
        return torch.tensor(number, device=mesh.device_type)


def defer_plan(
    topk_ids: Tensor,
    group: Group | None,
    options: Options,
    layer: int | Tensor | None = None,
    *,
    replicated: bool = False,
) -> AnyPlan:
    """As ``make_plan`` across ranks, but with no communication yet. Only ``fused_moe`` can take the result.

    ``replicated`` says that every rank has these ids, as a DTensor's placement can. Such a plan is made at once.
    """
    checks.routing(topk_ids, options.num_experts, options.align)
    checks.capacity(options.capacity_factor, options.max_tokens, True)
    check_transport(options.transport)
    ids, exchanged = topk_ids, not replicated
    placement: dict[str, Any] = {}
    if is_dtensor(topk_ids):
        from ep_ops._distributed import dtensor

        ids, group, exchanged, placement = dtensor.local_ids(topk_ids, group)
    group = process_group(group)
    deferred = DeferredPlan(
        ids, options, group.rank(), group.size(), _group=group.group_name, _layer=_layer_number(layer, ids), **placement
    )
    return deferred if exchanged else _replicated_plan(deferred)


def _replicated_plan(deferred: DeferredPlan) -> Plan:
    """The plan if every rank has all the tokens. Each serves the routes to its own experts, and no token travels."""
    ids, options, rank, ranks = deferred.ids, deferred.options, deferred.rank, deferred._ranks
    checks.token_limit(ids.shape[0], options.max_tokens)  # every rank has these ids, so all raise
    checks.levels(options.chunks, options.ranks_per_node, ranks)
    checks.even_experts(options.num_experts, ranks)
    source_ends = (torch.arange(ranks, device=ids.device) >= rank) * ids.shape[0]
    padding = options.align, options.pad_empty
    rows = checks.padded_rows("topk_ids", ids.shape[0] * ids.shape[1], deferred._local_experts, *padding)
    sorting = options.num_experts, rank, *padding, rows, current_backend()
    *routes, recv_counts = plan_ops.plan_received(ids, source_ends, *sorting)
    kept, identity = ids.long() >= 0, ids.int() + 1
    return Plan(*routes, _recv_counts=recv_counts, _kept=kept, _identity=identity, **deferred._base_fields())


def complete_plan(plan: AnyPlan, instead_of_chunks: str | None = None) -> Plan:
    """A deferred plan's ``Plan``, in one chunk. Its ids travel now, by themselves.

    A caller that cannot use ``fused_moe`` gives the reason as ``instead_of_chunks``, and chunks are then an error.
    """
    if isinstance(plan, Plan):
        return plan
    if instead_of_chunks is not None and (chunks := plan.options.chunks) != 1:
        raise ValueError(f"chunks={chunks} pipelines the fused layer, but {instead_of_chunks}. Leave out chunks.")
    deferred = dataclasses.replace(plan, options=Options(**{**plan.options._asdict(), "chunks": 1}))
    header = deferred.header("make_plan", {})
    ((exchange, made),), _ = open_chunks(deferred, header)
    if isinstance(made, PendingPlan) and made.report is None:
        made = made.complete(exchange, send(exchange, made.ids))
    elif isinstance(made, PendingPlan):
        arrived = finish(start(exchange, Payload(made.ids), header, report=made.report))
        made = made.complete(exchange, arrived.x, arrived.identity)
    if made._splits is not None and not torch.compiler.is_compiling():
        # Otherwise a compiled function that takes this plan would specialize on the first routing's sizes.
        relay = made._relay_send_of_token, made._relay_token_of_send, made._relay_order
        for tensor in (made._row_of_route, made._route_of_row, *relay):
            if tensor is not None:
                compat.mark_rows_unbacked(tensor)
    return made


def _layer_number(layer: int | Tensor | None, ids: Tensor) -> Tensor | None:
    checks.layer_number(layer)
    if isinstance(layer, Tensor):
        return layer.to(ids.device, torch.int64)
    return None if layer is None else ids.new_full((), layer, dtype=torch.int64)
