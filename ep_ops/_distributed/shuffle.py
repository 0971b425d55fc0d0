"""``all_to_all_2d`` and its inverse, with the layout of torch's ``symm_mem.all_to_all_vdev_2d``."""

import torch.distributed as dist
from torch import Tensor

from ep_ops._arguments import Group, needs_grad, process_group
from ep_ops._backend import current_backend
from ep_ops._distributed.exchange import send
from ep_ops._ops.collectives import plan_shuffle, plan_unshuffle
from ep_ops._ops.rows import gather
from ep_ops.lowering.transport import check_transport
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import Exchange, pack_header


def all_to_all_2d(
    rows: Tensor,
    splits: Tensor,
    group: Group,
    *,
    out_rows: int,
    align: int = 1,
    pad_empty: bool = True,
    transport: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Send ``rows [n, D]``, sorted by expert with counts ``splits [E]``, to their ranks in ``group``.

    It is differentiable, and reads ``splits`` on the host. ``align``, ``pad_empty`` and ``transport`` are as in
    :func:`make_plan`.

    Returns ``out [out_rows, D]``, zero-padded, and the counts ``out_splits`` and starts ``out_offsets``, indexed
    ``local_expert * W + source``. If any rank needs more rows, all raise.
    """
    group = _check("rows", rows, "splits", splits, group, out_rows, transport)
    checks.integer("align", align, 1, sizes.MAX_ALIGN)
    backend = current_backend()
    out_splits, out_offsets, host_splits, identity, out_of_received, received_of_out = plan_shuffle(
        splits, rows.shape[0], out_rows, align, pad_empty, group.group_name
    )
    exchange = Exchange(identity[:, None], identity, host_splits, out_rows, group.group_name, transport, backend)
    received = send(exchange, rows, pack_header("all_to_all_2d", {"whether rows needs a gradient": needs_grad(rows)}))
    return gather(received, out_of_received[:, None], received_of_out, backend), out_splits, out_offsets


def all_to_all_2d_inverse(
    out: Tensor, out_splits: Tensor, out_offsets: Tensor, group: Group, *, out_rows: int, transport: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Undo :func:`all_to_all_2d`, given its ``out``, ``out_splits``, ``out_offsets``, ``group`` and ``transport``.

    Returns ``rows [out_rows, D]``, zero-padded, and ``splits``.
    """
    group = _check("out", out, "out_splits", out_splits, group, out_rows, transport)
    checks.integral("out_offsets", out_offsets, "e * W")
    checks.same_device("out_offsets", out_offsets, "out", out)
    checks.size("out_offsets", out_offsets.shape[0], "entries", out_splits.shape[0], "out_splits has")
    backend = current_backend()
    splits, _, host_splits, identity, out_of_received, received_of_out = plan_unshuffle(
        out_splits, out_offsets, out.shape[0], out_rows, group.group_name
    )
    exchange = Exchange(identity[:, None], identity, host_splits, out.shape[0], group.group_name, transport, backend)
    received = gather(out, received_of_out[:, None], out_of_received, backend)
    header = pack_header("all_to_all_2d_inverse", {"whether out needs a gradient": needs_grad(out)})
    return send(exchange, received, header, back=True), splits


def _check(
    name: str, rows: Tensor, splits_name: str, splits: Tensor, group: Group, out_rows: int, transport: str
) -> dist.ProcessGroup:
    checks.tensor(name, rows, "n, D")
    checks.row_count(name, rows.shape[0])
    checks.integral(splits_name, splits, "W * e")
    checks.same_device(splits_name, splits, name, rows)
    checks.integer("out_rows", out_rows, 0, sizes.MAX_ROWS)
    check_transport(transport)
    group = process_group(group)
    if splits.shape[0] == 0 or splits.shape[0] % group.size() != 0:
        raise ValueError(
            f"{splits_name} has {splits.shape[0]} entries; it needs as many for each of {group.size()} ranks."
        )
    return group
