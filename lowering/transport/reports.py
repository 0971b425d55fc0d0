"""The exchange at the start of every plan: how much each rank will send, and whether any rank's input is bad."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import agreement, groups
from ep_ops.meta import checks, sizes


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
    terms = (
        f"the call=make_plan; num_experts={num_experts}; top-k={top_k}; capacity_factor={capacity_factor}; "
        f"max_tokens={max_tokens}; transport={transport}"
    )
    numbers = F.pad(report, (0, 1), value=tokens)
    arrived, host = agreement.agree(group, terms, report, read=tokens_per_rank is None, numbers=numbers)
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
    checks.row_count("This rank's share of the routes", routes)
    rows = checks.padded_rows("topk_ids", max(routes, sizes.MIN_ROUTED_SIZE), experts, align, pad_empty)
    return max(tokens, sizes.MIN_ROUTED_SIZE), rows


def _check(culprits: list[int], tokens: list[int], num_experts: int, max_tokens: int | None) -> None:
    bad = [f"{culprit} on rank {rank}" for rank, culprit in enumerate(culprits) if culprit != -1]
    if bad:
        raise ValueError(f"{checks.bad_id_message(num_experts)}: {', '.join(bad[:8])}.")
    if max_tokens is not None and max(tokens) > max_tokens:
        raise ValueError(_too_many_tokens({r: n for r, n in enumerate(tokens) if n > max_tokens}, max_tokens))


def _too_many_tokens(tokens: dict[int, int], max_tokens: int) -> str:
    listed = ", ".join(f"{count} tokens on rank {rank}" for rank, count in list(tokens.items())[:8])
    return f"topk_ids has {listed}, but max_tokens is {max_tokens}. Raise max_tokens, or split the batch."
