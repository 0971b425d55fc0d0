"""Fake implementations of the ops that plan and make exchanges between ranks.

A *slot* is a place in a rank's send order: by destination rank, then token. ``slot_of_token [T, K]`` lists a token's
slots in rank order, with -1 between them; ``token_of_slot`` is its inverse, as flat indices. The pair works like
``row_of_route`` and ``route_of_row``, so the row movers pack and sum the exchanged tokens too.
"""

import torch
from torch import Tensor

from ep_ops.meta import fakes, sizes
from ep_ops.meta.sizes import static

REPORT_FIELDS = 3  # for each destination: tokens, routes, and one bad id or else -1


def plan_sends(
    ids: Tensor, num_experts: int, ranks: int, routes_per_rank: int | None, tokens_per_rank: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The kept ids plus one (so zeros are no route), ``slot_of_token``, ``token_of_slot``, the report, ``dropped``."""
    tokens, top_k = ids.shape[0], static(ids.shape[1])
    return (
        ids.new_empty((tokens, top_k), dtype=torch.int32),
        ids.new_empty((tokens, top_k), dtype=torch.int32),
        ids.new_empty(sizes.send_slots(tokens, top_k, ranks, tokens_per_rank), dtype=torch.int32),
        ids.new_empty((ranks, REPORT_FIELDS), dtype=torch.int64),
        ids.new_empty((), dtype=torch.int64),
    )


def exchange_reports(report: Tensor, tokens_per_rank: int | None) -> tuple[Tensor, Tensor]:
    """``source_ends [W]``, where each rank's tokens end among the received ones, and ``splits [3, W]``.

    ``splits`` counts tokens sent, tokens received and routes received, on the host. Bounded mode has no use for it,
    and gets an empty tensor on the device, so that CUDA graphs see no host tensor.
    """
    ranks = static(report.shape[0])
    splits = report.new_empty((3, ranks), device="cpu") if tokens_per_rank is None else report.new_empty(0)
    return report.new_empty(ranks), splits


def received_sizes(splits: Tensor, experts: int, align: int, pad_empty: bool) -> tuple[int, int]:
    """The number of tokens received, and R, which only the data knows.

    R is a symbol of its own. From a formula of the routes, Inductor cannot recover their number in the backward graph.
    """
    context = torch.library.get_ctx()
    return context.new_dynamic_size(min=sizes.MIN_ROUTED_SIZE), context.new_dynamic_size(min=sizes.MIN_ROUTED_SIZE)  # type: ignore[return-value]


def plan_received(
    ids: Tensor, source_ends: Tensor, num_experts: int, rank: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As ``sort_routes`` over this rank's experts, and then ``recv_counts [e, W]``."""
    ranks = static(source_ends.shape[0])
    layout = fakes.sort_routes(ids, num_experts // ranks, align, pad_empty, rows)
    return *layout, ids.new_empty((num_experts // ranks, ranks), dtype=torch.int64)


def ticket(x: Tensor) -> Tensor:
    """Stands for an exchange in flight. Its value is 1."""
    static(x.shape[1])
    return x.new_empty((), dtype=torch.float32)


def arrival(like: Tensor, slot_of_token: Tensor, received: int, back: bool, width: int, dtype: torch.dtype) -> Tensor:
    """The received tokens ``[N, D]`` or, on the way back, this rank's own ``[T, D]``."""
    return like.new_empty((slot_of_token.shape[0] if back else received, width), dtype=dtype)


def plan_shuffle(splits: Tensor, ranks: int, packed_rows: int, spread_rows: int) -> tuple[Tensor, ...]:
    """The layout of ``all_to_all_2d``, in either direction.

    Returns the splits from the other side, ``out_offsets``, the host's ``splits [2, W]``, the identity send order of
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
