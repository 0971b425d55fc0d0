"""The plan: everything that follows from a routing."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ep_ops import _migrations
from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.meta.exchange import Exchange, SumGroup
from ep_ops.meta.operands import Routes

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, Placement


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PlanBase:
    """The fields that a :class:`Plan` shares with a deferred plan, which is made only as the tokens travel."""

    _group: str | None = None
    _layer: Tensor | None = None  # [] int64, with a group: the layer's number, which the ranks compare
    # From DTensor ids:
    _mesh: "DeviceMesh | None" = None
    _placements: "tuple[Placement, ...] | None" = None
    _all_tokens: Tensor | None = None  # [global T, 0]: a size, held where it can be symbolic

    def _token_groups(self) -> dict[str, int]:
        """The groups that the ids were sharded over, if they were a DTensor, and their sizes."""
        mesh, placements = self._mesh, self._placements
        if mesh is None or placements is None:
            return {}
        return {
            mesh.get_group(dim).group_name: mesh.size(dim) for dim, p in enumerate(placements) if not p.is_replicate()
        }

    def _base_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_group", "_layer", "_mesh", "_placements", "_all_tokens")}


@dataclasses.dataclass(frozen=True, eq=False)
class Plan(PlanBase):
    """The map between routes and rows, from :func:`make_plan`. An immutable, reusable pytree.

    Attributes:
        counts: ``[e]``, each expert's real rows.
        offsets: ``[e]`` int32, each padded group's end.
        recv_counts: ``[e, W]``, ``counts`` by source rank.
        kept: ``[T, K]`` bool, the routes that reach an expert.
        dropped: ``[]``, this rank's routes lost to capacity.
        num_rows: R, which may exceed ``offsets[-1]``.
    """

    counts: Tensor
    offsets: Tensor
    _row_of_route: Tensor  # [T, K], or across ranks [N, K] over the received tokens
    _route_of_row: Tensor  # [R]

    _: dataclasses.KW_ONLY
    # With a group:
    _recv_counts: Tensor | None = None
    _kept: Tensor | None = None
    _identity: Tensor | None = None  # equal on the ranks: a hash of all their ids, or the ids that they share

    # When tokens are exchanged. All but the first are the fields of Exchange.
    _dropped: Tensor | None = None
    _transport: str = "auto"
    _send_of_token: Tensor | None = None
    _token_of_send: Tensor | None = None
    _splits: Tensor | None = None
    _ranks_per_node: int = 0
    _relay_send_of_token: Tensor | None = None
    _relay_token_of_send: Tensor | None = None
    _relay_splits: Tensor | None = None
    _relay_order: Tensor | None = None

    @property
    def num_rows(self) -> int:
        """R, a multiple of ``align``. It may exceed ``offsets[-1]``."""
        return self._route_of_row.shape[0]

    @property
    def recv_counts(self) -> Tensor:
        """``[e, W]``, the rows of each local expert from each source rank."""
        return self.counts.unsqueeze(1) if self._recv_counts is None else self._recv_counts

    @property
    def kept(self) -> Tensor:
        """``[T, K]`` bool, the routes that reach an expert."""
        return self._row_of_route >= 0 if self._kept is None else self._kept

    @property
    def dropped(self) -> Tensor:
        """``[]``, this rank's routes lost to capacity. Ids of -1 are not counted."""
        return self.counts.new_zeros(()) if self._dropped is None else self._dropped

    @property
    def _local_experts(self) -> int:
        return self.offsets.shape[0]

    @property
    def _like_ids(self) -> Tensor:
        """A tensor with the shape and the device of this rank's own ids."""
        return self._row_of_route if self._kept is None else self._kept

    @property
    def _ranks(self) -> int:
        return 1 if self._recv_counts is None else self._recv_counts.shape[1]

    @property
    def _routes(self) -> Routes:
        return Routes(self.counts, self.offsets, self._row_of_route, self._route_of_row)

    @property
    def _exchanges(self) -> bool:
        """Whether tokens cross ranks."""
        return self._send_of_token is not None

    @property
    def _is_bounded(self) -> bool:
        return self._exchanges and self._splits is None

    @property
    def _sum_groups(self) -> tuple[SumGroup, ...]:
        """The plan's group, if its ranks all hold the same tokens, and so each computes a partial sum."""
        return () if self._group is None or self._exchanges else (SumGroup(self._group, self._identity),)

    def _exchange(self, backend: str) -> Exchange:
        assert self._group is not None
        stored = {name: getattr(self, f"_{name}") for name in _OF_EXCHANGE}
        received = self._row_of_route.shape[0]
        return Exchange(**stored, received=received, group=self._group, backend=backend, identity=self._identity)

    @staticmethod
    def _fields_of(exchange: Exchange) -> dict[str, Any]:
        return {f"_{name}": getattr(exchange, name) for name in _OF_EXCHANGE}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(_migrations.plan_state(state))

    def __repr__(self) -> str:
        return f"Plan(counts={self.counts}, offsets={self.offsets}, num_rows={self.num_rows}, ranks={self._ranks})"


_OF_EXCHANGE: tuple[str, ...] = ("transport", "send_of_token", "token_of_send", "splits", "ranks_per_node")
_OF_EXCHANGE += ("relay_send_of_token", "relay_token_of_send", "relay_splits", "relay_order")
_STATIC = ("_group", "_transport", "_mesh", "_placements", "_ranks_per_node")
_TENSORS = tuple(field.name for field in dataclasses.fields(Plan) if field.name not in _STATIC)


def _flatten(plan: Plan) -> tuple[list[Tensor], pytree.Context]:
    # torch.export stores the context as JSON, and compares what it loads with this. So it is made of lists, and that of
    # a plan in one level must stay as it is.
    names = [name for name in _TENSORS if getattr(plan, name) is not None]
    static = [getattr(plan, name) for name in _STATIC if name != "_ranks_per_node" or plan._ranks_per_node]
    return [getattr(plan, name) for name in names], [names, static]


def _flatten_with_keys(plan: Plan) -> tuple[list[tuple[pytree.KeyEntry, Tensor]], pytree.Context]:
    tensors, context = _flatten(plan)
    return [(pytree.GetAttrKey(name), tensor) for name, tensor in zip(context[0], tensors, strict=True)], context


def _unflatten(tensors: Iterable[Any], context: pytree.Context) -> Plan:
    return Plan(**dict(zip(context[0], tensors, strict=True)), **dict(zip(_STATIC, context[1], strict=False)))


pytree.register_pytree_node(
    Plan, _flatten, _unflatten, serialized_type_name="ep_ops.Plan", flatten_with_keys_fn=_flatten_with_keys
)
torch.serialization.add_safe_globals([Plan])  # an exported program stores its example inputs
