"""The plan: everything that follows from a routing."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.meta.exchange import Exchange, SameTokens
from ep_ops.meta.operands import Routes


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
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

    # With a group:
    _group: str | None = None
    _recv_counts: Tensor | None = None
    _kept: Tensor | None = None
    _identity: Tensor | None = None  # equal on the ranks: a hash of all their ids, or the ids that they share

    # When tokens are exchanged:
    _transport: str = "auto"
    _dropped: Tensor | None = None
    _send_of_token: Tensor | None = None
    _token_of_send: Tensor | None = None
    _splits: Tensor | None = None  # on the host, and only in dropless mode

    # From DTensor ids:
    _mesh: Any = None
    _placements: Any = None
    _all_tokens: Tensor | None = None  # [global T, 0]: a size, held where it can be symbolic

    # In two levels, as in Exchange:
    _ranks_per_node: int = 0
    _relay_send_of_token: Tensor | None = None
    _relay_token_of_send: Tensor | None = None
    _relay_splits: Tensor | None = None
    _relay_order: Tensor | None = None

    _layer: Tensor | None = None  # [] int64, with a group: the layer's number, which the ranks compare

    @property
    def num_rows(self) -> int:
        """R, a multiple of ``align``. It may exceed ``offsets[-1]``."""
        return self._route_of_row.shape[0]

    @property
    def recv_counts(self) -> Tensor:
        """``[e, W]``, the rows of each local expert from each source rank."""
        return self.counts[:, None] if self._recv_counts is None else self._recv_counts

    @property
    def kept(self) -> Tensor:
        """``[T, K]`` bool, the routes that reach an expert."""
        return self._row_of_route >= 0 if self._kept is None else self._kept

    @property
    def dropped(self) -> Tensor:
        """``[]``, this rank's routes lost to capacity. Ids of -1 are not counted."""
        return self.counts.new_zeros(()) if self._dropped is None else self._dropped

    @property
    def _routing_shape(self) -> tuple[int, ...]:
        """This rank's own ``(T, K)``."""
        return (self._row_of_route if self._kept is None else self._kept).shape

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
    def _same_tokens(self) -> tuple[str | SameTokens, ...]:
        """The plan's group, if its ranks all hold the same tokens, and so each computes a partial sum."""
        return () if self._group is None or self._exchanges else (SameTokens(self._group, self._identity),)

    def _exchange(self, backend: str) -> Exchange | None:
        if self._group is None or self._send_of_token is None or self._token_of_send is None:
            return None
        sends = self._send_of_token, self._token_of_send, self._splits, self._row_of_route.shape[0]
        relay = self._relay_send_of_token, self._relay_token_of_send, self._relay_splits, self._relay_order
        return Exchange(*sends, self._group, self._transport, backend, self._identity, self._ranks_per_node, *relay)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({_RENAMED.get(name, name): value for name, value in state.items()})

    def __repr__(self) -> str:
        return f"Plan(counts={self.counts}, offsets={self.offsets}, num_rows={self.num_rows}, ranks={self._ranks})"


_RENAMED = {"_slot_of_token": "_send_of_token", "_token_of_slot": "_token_of_send"}  # since the first release
_STATIC = ("_group", "_transport", "_mesh", "_placements", "_ranks_per_node")
_TENSORS = tuple(field.name for field in dataclasses.fields(Plan) if field.name not in _STATIC)


def _flatten(plan: Plan) -> tuple[list[Tensor], list[Any]]:
    # Lists throughout: torch.export stores the context as JSON, and compares what it loads with this.
    names = [name for name in _TENSORS if getattr(plan, name) is not None]
    static = _STATIC if plan._ranks_per_node else _STATIC[:-1]  # as the first release stored it
    return [getattr(plan, name) for name in names], [names, [getattr(plan, name) for name in static]]


def _flatten_with_keys(plan: Plan) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    tensors, context = _flatten(plan)
    return [(pytree.GetAttrKey(name), tensor) for name, tensor in zip(context[0], tensors, strict=True)], context


def _unflatten(tensors: Any, context: list[Any]) -> Plan:
    return Plan(**dict(zip(context[0], tensors, strict=True)), **dict(zip(_STATIC, context[1], strict=False)))


pytree.register_pytree_node(
    Plan, _flatten, _unflatten, serialized_type_name="ep_ops.Plan", flatten_with_keys_fn=_flatten_with_keys
)
torch.serialization.add_safe_globals([Plan])  # an exported program stores its example inputs
