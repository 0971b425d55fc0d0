"""Makes ranks that disagree fail together, before any payload moves.

Left alone, gloo returns garbage if a peer sends too little and aborts if it sends too much, and NCCL hangs. So a step
first swaps a message of one fixed size: a digest of its header, and a few numbers. On CPU every step does, so whatever
a rank has skipped, its message meets another of that size. On a GPU only the first exchange of a call does,
unless it has ``stamps``.
A plan's numbers are its *report*: how much each rank will send, whether any rank's input is bad, and a hash of its ids.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.groups import name_ranks
from ep_ops.lowering.transport.header import DIGEST, Header, differ, disagreement, wrapped
from ep_ops.lowering.transport.one_sided import pool
from ep_ops.lowering.transport.one_sided.memory import Mismatch
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import REPORT_FIELDS, Terms, pack_header

NUMBERS = REPORT_FIELDS
FACTS = slice(2, NUMBERS)  # the columns of a report that bounded mode needs
Table = list[list[int]]
_READING = NUMBERS

_seen: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[tuple[int, int]]]" = weakref.WeakKeyDictionary()
_cut_short: "weakref.WeakKeyDictionary[dist.ProcessGroup, str]" = weakref.WeakKeyDictionary()  # and by what


def is_new(group: "dist.ProcessGroup", header: Header, room: int = 0) -> bool:
    """Whether this rank has yet to bring the fields of ``header`` to ``group``, with this ``room`` if it is bounded."""
    seen = _seen.setdefault(group, set())
    new = (header.digest, room) not in seen
    seen.add((header.digest, room))
    return new


def agree(
    group: "dist.ProcessGroup",
    header: Header,
    like: Tensor,
    *,
    read: bool,
    numbers: Tensor | None = None,
    by_pool: bool = True,
    rider: Tensor | None = None,
) -> tuple[Tensor | None, tuple[Table, Table] | None]:
    """Check that every rank brings the same ``header``.

    Row r of ``numbers [W, n]`` goes to rank r. Returns the rows that arrive, if they are on a GPU; and with ``read``,
    as lists, those sent and those that arrived. Either may have more columns. Without ``read`` the check is a device
    assertion. Without ``by_pool`` the message goes by the process group, even if the group has a faster pool.
    On a GPU, with ``read``, the columns of ``rider`` go along unread, and come last in the rows that arrive.
    """
    if group in _cut_short:
        raise RuntimeError(
            f"An earlier collective of ep_ops was cut short on this rank ({_cut_short[group]}), and the other ranks "
            "may still be waiting in it. Make a new process group."
        )
    width = 0 if numbers is None else numbers.shape[1]
    if values.host_can_read(like):  # in Python's own numbers, since a small exchange would feel each call of torch
        rest = [0] * (NUMBERS - width) + [1, *header.numbers()]
        sent = [rest] * group.size() if numbers is None else [row + rest for row in numbers.tolist()]
        try:
            messages = (pool.swap if by_pool else groups.swap_numbers)(sent, group)
        except Mismatch:
            raise disagreement(group, header) from None
        on_device = None
    else:
        message = header.message(like, group.size(), NUMBERS + 1)
        if read:
            message[:, _READING].fill_(1)
        if numbers is not None:
            message[:, :width] = numbers
        on_device = groups.swap(message if rider is None else torch.cat([message, rider], 1), group)
        if not read:
            assert_same(group, header, on_device[:, DIGEST], message[:, DIGEST])
            return on_device, None
        sent, messages = torch.stack([message, on_device[:, : message.shape[1]]]).cpu().tolist()
    if differ(messages):
        if all(row[_READING] for row in messages):
            raise disagreement(group, header)
        # The others have gone on to a device assertion, and will not answer.
        others = [rank for rank, row in enumerate(messages) if row[DIGEST] != messages[group.rank()][DIGEST]]
        raise ValueError(f"The ranks disagree: {_own(group, header)}, unlike {name_ranks(others)}.")
    return on_device, (sent, messages)


def assert_same(group: "dist.ProcessGroup", header: Header, digests: Tensor, own: Tensor) -> None:
    message = f"ep_ops: the ranks disagree on the plan or the call; {_own(group, header)}"
    values.assert_on_device((digests == own).all(), message)


def _own(group: "dist.ProcessGroup", header: Header) -> str:
    return f"rank {group.rank()} has {header}"


@contextlib.contextmanager
def in_step(group: "dist.ProcessGroup", header: Header, like: Tensor, report: "Report | None" = None) -> Iterator[None]:
    """For a block that starts collectives whose sizes follow from ``header``. On CPU the ranks compare it first.

    Allocate before the block. A rank that leaves it early can use the group no more: its next message would meet the
    peers' payload.
    """
    if not values.host_can_read(like):
        yield
        return
    agreed = False
    try:
        if report is not None and not report.heard:
            report.swap()
        else:
            agree(group, header, like, read=True)
        agreed = True
        yield
    except BaseException as error:
        if agreed or not isinstance(error, Exception):  # Ctrl-C surfaces once the wait for the message is over
            _cut_short[group] = repr(error)
        raise


class Report:
    """What a rank tells each other rank of its routing, with the header of the call that makes the plan.

    The plan's identity follows from every rank's routing, and not from a count of plans. So a plan that a checkpoint
    or a CUDA graph makes again has the identity that it had.
    """

    identity: Tensor
    splits: Table
    # On a GPU, in dropless mode: what goes along, and then what came; the room that this rank needs, and the most.
    rider: Tensor | None = None
    need: Tensor | None = None
    most_need = 0

    def __init__(self, numbers: Tensor, ids: Tensor, call: list[str], terms: Terms, group: str) -> None:
        self.group, self.numbers, self.terms, self.heard = groups.resolve(group), numbers, terms, False
        self.tokens, top_k = ids.shape
        self.header = Header((*call, *pack_header("", {"top-k": top_k, **terms._asdict()})[2:]))

    def swap(self) -> None:
        """In a message of its own. In dropless mode this is the plan's one host read."""
        dropless, numbers = self.terms.capacity_factor is None, self.numbers
        if self.need is not None:  # any number but zero says that this rank reads
            numbers = torch.cat([numbers, (self.need + 1).expand(numbers.shape[0], 1)], 1)
        on_device, host = agree(self.group, self.header, numbers, read=dropless, numbers=numbers, rider=self.rider)
        if host is None:
            assert on_device is not None
            self.hear(on_device[:, FACTS])
            return
        (sent, *_), (received, routes, culprits, tokens, digests, needs, *_) = (_columns(table) for table in host)
        if self.rider is not None and on_device is not None:
            self.rider, self.most_need = on_device[:, on_device.shape[1] - self.rider.shape[1] :], max(needs) - 1
        _check(culprits, tokens, self.terms.num_experts, self.terms.max_tokens)
        self.splits, self.heard = [sent, received, routes], True
        self.identity = self.numbers.new_full((), wrapped(sum(digests) + self.header.digest))

    def hear(self, facts: Tensor) -> None:
        """In bounded mode, with no host read."""
        num_experts, _, max_tokens = self.terms
        assert max_tokens is not None
        if self.tokens > max_tokens:
            raise ValueError(_too_many_tokens({self.group.rank(): self.tokens}, max_tokens))
        values.assert_on_device((facts[:, 0] == -1).all(), f"On some rank, {checks.bad_id_message(num_experts)}")
        values.assert_on_device((facts[:, 1] <= max_tokens).all(), f"Some rank has T > max_tokens={max_tokens}")
        self.identity, self.heard = facts[:, 2].sum() + self.header.digest, True


def _columns(table: Table) -> Table:
    return [list(column) for column in zip(*table, strict=True)]


def exchange_reports(report: Report) -> tuple[Tensor, Tensor, Tensor]:
    report.swap()
    like = report.numbers
    if report.terms.capacity_factor is not None:
        return like.new_empty(0), like.new_empty(0), report.identity
    source_ends = torch.tensor(list(itertools.accumulate(report.splits[1])), device="cpu")
    return source_ends.to(like.device, non_blocking=True), torch.tensor(report.splits, device="cpu"), report.identity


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
