"""Makes ranks that disagree fail together, before any payload moves.

Left alone, gloo returns garbage if a peer sends too little and aborts if it sends too much, and NCCL hangs. So a call
first swaps a message of one fixed size: a digest of its *header*, and a few numbers. Only a mismatch moves the header.
A plan's numbers are its *report*: how much each rank will send, and whether any rank's input is bad.
"""

import collections
import hashlib
import weakref
from collections.abc import Mapping

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.groups import name_ranks
from ep_ops.lowering.transport.one_sided import pool
from ep_ops.meta import checks, sizes

NUMBERS = 4
_DIGEST, _READING = NUMBERS, NUMBERS + 1

_seen: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[int]]" = weakref.WeakKeyDictionary()

Header = Mapping[str, object]  # "the call", and whatever else the ranks must agree on, under the names that errors show


def is_new(group: "dist.ProcessGroup", header: Header) -> bool:
    """Whether this is the first time that this rank brings ``header`` to ``group``."""
    seen, digest = _seen.setdefault(group, set()), _digest(header)
    new = digest not in seen
    seen.add(digest)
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
    read = read or values.host_can_read(like)
    width = 0 if numbers is None else numbers.shape[1]
    digest, message = _digest(header), like.new_zeros((group.size(), NUMBERS + 2), dtype=torch.int64)
    message[:, _DIGEST].fill_(digest)  # a fill, unlike a copy from the host, can be captured in a CUDA graph
    if read:
        message[:, _READING].fill_(1)
    if numbers is not None:
        message[:, :width] = numbers
    arrived = (pool.swap if by_pool else groups.swap)(message, group)
    if not read:
        same = (arrived[:, _DIGEST] == digest).all()
        values.assert_on_device(same, f"ep_ops: the ranks disagree; rank {group.rank()} has {_show(header)}")
        return arrived[:, :width], None
    host = torch.stack([message, arrived]).cpu()
    digests, reading = host[1, :, _DIGEST:].T.tolist()
    if len(set(digests)) > 1:
        raise ValueError(_disagreement(group, header, digests, everyone_knows=all(reading)))
    return arrived[:, :width], host[:, :, :width]


def _digest(header: Header) -> int:
    return int.from_bytes(hashlib.blake2b(repr(header).encode(), digest_size=6).digest(), "little")


def _show(header: Header) -> str:
    return "; ".join(f"{name}={value}" for name, value in header.items())


def _disagreement(group: "dist.ProcessGroup", header: Header, digests: list[int], *, everyone_knows: bool) -> str:
    if not everyone_knows:  # the others have gone on to a device assertion, and will not answer
        others = [rank for rank, digest in enumerate(digests) if digest != _digest(header)]
        return f"The ranks disagree: rank {group.rank()} has {_show(header)}, unlike {name_ranks(others)}."
    everyone: list[Header] = [{}] * group.size()
    dist.all_gather_object(everyone, header, group=group)
    same_call = len({each["the call"] for each in everyone}) == 1
    clauses = []
    for name in dict.fromkeys(name for each in everyone for name in each) if same_call else ["the call"]:
        holders = collections.defaultdict(list)
        for rank, each in enumerate(everyone):
            holders[each.get(name)].append(rank)
        if len(holders) > 1:
            clauses.append(f"{name}: " + ", ".join(f"{value} on {name_ranks(r)}" for value, r in holders.items()))
    where = f" in {header['the call']}" if same_call else ""
    return f"The ranks disagree{where} on {'; and on '.join(clauses)}. All ranks must make the same calls alike."


def exchange_reports(
    report: Tensor,
    tokens: int,
    top_k: int,
    num_experts: int,
    capacity_factor: float | None,
    max_tokens: int | None,
    tokens_per_rank: int | None,
    transport: str,
    group_name: str,
) -> tuple[Tensor, Tensor]:
    """In dropless mode this is the plan's one host read."""
    group = groups.resolve(group_name)
    header: dict[str, object] = {"the call": "make_plan", "num_experts": num_experts, "top-k": top_k}
    header |= {"capacity_factor": capacity_factor, "max_tokens": max_tokens, "transport": transport}
    numbers = F.pad(report, (0, 1), value=tokens)
    arrived, host = agree(group, header, report, read=tokens_per_rank is None, numbers=numbers)
    if host is not None:
        _check(host[1, :, 2].tolist(), host[1, :, 3].tolist(), num_experts, max_tokens)
    else:
        assert max_tokens is not None
        if tokens > max_tokens:
            raise ValueError(_too_many_tokens({group.rank(): tokens}, max_tokens))
        values.assert_on_device((arrived[:, 2] == -1).all(), f"On some rank, {checks.bad_id_message(num_experts)}")
        values.assert_on_device((arrived[:, 3] <= max_tokens).all(), f"Some rank has T > max_tokens={max_tokens}")
    if tokens_per_rank is not None:
        return torch.arange(1, group.size() + 1, device=report.device) * tokens_per_rank, report.new_empty(0)
    assert host is not None
    return arrived[:, 0].cumsum(0), torch.stack([host[0, :, 0], host[1, :, 0], host[1, :, 1]])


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
