"""``make_plan``: on one rank, across ranks, and from DTensor ids."""

from torch import Tensor

from ep_ops._arguments import Group, is_dtensor
from ep_ops._backend import current_backend
from ep_ops._distributed.deferred import Options
from ep_ops._distributed.planning import complete_plan, defer_plan
from ep_ops._ops import library
from ep_ops._ops import plan as plan_ops
from ep_ops._plan import Plan
from ep_ops.lowering.transport import check_transport
from ep_ops.meta import checks


def make_plan(
    topk_ids: Tensor,
    num_experts: int,
    *,
    align: int = 1,
    pad_empty: bool = False,
    group: Group | None = None,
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
        return complete_plan(defer_plan(topk_ids, group, options, layer))
    checks.routing(topk_ids, num_experts, align)
    if capacity_factor is not None or max_tokens is not None:
        checks.capacity(capacity_factor, max_tokens, False)
        checks.token_limit(topk_ids.shape[0], max_tokens)
    check_transport(transport)
    if layer is not None:  # one rank has none to compare it with
        checks.layer_number(layer)
    if ranks_per_node is not None:
        raise ValueError("ranks_per_node says how a group's ranks exchange tokens, so it needs a group.")
    rows = checks.padded_rows("topk_ids", topk_ids.shape[0] * topk_ids.shape[1], num_experts, align, pad_empty)
    return Plan(*library.call(plan_ops.sort_routes, topk_ids, num_experts, align, pad_empty, rows, current_backend()))
