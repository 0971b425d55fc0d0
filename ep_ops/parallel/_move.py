"""Moves a DTensor whose first dimension is slots to another order, through memory that is reserved beforehand."""

import contextlib
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ep_ops._weights.base import parts_of
from ep_ops._weights.packed import PackedTensor
from ep_ops.lowering.placement import Order, holders, shard_range
from ep_ops.lowering.transport import groups
from ep_ops.parallel._ranks import Ranks

Key = TypeVar("Key")


def check_movable(name: str, tensor: object, order: Order, mesh: DeviceMesh) -> DTensor:
    """``tensor``, if it has one index of its first dimension for each slot of ``order``, divided over ``mesh``."""
    length = sum(map(len, order))
    if not isinstance(tensor, DTensor) or tensor.dim() == 0 or tensor.shape[0] != length:
        got = f"a {type(tensor).__name__}" + (f" of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "")
        raise ValueError(f"{name} is {got}; to follow its experts it must be a DTensor [{length}, ...].")
    if (kind := type(tensor.to_local())) not in (Tensor, torch.nn.Parameter, PackedTensor):
        raise ValueError(f"{name} holds a {kind.__name__}; only plain tensors and PackedTensors can change slots.")
    ranks = list(map(dist.get_process_group_ranks, _dividing_groups(tensor)))
    if len(ranks) not in (1, 2) or ranks[-1] != dist.get_process_group_ranks(mesh.get_group(0)):
        raise ValueError(
            f"{name} is placed as {tensor.placements} on {tensor.device_mesh}; it must be Shard(0) on the experts' "
            "ranks, as its parameter is."
        )
    return tensor


def local_slots(tensor: DTensor, slots: int) -> range:
    """Which of this rank's ``slots`` its local tensor holds: all, unless FSDP divides them further."""
    group = _fsdp_group(tensor)
    return range(slots) if group is None else shard_range(slots, group.size(), group.rank())


def _dividing_groups(tensor: DTensor) -> list[dist.ProcessGroup]:
    """The groups that divide the slots: FSDP's if it does, then the experts'."""
    dims = [dim for dim, placement in enumerate(tensor.placements) if getattr(placement, "dim", None) == 0]
    return list(map(tensor.device_mesh.get_group, dims))


def _fsdp_group(tensor: DTensor) -> dist.ProcessGroup | None:
    dividing = _dividing_groups(tensor)
    return dividing[0] if len(dividing) > 1 else None


class _Transfers(NamedTuple):
    """One rank's part in a move. An expert always comes from its first copy."""

    slots: int  # how many the rank has before
    kept: dict[int, int]  # new slot: old slot
    sent: list[list[int]]  # for each rank, old slots
    received: list[list[int]]  # for each rank, new slots

    @property
    def rows(self) -> tuple[int, int, int]:
        """How many rows of scratch memory the old values need, then those that leave, then those that arrive."""
        return self.slots, sum(map(len, self.sent)), sum(map(len, self.received))


@functools.lru_cache(maxsize=8)  # a layer's weights, gradients and optimizer state all go the same way
def _transfers(before: Order, after: Order, rank: int) -> _Transfers:
    found, copies = _Transfers(len(before[rank]), {}, [[] for _ in after], [[] for _ in after]), holders(before)
    for to, experts in enumerate(after):
        for slot, expert in enumerate(experts):
            if expert < 0:
                continue
            source, old_slot = copies[expert][0]
            if source == to == rank:
                found.kept[slot] = old_slot
            elif source == rank:
                found.sent[to].append(old_slot)
            elif to == rank:
                found.received[source].append(slot)
    return found


class Move:
    """``tensor`` from the order ``before`` to ``after``, with zeros in empty slots. Every rank of its mesh takes part.

    It moves one plain ``part`` of the tensor into that of ``result``. Call :func:`reserve` before ``apply``.
    """

    scratch: Tensor

    @torch.no_grad()
    def __init__(
        self, tensor: DTensor, before: Order, after: Order, mesh: DeviceMesh, result: DTensor, part: int
    ) -> None:
        self.tensor, self.before, self.after, self.mesh = tensor, before, after, mesh
        self.result, self.in_place = result, result is tensor
        rank = mesh.get_local_rank()
        self._slots = local_slots(tensor, len(before[rank]))
        self._new_slots = local_slots(tensor, len(after[rank]))
        self._source, self._target = (plain_parts(each)[part] for each in (tensor, self.result))
        self._forth = _transfers(before, after, rank)
        self._back = _transfers(after, before, rank) if self.in_place else self._forth
        self._row_bytes = math.prod(self._source.shape[1:]) * self._source.element_size()
        rows = 0 if self._source.is_meta else max(sum(self._forth.rows), sum(self._back.rows))
        self.scratch_bytes = rows * self._row_bytes
        self._written = False

    def describe(self) -> Hashable:
        """What must be equal on all ranks for their collectives to match."""
        orders = hash((self.before, self.after))
        return tuple(self.tensor.shape), str(self._source.dtype), self.tensor.is_meta, orders, self.in_place

    def apply(self) -> None:
        self._run(self._forth)

    def undo(self, *, finished: bool) -> None:
        if self.in_place and finished:
            self._run(self._back)
        elif self.in_place and self._written:
            old, _, _ = self._buffers(self._forth)
            with torch.inference_mode():
                self._target.copy_(old[self._slots.start : self._slots.stop])

    def _buffers(self, transfers: _Transfers) -> tuple[Tensor, ...]:
        rows = sum(transfers.rows)
        memory = self.scratch[: rows * self._row_bytes].view(self._source.dtype)
        return memory.view(rows, *self._source.shape[1:]).split(list(transfers.rows))

    @torch.inference_mode()  # the one mode in which every tensor can be written to
    def _run(self, transfers: _Transfers) -> None:
        if self._source.is_meta:
            return
        old, leaving, arriving = self._buffers(transfers)
        with contextlib.ExitStack() as stack:
            # These run in reverse order, and even if an earlier step has raised. So a rank that fails still takes part
            # in the collectives, and no other rank waits for it.
            stack.callback(self._exchange, leaving, arriving, transfers)
            stack.callback(_pack, leaving, old, transfers)
            stack.callback(self._gather, old)
            old[self._slots.start : self._slots.stop] = self._source  # the source may be offloaded to the CPU
        self._written = True
        self._write(old, arriving, transfers)

    def _gather(self, old: Tensor) -> None:
        """Fetch the slots that FSDP keeps on other ranks. A broadcast needs no memory of its own."""
        group = _fsdp_group(self.tensor)
        if group is not None and groups.moves_data(group):
            for part in range(group.size()):
                slots = shard_range(len(old), group.size(), part)
                if slots and self._row_bytes:
                    rows = old[slots.start : slots.stop].view(-1).view(torch.uint8)
                    dist.broadcast(rows, dist.get_global_rank(group, part), group=group)

    def _exchange(self, leaving: Tensor, arriving: Tensor, transfers: _Transfers) -> None:
        width = math.prod(leaving.shape[1:])
        buffers = arriving.view(len(arriving), width), leaving.view(len(leaving), width)
        incoming, outgoing = (list(map(len, slots)) for slots in (transfers.received, transfers.sent))
        groups.all_to_all(*buffers, incoming, outgoing, self.mesh.get_group())()

    def _write(self, old: Tensor, arriving: Tensor, transfers: _Transfers) -> None:
        rows = {slot: old[old_slot] for slot, old_slot in transfers.kept.items()}
        rows.update(zip((slot for slots in transfers.received for slot in slots), arriving, strict=True))
        torch.autograd.graph.increment_version(self.result)
        for place, slot in enumerate(self._new_slots):
            self._target[place] = rows.get(slot, 0)


def plain_parts(tensor: DTensor) -> list[Tensor]:
    """This rank's shard, or for packed weights the plain tensors inside it."""
    local = tensor.to_local()
    return parts_of(local) if isinstance(local, PackedTensor) else [local]


def moves_of(tensor: DTensor, before: Order, after: Order, mesh: DeviceMesh, *, copy: bool = False) -> list[Move]:
    """A move for each plain part of ``tensor``: in place, since compiled code, FSDP and CUDA graphs keep its address.

    With ``copy``, or if the shape changes, their ``result`` is a new tensor instead.
    """
    with torch.no_grad():
        result = tensor
        if copy or list(map(len, before)) != list(map(len, after)):
            result = _empty(tensor, after, mesh.get_local_rank())
        return [Move(tensor, before, after, mesh, result, part) for part in range(len(plain_parts(tensor)))]


def _pack(leaving: Tensor, old: Tensor, transfers: _Transfers) -> None:
    for place, slot in enumerate(slot for slots in transfers.sent for slot in slots):
        leaving[place] = old[slot]


def _empty(like: DTensor, order: Order, rank: int) -> DTensor:
    local, shape = like.to_local(), torch.Size((sum(map(len, order)), *like.shape[1:]))
    stride = torch.empty(shape, device="meta").stride()
    empty = local.new_empty(len(local_slots(like, len(order[rank]))), *local.shape[1:])
    result = DTensor.from_local(empty, like.device_mesh, like.placements, shape=shape, stride=stride)
    return cast(DTensor, result.to(local.device))  # from_local moves an offloaded shard to the mesh's device


def reserve(moves: Sequence[Move]) -> None:
    """Allocate the scratch memory that the moves share. Neither making them nor undoing them needs any more."""
    for device in {move.mesh.device_type for move in moves}:
        there = [move for move in moves if move.mesh.device_type == device]
        scratch = torch.empty(max(move.scratch_bytes for move in there), dtype=torch.uint8, device=device)
        for move in there:
            move.scratch = scratch


def reordered(tensors: Mapping[Key, DTensor], before: Order, after: Order, mesh: DeviceMesh) -> dict[Key, DTensor]:
    """Copies of ``tensors`` in the order ``after``, with the same placements."""
    ranks = Ranks(tensor.device_mesh for tensor in tensors.values() if not tensor.is_meta)
    with ranks.all_or_none():
        by_key = {key: moves_of(tensor, before, after, mesh, copy=True) for key, tensor in tensors.items()}
        moves = [move for its_moves in by_key.values() for move in its_moves]
        reserve(moves)
    ranks.apply(moves)
    return {key: its_moves[0].result for key, its_moves in by_key.items()}
