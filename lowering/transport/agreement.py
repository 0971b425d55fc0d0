"""Makes ranks that disagree fail together, before any payload moves.

Left alone, gloo returns garbage if a peer sends too little and aborts if it sends too much, and NCCL hangs. So a step
first swaps a message of one fixed size: a digest of its header, and a few numbers. On CPU every step does, so whatever
a rank has skipped, its message meets another of that size. On a GPU only the first exchange of a call does.
A plan's numbers are its *report*: how much each rank will send, whether any rank's input is bad, and a hash of its ids.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.groups import name_ranks
from ep_ops.lowering.transport.header import DIGEST, Header, differ, digest_ids, disagreement
from ep_ops.lowering.transport.one_sided import pool
from ep_ops.lowering.transport.one_sided.memory import Mismatch
from ep_ops.meta import checks, sizes

NUMBERS = 5
_READING = NUMBERS

_seen: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[int]]" = weakref.WeakKeyDictionary()
_cut_short: "weakref.WeakKeyDictionary[dist.ProcessGroup, str]" = weakref.WeakKeyDictionary()  # and by what


def is_new(group: "dist.ProcessGroup", header: Header) -> bool:
    """Whether this is the first time that this rank brings the fields of ``header`` to ``group``."""
    seen = _seen.setdefault(group, set())
    new = header.digest not in seen
    seen.add(header.digest)
    return new


def agree(
    group: "dist.ProcessGroup",
    header: Header,
    like: Tensor,
    *,
    read: bool,
    numbers: Tensor | None = None,
    by_pool: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Check that every rank brings the same ``header``.

    Row r of ``numbers [W, n]`` goes to rank r. Returns the rows that arrive, ``[W, n]``, and with ``read`` a host
    copy ``[2, W, n]`` of those sent and those that arrived. Without ``read`` the check is a device assertion.
    Without ``by_pool`` the message goes by the process group, even if the group has a pool that is faster.
    """
    if group in _cut_short:
        raise RuntimeError(
            f"An earlier collective of ep_ops was cut short on this rank ({_cut_short[group]}), and the other ranks "
            "may still be waiting in it. Make a new process group."
        )
    read = read or values.host_can_read(like)
    width = 0 if numbers is None else numbers.shape[1]
    message = header.message(like, group.size(), NUMBERS + 1)
    if read:
        message[:, _READING].fill_(1)
    if numbers is not None:
        message[:, :width] = numbers
    try:
        arrived = (pool.swap if by_pool else groups.swap)(message, group)
    except Mismatch:
        raise disagreement(group, header) from None
    if not read:
        same = (arrived[:, DIGEST] == message[:, DIGEST]).all()
        values.assert_on_device(same, f"ep_ops: the ranks disagree on the plan or the call; {_own(group, header)}")
        return arrived[:, :width], None
    host = torch.stack([message, arrived]).cpu()
    messages = host[1].tolist()
    if differ(messages):
        if all(row[_READING] for row in messages):
            raise disagreement(group, header)
        # The others have gone on to a device assertion, and will not answer.
        others = [rank for rank, row in enumerate(messages) if row[DIGEST] != messages[group.rank()][DIGEST]]
        raise ValueError(f"The ranks disagree: {_own(group, header)}, unlike {name_ranks(others)}.")
    return arrived[:, :width], host[:, :, :width]


def _own(group: "dist.ProcessGroup", header: Header) -> str:
    return f"rank {group.rank()} has {header}"


@contextlib.contextmanager
def in_step(group: "dist.ProcessGroup", header: Header, like: Tensor) -> Iterator[None]:
    """For a block that starts collectives whose sizes follow from ``header``. On CPU the ranks compare it first.

    Allocate before the block. A rank that leaves it early can use the group no more: its next message would meet the
    peers' payload.
    """
    if not values.host_can_read(like):
        yield
        return
    agreed = False
    try:
        agree(group, header, like, read=True)
        agreed = True
        yield
    except BaseException as error:
        if agreed or not isinstance(error, Exception):  # Ctrl-C surfaces once the wait for the message is over
            _cut_short[group] = repr(error)
        raise


def exchange_reports(
    report: Tensor,
    ids: Tensor,
    num_experts: int,
    capacity_factor: float | None,
    max_tokens: int | None,
    tokens_per_rank: int | None,
    transport: str,
    group_name: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """In dropless mode this is the plan's one host read.

    The plan's identity follows from every rank's routing, and not from a count of plans. So a plan that a checkpoint
    or a CUDA graph makes again has the identity that it had.
    """
    group, (tokens, top_k) = groups.resolve(group_name), ids.shape
    fields: dict[str, object] = {"num_experts": num_experts, "top-k": top_k, "capacity_factor": capacity_factor}
    header = Header.of("make_plan", fields | {"max_tokens": max_tokens, "transport": transport})
    numbers = F.pad(report, (0, 2), value=tokens)
    numbers[:, 4] = digest_ids(ids, group.rank())
    arrived, host = agree(group, header, report, read=tokens_per_rank is None, numbers=numbers)
    identity = arrived[:, 4].sum() + header.digest
    if host is not None:
        _check(host[1, :, 2].tolist(), host[1, :, 3].tolist(), num_experts, max_tokens)
    else:
        assert max_tokens is not None
        if tokens > max_tokens:
            raise ValueError(_too_many_tokens({group.rank(): tokens}, max_tokens))
        values.assert_on_device((arrived[:, 2] == -1).all(), f"On some rank, {checks.bad_id_message(num_experts)}")
        values.assert_on_device((arrived[:, 3] <= max_tokens).all(), f"Some rank has T > max_tokens={max_tokens}")
    if tokens_per_rank is not None:
        source_ends = torch.arange(1, group.size() + 1, device=report.device) * tokens_per_rank
        return source_ends, report.new_empty(0), identity
    assert host is not None
    return arrived[:, 0].cumsum(0), torch.stack([host[0, :, 0], host[1, :, 0], host[1, :, 1]]), identity


def received_sizes(splits: Tensor, experts: int, align: int, pad_empty: bool) -> tuple[int, int]:
    _, tokens, routes = splits.sum(1).tolist()
    checks.row_count("This rank's part of the routes", routes)
    rows = checks.padded_rows("topk_ids", max(routes, sizes.MIN_ROUTED_SIZE), experts, align, pad_empty)
    return max(tokens, sizes.MIN_ROUTED_SIZE), rows


def _check(culprits: list[int], tokens: list[int], num_experts: int, max_tokens: int | None) -> None:
    bad = [f"{culprit} on rank {rank}" for rank, culprit in enumerate(culprits) if culprit != -1]
    if bad:
        raise checks.BadId(f"{checks.bad_id_message(num_experts)}: {', '.join(bad[:8])}.")
    if max_tokens is not None and max(tokens) > max_tokens:
        raise ValueError(_too_many_tokens({r: n for r, n in enumerate(tokens) if n > max_tokens}, max_tokens))


def _too_many_tokens(tokens: dict[int, int], max_tokens: int) -> str:
    listed = ", ".join(f"{count} tokens on rank {rank}" for rank, count in list(tokens.items())[:8])
    return f"topk_ids has {listed}, but max_tokens is {max_tokens}. Raise max_tokens, or split the batch."
