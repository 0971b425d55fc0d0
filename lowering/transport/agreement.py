"""Makes ranks that disagree fail together, before any payload moves.

Without this, gloo returns garbage if a peer sends too little and aborts if it sends too much, and NCCL hangs. So every
step, on every device, first swaps a message of one fixed size: its header, and a few numbers. Even if a rank has
skipped a call, its message meets another of the same size. A CPU reads the messages and raises; a GPU asserts on the
device. A plan's numbers are its *report*: how much the rank will send, whether its input is bad, and a hash of its ids.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.groups import name_ranks
from ep_ops.lowering.transport.header import COMPARED, LAYER, SERIAL, Header, differ, disagreement, wrapped
from ep_ops.lowering.transport.one_sided import pool
from ep_ops.lowering.transport.one_sided.memory import Mismatch
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import REPORT_FIELDS, Report, pack_fields

Table = list[list[int]]
_READING = REPORT_FIELDS  # the column after the numbers: whether the sender's host reads what arrives

_cut_short = weakref.WeakKeyDictionary["dist.ProcessGroup", str]()  # the exception that left a group out of step
_side_streams = weakref.WeakKeyDictionary["dist.ProcessGroup", dict[torch.device, torch.cuda.Stream]]()


class Agreement:
    """One step's message, and the check that every rank brings the same ``header``.

    Args:
        like: is on the step's device.
        numbers: ``[W, n]``, of which row r goes to rank r.
        read: on a GPU too, the host reads the messages, and the check is an exception.
        by_pool: on CPU, the message may go through the group's shared memory.

    Attributes:
        message: on a GPU, all that the check reads. It is written at once, so another stream can run the check.
        sent, arrived: the rows of the messages, once the host has read them.
        serial: the step's number, once the check has run.
        join: makes the stream that entered :meth:`on_side_stream` wait for the work there.
    """

    message: Tensor | None = None
    sent: Table
    arrived: Table
    serial: int | Tensor = 0
    join: Callable[[], object] = staticmethod(lambda: None)

    def __init__(
        self,
        group: "dist.ProcessGroup",
        header: Header,
        like: Tensor,
        numbers: Tensor | None = None,
        *,
        read: bool = False,
        by_pool: bool = True,
    ) -> None:
        self.group, self.header, self.numbers, self._read, self._by_pool = group, header, numbers, read, by_pool
        if values.host_can_read(like):
            return
        self.message = header.message(like, group.size(), _READING + 1)
        if read:
            self.message[:, _READING].fill_(1)
        if numbers is not None:
            self.message[:, : numbers.shape[1]] = numbers

    def check(self) -> Tensor | None:
        """Swap the messages, and compare them. Returns those that arrive, if the host does not read them."""
        group = self.group
        if group in _cut_short:
            raise RuntimeError(
                f"An earlier collective of ep_ops was cut short on this rank ({_cut_short[group]}), and the other "
                "ranks may still be waiting in it. Make a new process group."
            )
        if self.message is None:
            self._swap_on_host()
        elif self._read:
            self.sent, self.arrived = torch.stack([self.message, groups.swap(self.message, group)]).cpu().tolist()
        else:
            arrived = groups.swap(self.message, group)
            message = f"ep_ops: the ranks disagree on the layer, the plan or the call; {self._own()}"
            values.assert_on_device((arrived[:, COMPARED] == arrived[0, COMPARED]).all(), message)
            self.serial = arrived[0, SERIAL].float()
            return arrived
        if differ(self.arrived):
            if all(row[_READING] for row in self.arrived):
                raise disagreement(group, self.header)
            # The others have gone on to a device assertion, and will not answer.
            others = [rank for rank, row in enumerate(self.arrived) if differ([row, self.sent[0]])]
            raise ValueError(f"The ranks disagree: {self._own()}, unlike {name_ranks(others)}.")
        self.serial = self.arrived[0][SERIAL]
        return None

    def _own(self) -> str:
        return f"rank {self.group.rank()} has {self.header}"

    def _swap_on_host(self) -> None:
        """This uses lists of ints, because each call of torch would add noticeably to a small exchange's time."""
        rows = [[]] * self.group.size() if self.numbers is None else self.numbers.tolist()
        rest = [0] * (_READING - len(rows[0])) + [1, *self.header.numbers()]
        self.sent = [row + rest for row in rows]
        try:
            self.arrived = (pool.swap if self._by_pool else groups.swap_numbers)(self.sent, self.group)
        except Mismatch:
            raise disagreement(self.group, self.header) from None

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Run the check, and then a block that starts collectives whose sizes follow from the header.

        Allocate before the block. A rank that leaves it early cannot use the group again, because its next message
        would meet the peers' payload.
        """
        agreed = False
        try:
            self.check()
            agreed = True
            yield
        except BaseException as error:
            if agreed or not isinstance(error, Exception):  # Ctrl-C surfaces once the wait for the message is over
                _cut_short[self.group] = repr(error)
            raise

    @contextlib.contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """On a GPU, run the block on the group's side stream, after the current stream's work so far.

        A header waits for the slowest rank, and behind the payloads that are still on the link. On the stream of the
        GEMMs, its assertion would hold them up that long. A payload must start in the same block, after the assertion,
        or NCCL could meet unequal sizes.
        """
        if self.message is None or not self.message.is_cuda or not groups.moves_data(self.group):
            yield
            return
        device, streams = self.message.device, _side_streams.setdefault(self.group, {})
        side = streams.get(device) or streams.setdefault(device, torch.cuda.Stream(device, priority=-1))
        current = torch.cuda.current_stream(device)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            # An exchange that is never finished joins too, before the allocator can hand out the message's memory.
            # record_stream would leave an event pending, which the pools of Inductor's CUDA graphs do not allow.
            done = side.record_event()
            self.join = join = weakref.finalize(self, lambda kept_alive: current.wait_event(done), self.message)
            join.atexit = False


class ReportAgreement(Agreement):
    """What a rank tells each other rank of its routing, with the header of the call that makes the plan.

    The plan's identity follows from the layer and every rank's routing, and not from a count of plans. So a plan that
    a checkpoint or a CUDA graph makes again has the identity that it had. In dropless mode the check is the plan's one
    host read.
    """

    numbers: Tensor
    identity: Tensor
    splits: Table

    def __init__(self, report: Report, ids: Tensor, call: list[str], group: str) -> None:
        self.limits, (self.tokens, top_k) = report, ids.shape
        limits = {name: getattr(report, name) for name in ("num_experts", "capacity_factor", "max_tokens")}
        header = Header((*call, *pack_fields({"top-k": top_k, **limits})), layer=report.layer)
        dropless = report.capacity_factor is None
        super().__init__(groups.resolve(group), header, report.report, report.report, read=dropless)

    def check(self) -> None:
        num_experts, max_tokens = self.limits.num_experts, self.limits.max_tokens
        on_device = super().check()
        if on_device is None:
            received, routes, culprits, tokens, digests, *_ = map(list, zip(*self.arrived, strict=True))
            if bad := [f"{culprit} on rank {rank}" for rank, culprit in enumerate(culprits) if culprit != -1]:
                raise checks.BadId(f"{checks.bad_id_message(num_experts)}: {', '.join(bad[:8])}.")
            _check_tokens(enumerate(tokens), max_tokens)
            self.splits = [[row[0] for row in self.sent], received, routes]
            identity = wrapped(sum(digests) + self.header.digest + self.sent[0][LAYER])
            self.identity = self.numbers.new_full((), identity)
            return
        assert max_tokens is not None
        _check_tokens([(self.group.rank(), self.tokens)], max_tokens)
        _, _, bad_ids, lengths, hashes, *_ = on_device.unbind(1)
        values.assert_on_device((bad_ids == -1).all(), f"On some rank, {checks.bad_id_message(num_experts)}")
        values.assert_on_device((lengths <= max_tokens).all(), f"Some rank has T > max_tokens={max_tokens}")
        self.identity = hashes.sum() + on_device[0, LAYER] + self.header.digest


def exchange_reports(report: ReportAgreement) -> tuple[Tensor, Tensor, Tensor]:
    report.check()
    like = report.identity
    if report.limits.capacity_factor is not None:
        return like.new_empty(0), like.new_empty(0), report.identity
    source_ends = torch.tensor(list(itertools.accumulate(report.splits[1])), device="cpu")
    return source_ends.to(like.device, non_blocking=True), torch.tensor(report.splits, device="cpu"), report.identity


def received_sizes(splits: Tensor, experts: int, align: int, pad_empty: bool) -> tuple[int, int]:
    _, tokens, routes = splits.sum(1).tolist()
    checks.row_count("This rank's part of the routes", routes)
    rows = checks.padded_rows("topk_ids", max(routes, sizes.MIN_ROUTED_SIZE), experts, align, pad_empty)
    return max(tokens, sizes.MIN_ROUTED_SIZE), rows


def _check_tokens(by_rank: Iterable[tuple[int, int]], max_tokens: int | None) -> None:
    if max_tokens is not None and (over := [f"{n} tokens on rank {rank}" for rank, n in by_rank if n > max_tokens]):
        raise ValueError(
            f"topk_ids has {', '.join(over[:8])}, but max_tokens is {max_tokens}. Raise max_tokens, or split the batch."
        )
