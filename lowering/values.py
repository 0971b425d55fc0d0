"""Checks on tensor values: an exception where the host can read them, a device assertion where it must not."""

import torch
from torch import Tensor

from ep_ops.meta import checks

MAX_MESSAGE_BYTES = 254  # CUDA refuses a longer message, even if the assertion holds


def host_can_read(tensor: Tensor) -> bool:
    """Whether reading ``tensor`` costs no device sync. A tensor that is being traced has no values at all."""
    return tensor.device.type == "cpu" and type(tensor) is Tensor


def assert_on_device(ok: Tensor, message: str) -> None:
    """Fail without a host read if the one element of ``ok`` is zero."""
    torch._assert_async(ok, message.encode()[:MAX_MESSAGE_BYTES].decode(errors="ignore"))


# The same assertion as a call, for where Inductor would compile it away. The declared write keeps it in the graph.
_library = torch.library.Library("ep_ops", "FRAGMENT")
_library.define("opaque_assert(Tensor(a!) ok, str message) -> ()", tags=(torch.Tag.flexible_layout,))
_library.impl("opaque_assert", assert_on_device, "CompositeExplicitAutograd")
opaque_assert = torch.ops.ep_ops.opaque_assert.default


def valid_ids(ids: Tensor, num_experts: int, name: str = "topk_ids") -> Tensor:
    """``ids [T, K]`` as int64. A bad id is an error; where that comes late, the id acts as -1 until then."""
    ids = ids.long()
    bad, message = (ids < -1) | (ids >= num_experts), checks.bad_id_message(num_experts, name)
    if not host_can_read(ids):
        assert_on_device(~bad.any(), message)
        return ids.masked_fill(bad, -1)
    if bad.any():
        token, k = bad.nonzero()[0].tolist()
        raise checks.BadId(f"{message}: {name}[{token}, {k}] is {int(ids[token, k])}.")
    return ids


def group_ranges(offsets: Tensor, rows: int) -> list[tuple[int, int]]:
    """Each group's ``(start, end)``, read on the host and checked."""
    ends = offsets.tolist()
    ranges = list(zip([0, *ends], ends, strict=False))
    for group, (start, end) in enumerate(ranges):
        if not start <= end <= rows:
            raise ValueError(
                f"{checks.BAD_OFFSETS_MESSAGE}: offsets[{group}] is {end}, after {start}, and there are {rows} rows."
            )
    return ranges
