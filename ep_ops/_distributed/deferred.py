"""A *draft* of a plan across ranks: a routing that no other rank has heard of, and the sizes that its options give."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from ep_ops._plan import Plan
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import Terms, pack_header


class Options(NamedTuple):
    """Those of ``make_plan``, and of ``ExpertParallel``."""

    num_experts: int
    align: int = 1
    pad_empty: bool = False
    capacity_factor: float | None = None
    max_tokens: int | None = None
    transport: str = "auto"
    ranks_per_node: int | None = None
    chunks: int = 1


class Room(NamedTuple):
    """In bounded mode, the most that one rank sends another: routes, tokens, and tokens on the first level."""

    routes: int
    tokens: int
    first: int


@dataclasses.dataclass(frozen=True, eq=False)
class Draft(Plan):
    """Of a plan's tensors it has only the shapes that a layer's checks read."""

    _group: str = ""
    _ids: Any = None
    _rank: int = 0
    _options: Any = None

    @staticmethod
    def of(ids: Tensor, group: Any, options: Options, layout: dict[str, Any]) -> "Draft":
        cells = ids.new_empty((options.num_experts // group.size(), group.size(), 0))
        own = {"_send_of_token": ids, "_ids": ids, "_rank": group.rank(), "_options": options}
        return Draft(cells, cells, ids, ids, group.group_name, cells, **own, **layout)

    def header(self, call: str, fields: dict[str, object]) -> list[str]:
        options = self._options
        shape = {"ranks_per_node": _shown(options.ranks_per_node), "chunks": _shown(options.chunks)}
        return pack_header(call, fields | {"transport": options.transport} | shape)

    def terms(self) -> Terms:
        options = self._options
        factor = None if options.capacity_factor is None else float(options.capacity_factor)
        return Terms(options.num_experts, factor, options.max_tokens)

    def problem(self) -> Exception | None:
        """Why the options cannot be met. It is raised only once the other ranks have heard of them."""
        options, ranks = self._options, self._ranks
        try:
            checks.levels(options.chunks, options.ranks_per_node, ranks)
            checks.even_experts(options.num_experts, ranks)
        except (TypeError, ValueError) as error:
            return error
        room = self.room()
        # A received token brings all its ids.
        needed = 0 if room is None else max(self.rows(room), ranks * room.tokens * sizes.static(self._ids.shape[1]))
        if needed <= sizes.MAX_ROWS:
            return None
        return ValueError(
            f"max_tokens={options.max_tokens} with capacity_factor={options.capacity_factor} needs {needed} rows on "
            f"each of {ranks} ranks, but the limit is {sizes.MAX_ROWS}. Set max_tokens to the most tokens that one "
            "rank has in a call."
        )

    def node_size(self) -> int:
        """The ranks of a node, or zero if there is one level only."""
        size = sizes.static(self._options.ranks_per_node or 1)
        return size if 1 < size < self._ranks else 0

    def room(self) -> Room | None:
        _, factor, max_tokens = self.terms()
        if factor is None or max_tokens is None:
            return None
        routes = sizes.route_capacity(factor, max_tokens, sizes.static(self._ids.shape[1]), self._ranks)
        together = self.node_size() or 1
        return Room(
            routes, sizes.token_capacity(routes, max_tokens), sizes.token_capacity(together * routes, max_tokens)
        )

    def rows(self, room: Room) -> int:
        """R, in bounded mode."""
        options = self._options
        return sizes.max_rows(self._ranks * room.routes, self.offsets.shape[0], options.align, options.pad_empty)


def _shown(value: object) -> object:
    return sizes.static(value) if isinstance(value, int) and not isinstance(value, bool) else repr(value)
