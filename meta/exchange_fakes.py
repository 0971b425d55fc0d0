"""The fake implementations of the ops that plan an exchange between ranks, and make it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_ops.meta import fakes, sizes, wire
from ep_ops.meta.exchange import REPORT_FIELDS, Exchange
from ep_ops.meta.sizes import static


def plan_sends(
    ids: Tensor, num_experts: int, ranks: int, rank: int, routes_per_rank: int | None, tokens_per_rank: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The kept ids plus one (so zeros are no route), ``send_of_token``, ``token_of_send``, the report, ``dropped``."""
    tokens, top_k = ids.shape[0], static(ids.shape[1])
    return (
        ids.new_empty((tokens, top_k), dtype=torch.int32),
        ids.new_empty((tokens, top_k), dtype=torch.int32),
        ids.new_empty(sizes.max_sends(tokens, top_k, ranks, tokens_per_rank), dtype=torch.int32),
        ids.new_empty((ranks, REPORT_FIELDS), dtype=torch.int64),
        ids.new_empty((), dtype=torch.int64),
    )


def exchange_reports(report: Tensor, dropless: bool) -> tuple[Tensor, Tensor, Tensor]:
    """``source_ends [W]``, where each rank's tokens end among the received ones, ``splits [3, W]``, and the identity.

    ``splits`` counts tokens sent, tokens received and routes received, on the host. Bounded mode has no use for either,
    and gets empty tensors on the device, so that CUDA graphs see no host tensor.
    """
    ranks = static(report.shape[0])
    splits = report.new_empty((3, ranks), device="cpu") if dropless else report.new_empty(0)
    return report.new_empty(ranks if dropless else 0), splits, report.new_empty(())


def received_sizes() -> tuple[int, int]:
    """The number of tokens received, and R, which only the data knows.

    R is a symbol of its own. From a formula of the routes, Inductor cannot recover their number in the backward graph.
    """
    context = torch.library.get_ctx()
    return context.new_dynamic_size(min=sizes.MIN_ROUTED_SIZE), context.new_dynamic_size(min=sizes.MIN_ROUTED_SIZE)  # type: ignore[return-value]


def plan_received(
    ids: Tensor, source_ends: Tensor, num_experts: int, rank: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As ``sort_routes`` over this rank's experts, and then ``recv_counts [e, W]``.

    Tokens past ``source_ends[-1]`` have no routes, whatever their ids.
    """
    ranks = static(source_ends.shape[0])
    layout = fakes.sort_routes(ids, num_experts // ranks, align, pad_empty, rows)
    return *layout, ids.new_empty((num_experts // ranks, ranks), dtype=torch.int64)


def start_exchange(x: Tensor) -> Tensor:
    """The handle of an exchange in flight. Its value is the exchange's serial number."""
    static(x.shape[1])
    return x.new_empty((), dtype=torch.float32)


def arriving_rows(exchange: Exchange, back: bool) -> int:
    """N, the received tokens; or on the way back T, this rank's own."""
    return exchange.send_of_token.shape[0] if back else exchange.received


def finish_exchange(
    handle: Tensor, layout: Sequence[wire.Part], back: bool, exchange: Exchange, reported: bool
) -> list[Tensor]:
    """The parts of one message and, if it was ``reported``, the plan's identity.

    On the way out, the first part stays in the rows that it came in.
    """
    parts = [handle.new_empty((arriving_rows(exchange, back), width), dtype=dtype) for width, dtype in layout]
    if not back:
        pitch = wire.pitch(layout) // parts[0].element_size()
        parts[0] = parts[0].new_empty_strided(parts[0].shape, (max(pitch, 1), 1))
    return [*parts, handle.new_empty((), dtype=torch.int64)] if reported else parts


def plan_shuffle(splits: Tensor, ranks: int, packed_rows: int, spread_rows: int) -> tuple[Tensor, ...]:
    """The layout of ``all_to_all_2d``, in either direction.

    Returns the splits from the other side, ``out_offsets``, the host's ``splits [2, W]``, the identity map of
    ``packed_rows`` rows, and both maps between the received order and the expert-major one.
    """
    cells = static(splits.shape[0])
    return (
        splits.new_empty(cells),
        splits.new_empty(cells),
        splits.new_empty((2, ranks), dtype=torch.int64, device="cpu"),
        splits.new_empty(packed_rows, dtype=torch.int32),
        splits.new_empty(spread_rows, dtype=torch.int32),
        splits.new_empty(spread_rows, dtype=torch.int32),
    )
