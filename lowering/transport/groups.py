"""Process groups by name, their collectives, and the private names of torch that those need.

An op's arguments and a plan can hold a name, but not a group.
"""

import contextlib
import datetime
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.meta.exchange import level_name, read_level_name

_c10d: Any = dist.distributed_c10d
_levels: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]]" = weakref.WeakKeyDictionary()
_moves: "weakref.WeakKeyDictionary[dist.ProcessGroup, bool]" = weakref.WeakKeyDictionary()
_held: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[Callable[[], None]]]" = weakref.WeakKeyDictionary()


def resolve(name: str) -> "dist.ProcessGroup":
    """The group called ``name``, through a registry that torch keeps private."""
    if level := read_level_name(name):
        if (found := levels(resolve(level[0])).get(name)) is None:
            raise RuntimeError(
                f"This process has not made the groups of ranks_per_node={level[2]}. On all ranks, first apply "
                "ExpertParallel or call make_plan with that option."
            )
        return found
    try:
        group: dist.ProcessGroup = _c10d._resolve_process_group(name)
    except RuntimeError as error:
        raise RuntimeError(f"The plan's process group {name!r} no longer exists. Make a new plan.") from error
    return group


def levels(group: "dist.ProcessGroup") -> dict[str, "dist.ProcessGroup"]:
    """This rank's nodes and rails within ``group``, by name."""
    return _levels.setdefault(group, {})


def make_levels(whole: "dist.ProcessGroup", ranks_per_node: int) -> None:
    """Make this rank's node and rail. All ranks of ``whole`` call this together, and never from inside an op."""
    for level in ("rail", "node"):
        name = level_name(whole.group_name, level, ranks_per_node)
        levels(whole)[name] = _new_level(whole, name, level, ranks_per_node)


def _new_level(whole: "dist.ProcessGroup", name: str, level: str, ranks_per_node: int) -> "dist.ProcessGroup":
    # Not new_group. It needs every rank of the job or, with local synchronization, ranks that are in equally many
    # groups. And from a default group that is bound to a device, NCCL would split the new one with every rank's help.
    node, index = divmod(whole.rank(), ranks_per_node)
    members, first = dist.get_process_group_ranks(whole), node * ranks_per_node
    ranks = members[first : first + ranks_per_node] if level == "node" else members[index::ranks_per_node]
    own = index if level == "node" else node
    world, seconds = _c10d._get_default_group(), timeout(whole, control_device(whole))
    with contextlib.ExitStack() as stack:
        if world.bound_device_id is not None:
            stack.callback(setattr, world, "bound_device_id", world.bound_device_id)
            world.bound_device_id = None
        arguments = len(ranks), own, ranks, dist.get_backend(whole), _c10d._get_default_store(), f"{name}/{ranks[0]}"
        group: dist.ProcessGroup
        group, _ = _c10d._new_process_group_helper(*arguments, timeout=datetime.timedelta(seconds=seconds))
    _c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group


def held(group: "dist.ProcessGroup") -> list[Callable[[], None]]:
    """The functions that start the all-to-alls whose headers have been compared, but that are held back."""
    return _held.setdefault(group, [])


def moves_data(group: "dist.ProcessGroup") -> bool:
    """False for torch's fake group. Its collectives write no results, so the wrappers below fill those in."""
    moves = _moves.get(group)
    return _moves.setdefault(group, str(dist.get_backend(group)) != "fake") if moves is None else moves


def swap(table: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Send row r of ``table [W, n]`` to rank r, and return the rows that arrive, by source."""
    arrived = table.clone()  # a fake group leaves this as it is: each peer then seems to send what it was sent
    if moves_data(group):
        dist.all_to_all_single(arrived, table, group=group)
    return arrived


def swap_numbers(table: list[list[int]], group: "dist.ProcessGroup") -> list[list[int]]:
    return swap(torch.tensor(table, dtype=torch.int64, device="cpu"), group).tolist()


def all_to_all(
    arrived: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], group: "dist.ProcessGroup"
) -> Callable[[], object]:
    """Start moving contiguous rows, as bytes because gloo knows few dtypes. Returns the function that waits."""
    if not moves_data(group) or sent.shape[1] == 0:
        return arrived.zero_
    work = dist.all_to_all_single(_bytes(arrived), _bytes(sent), incoming, outgoing, group=group, async_op=True)
    assert work is not None
    return work.wait


def _bytes(rows: Tensor) -> Tensor:
    return rows.view(-1).view(torch.uint8).view(rows.shape[0], rows.shape[1] * rows.element_size())


def all_reduce(total: Tensor, group: "dist.ProcessGroup") -> None:
    """Sum in place."""
    if moves_data(group):
        dist.all_reduce(total, group=group)


def functional_collective(name: str, part: Tensor, *args: object) -> Tensor:
    """One of torch's traceable collectives, waited for. The last of ``args`` is a group's name."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(getattr(collectives, name)(part.contiguous(), *args))


def timeout(group: "dist.ProcessGroup", device: torch.device) -> float:
    """The seconds that the group's collectives on ``device`` wait for a peer, which torch keeps private."""
    try:
        return group._get_backend(device).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):  # a backend written in Python has no options
        return dist.constants.default_pg_timeout.total_seconds()


def control_device(group: "dist.ProcessGroup") -> torch.device:
    """A device that the group's collectives take; the CPU if it is one."""
    return torch.device(_c10d._get_object_coll_device(group))


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
