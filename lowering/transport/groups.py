"""Process groups by name. An op's arguments and a plan can hold a name, but not a group."""

import torch
import torch.distributed as dist
from torch import Tensor


def resolve(name: str) -> "dist.ProcessGroup":
    """The group called ``name``, through a registry that torch keeps private."""
    try:
        return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise RuntimeError(f"The plan's process group {name!r} no longer exists. Make a new plan.") from error


def is_pretended(group: "dist.ProcessGroup") -> bool:
    """Whether this is torch's fake group, whose collectives move no data."""
    return str(dist.get_backend(group)) == "fake"


def swap(table: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Send row r of ``table [W, n]`` to rank r, and return the rows that arrive, by source."""
    arrived = table.clone()  # a pretended group leaves this as it is: every peer is then a mirror
    if not is_pretended(group):
        dist.all_to_all_single(arrived, table, group=group)
    return arrived


def timeout(group: "dist.ProcessGroup", device: torch.device) -> float:
    """The seconds that the group's collectives on ``device`` wait for a peer, which torch keeps private."""
    try:
        return group._get_backend(device).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):  # a backend written in Python has no options
        return dist.constants.default_pg_timeout.total_seconds()


def control_device(group: "dist.ProcessGroup") -> torch.device:
    """A device that the group's collectives take; the CPU if it is one."""
    return torch.device(dist.distributed_c10d._get_object_coll_device(group))


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
