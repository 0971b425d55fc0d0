"""Makes ranks that disagree fail together, before any payload moves.

Left alone, gloo returns garbage if a peer sends too little and aborts if it sends too much, and NCCL hangs. So a call
first swaps a header of one fixed size: a digest of its terms, and a few numbers. Only a mismatch moves the terms.
"""

import collections
import functools
import hashlib
import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import groups, pools
from ep_ops.lowering.transport.groups import name_ranks

NUMBERS = 4
_DIGEST, _READING = NUMBERS, NUMBERS + 1

_seen: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[str]]" = weakref.WeakKeyDictionary()


def is_new(group: "dist.ProcessGroup", terms: str) -> bool:
    """Whether this is the first time that this rank brings ``terms`` to ``group``."""
    seen = _seen.setdefault(group, set())
    new = terms not in seen
    seen.add(terms)
    return new


def agree(
    group: "dist.ProcessGroup",
    terms: str,
    like: Tensor,
    *,
    read: bool,
    numbers: Tensor | None = None,
    by_pool: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Check that every rank brings the same ``terms``, spelled ``"name=value; name=value"``.

    Row r of ``numbers [W, n]`` goes to rank r. Returns the rows that arrive, ``[W, n]``, and with ``read`` a host
    copy ``[2, W, n]`` of those sent and those that arrived. Without ``read`` the check is a device assertion.
    Without ``by_pool`` the header goes by the process group, even if the group has a pool that is faster.
    """
    read = read or values.host_can_read(like)
    width = 0 if numbers is None else numbers.shape[1]
    header = like.new_zeros((group.size(), NUMBERS + 2), dtype=torch.int64)
    header[:, _DIGEST].fill_(_digest(terms))  # a fill, unlike a copy from the host, can be captured in a CUDA graph
    if read:
        header[:, _READING].fill_(1)
    if numbers is not None:
        header[:, :width] = numbers
    arrived = (pools.swap if by_pool else groups.swap)(header, group)
    if not read:
        same = (arrived[:, _DIGEST] == _digest(terms)).all()
        values.assert_on_device(same, f"ep_ops: the ranks disagree; rank {group.rank()} has {terms}")
        return arrived[:, :width], None
    host = torch.stack([header, arrived]).cpu()
    digests, reading = host[1, :, _DIGEST:].T.tolist()
    if len(set(digests)) > 1:
        raise ValueError(_disagreement(group, terms, digests, everyone_knows=all(reading)))
    return arrived[:, :width], host[:, :, :width]


@functools.lru_cache(maxsize=1024)
def _digest(terms: str) -> int:
    return int.from_bytes(hashlib.blake2b(terms.encode(), digest_size=6).digest(), "little")


def _disagreement(group: "dist.ProcessGroup", terms: str, digests: list[int], *, everyone_knows: bool) -> str:
    if not everyone_knows:  # the others have gone on to a device assertion, and will not answer
        others = [rank for rank, digest in enumerate(digests) if digest != _digest(terms)]
        return f"The ranks disagree: rank {group.rank()} has {terms}, unlike {name_ranks(others)}."
    everyone: list[str] = [""] * group.size()
    dist.all_gather_object(everyone, terms, group=group)
    parsed = [dict(term.split("=", 1) for term in text.split("; ")) for text in everyone]
    same_call = len({each["the call"] for each in parsed}) == 1
    clauses = []
    for name in dict.fromkeys(name for each in parsed for name in each) if same_call else ["the call"]:
        holders = collections.defaultdict(list)
        for rank, each in enumerate(parsed):
            holders[each.get(name)].append(rank)
        if len(holders) > 1:
            clauses.append(f"{name}: " + ", ".join(f"{value} on {name_ranks(r)}" for value, r in holders.items()))
    where = f" in {parsed[0]['the call']}" if same_call else ""
    return f"The ranks disagree{where} on {'; and on '.join(clauses)}. All ranks must make the same calls alike."
