"""A deferred plan: a routing that no other rank has heard of yet, with its options and the sizes that they give."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor

from ep_ops._plan import Plan, PlanBase
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import Report, pack_header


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


class Capacity(NamedTuple):
    """In bounded mode, the most that one rank sends."""

    routes: int  # to each rank
    tokens: int  # to each rank
    first_level: int  # tokens to each node; or with one level, to each rank

    def of_chunk(self, chunks: int, top_k: int) -> "Capacity":
        tokens = sizes.cdiv(self.first_level, chunks)
        return Capacity(min(self.routes, tokens * top_k), min(self.tokens, tokens), tokens)


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredPlan(PlanBase):
    """Its private names are those of a ``Plan``, and are all that the layer reads before the tokens travel."""

    ids: Tensor  # this rank's, [T, K]
    options: Options
    rank: int
    _ranks: int
    _group: str = dataclasses.field(default="", kw_only=True)
    _exchanges: ClassVar = True

    @property
    def _like_ids(self) -> Tensor:
        return self.ids

    @property
    def _local_experts(self) -> int:
        return sizes.static(self.options.num_experts) // self._ranks

    def header(self, call: str, fields: Mapping[str, object]) -> list[str]:
        """The header of the ``call`` that makes this plan: ``fields``, and the options that shape its exchanges."""
        options = self.options
        shape = {"ranks_per_node": _shown(options.ranks_per_node), "chunks": _shown(options.chunks)}
        return pack_header(call, {**fields, "transport": options.transport, **shape})

    def report(self, numbers: Tensor) -> Report:
        options = self.options
        factor = None if options.capacity_factor is None else float(options.capacity_factor)
        return Report(numbers, options.num_experts, factor, options.max_tokens, self._layer)

    def problem(self) -> Exception | None:
        """Why the options cannot be met. It is raised only once the other ranks have heard of them."""
        options, ranks = self.options, self._ranks
        try:
            checks.levels(options.chunks, options.ranks_per_node, ranks)
            checks.even_experts(options.num_experts, ranks)
        except (TypeError, ValueError) as error:
            return error
        if (capacity := self.capacity()) is None:
            return None
        # A received token brings all K of its ids, including those of other ranks' experts.
        needed = max(self.rows(capacity), ranks * capacity.tokens * sizes.static(self.ids.shape[1]))
        if needed <= sizes.MAX_ROWS:
            return None
        return ValueError(
            f"max_tokens={options.max_tokens} with capacity_factor={options.capacity_factor} needs {needed} rows on "
            f"each of {ranks} ranks, but the limit is {sizes.MAX_ROWS}. Set max_tokens to the most tokens that one "
            "rank has in a call."
        )

    def node_size(self) -> int:
        """The ranks of a node, or zero if there is one level only."""
        size = sizes.static(self.options.ranks_per_node or 1)
        return size if 1 < size < self._ranks else 0

    def capacity(self) -> Capacity | None:
        """None in dropless mode."""
        factor, max_tokens = self.options.capacity_factor, self.options.max_tokens
        if factor is None or max_tokens is None:
            return None
        routes = sizes.route_capacity(float(factor), max_tokens, sizes.static(self.ids.shape[1]), self._ranks)
        first_level = sizes.token_capacity((self.node_size() or 1) * routes, max_tokens)
        return Capacity(routes, sizes.token_capacity(routes, max_tokens), first_level)

    def rows(self, capacity: Capacity) -> int:
        """R, in bounded mode."""
        options = self.options
        return sizes.max_rows(self._ranks * capacity.routes, self._local_experts, options.align, options.pad_empty)


AnyPlan = Plan | DeferredPlan


def _shown(value: object) -> object:
    return sizes.static(value) if isinstance(value, int) and not isinstance(value, bool) else repr(value)
