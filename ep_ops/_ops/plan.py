"""Ops that compute indices. Their inputs and outputs are integers, so they have no gradients."""

from ep_ops._ops.library import define
from ep_ops.meta import exchange, fakes

sort_routes = define(
    "sort_routes(Tensor ids, int groups, int align, bool pad_empty, SymInt rows, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    fakes.sort_routes,
)
index_padding = define(
    "index_padding(Tensor offsets, SymInt rows, SymInt padded_rows, int align, bool pad_empty, str backend)"
    " -> (Tensor, Tensor, Tensor)",
    fakes.index_padding,
)
plan_sends = define(
    "plan_sends(Tensor ids, int num_experts, int ranks, int? routes_per_rank, int? tokens_per_rank, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    exchange.plan_sends,
)
plan_received = define(
    "plan_received(Tensor ids, Tensor source_ends, int num_experts, int rank, int align, bool pad_empty, SymInt rows,"
    " str backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    exchange.plan_received,
)
