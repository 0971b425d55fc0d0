"""Graphs across ranks, traced in one process."""

import re

import pytest
import torch
from expecttest import assert_expected_inline

import ep_ops
from ep_ops._distributed.deferred import Options
from ep_ops._distributed.planning import defer_plan
from ep_ops.testing import capture, pretend_world
from tests.lowering.triton.shapes import layer, meta
from tests.support.oracle import fused

MODES = {"dropless": {}, "bounded": {"capacity_factor": 1.25, "max_tokens": 4096}}


def graphs_at(world, mode, *, grad=True, shared=None, **options):
    with pretend_world(world) as group:
        kwargs = {"experts": 8 * world, "plan": {"group": group, **MODES[mode]}, "shared": shared}
        return capture(fused, *layer(4096, 2048, 768, 8, 4, grad=grad), kwargs=kwargs, **options)


def names(text):
    """Each line's op or kernel, without Inductor's own."""
    return re.findall(r"(?:ep_ops|aten)\.\w+|^\w+_kernel", text, re.MULTILINE)


@pytest.mark.parametrize("mode", MODES)
def test_the_graph_does_not_grow_with_the_world(mode):
    small, large = str(graphs_at(2, mode)), str(graphs_at(256, mode))
    assert small.count("\n") == large.count("\n") and names(small) == names(large)


def test_dropless_launches_at_256_ranks():
    graphs = graphs_at(256, "dropless", stage="lowered", target="sm_90")
    assert_expected_inline(
        "".join(f"{name}\n" for name in names(graphs.forward)),
        """\
count_sends_kernel
place_sends_kernel
ep_ops.exchange_reports
ep_ops.received_sizes
ep_ops.start_exchange
ep_ops.finish_exchange
local_ids_kernel
sort_few_routes_kernel
count_routes_kernel
scan_chunks_kernel
lay_out_groups_kernel
place_routes_kernel
ep_ops.start_exchange
ep_ops.finish_exchange
schedule_kernel
grouped_gemm_kernel
grouped_gemm_kernel
gather_sum_kernel
ep_ops.start_exchange
ep_ops.finish_exchange
""",
    )
    assert_expected_inline(
        "".join(f"{name}\n" for name in names(graphs.backward)),
        """\
ep_ops.start_exchange
ep_ops.finish_exchange
schedule_kernel
grouped_gemm_kernel
gather_sum_kernel
grouped_gemm_kernel
gather_sum_kernel
ep_ops.start_exchange
ep_ops.in_order
grouped_wgrad_kernel
grouped_wgrad_kernel
ep_ops.in_order
ep_ops.finish_exchange
""",
    )


@pytest.mark.parametrize(("mode", "grad"), [("dropless", True), ("bounded", True), ("bounded", False)])
def test_the_shared_expert_runs_while_tokens_are_in_flight(mode, grad):
    up, down = meta(2048, 512, grad=grad), meta(512, 2048, grad=grad)
    graphs = graphs_at(8, mode, grad=grad, shared=lambda x: torch.relu(x @ up) @ down, stage="lowered", target="sm_90")

    def hidden_products(text):
        steps = re.sub("[gw]", "", schedule(text))
        assert re.fullmatch(r"(m|\(m*\))*", steps), f"the exchanges are out of order: {steps}"
        return sum(map(len, re.findall(r"\((m*)\)", steps))), steps.count("m")

    assert hidden_products(graphs.forward) == (2, 2)
    if grad:
        assert hidden_products(graphs.backward) == (4, 4)


def schedule(text):
    """An exchange in brackets, g for an expert GEMM, w for a weight gradient's, and m for any other product."""
    letters = {"ep_ops.start": "(", "ep_ops.finish": ")", "grouped_gemm": "g", "grouped_wgrad": "w", "aten.mm": "m"}
    return "".join(letter for name in names(text) for start, letter in letters.items() if name.startswith(start))


def module_graphs(world, mode, shape, **options):
    def experts(ids, x, weights, w_in, w_out, group):
        plan = defer_plan(ids, group, Options(8 * world, **MODES[mode], **shape))  # as ExpertParallel does
        return ep_ops.fused_moe(x, plan, weights, w_in, w_out)

    with pretend_world(world) as group:
        return capture(experts, *layer(4096, 2048, 768, 8, 4, grad=True), group, **options)


@pytest.mark.parametrize(
    "mode", [pytest.param("bounded", marks=pytest.mark.versions), pytest.param("dropless", marks=pytest.mark.slow)]
)
def test_each_chunk_is_multiplied_while_others_are_in_flight(mode):
    graphs = module_graphs(8, mode, {"chunks": 4}, stage="lowered", target="sm_90")
    assert schedule(graphs.forward) == "(()gg(()gg(())gg())gg())"
    assert schedule(graphs.backward) == "(()gg(ww()gg(ww())gg(ww))gg(ww))"


@pytest.mark.parametrize("shape", [{}, pytest.param({"ranks_per_node": 4}, marks=pytest.mark.slow)], ids=str)
def test_the_weight_gradients_run_while_the_tokens_gradient_travels(shape):
    graphs = module_graphs(8, "bounded", shape, stage="lowered", target="sm_90")
    assert schedule(graphs.forward) == "()()" * bool(shape) + "()gg()"  # in two levels the ids go ahead
    assert schedule(graphs.backward) == "()gg(ww)"


@pytest.mark.parametrize("mode", MODES)
def test_the_graph_of_two_levels_does_not_grow_with_the_world(mode):
    small, large = (str(module_graphs(world, mode, {"ranks_per_node": size})) for world, size in ((4, 2), (256, 8)))
    assert small.count("\n") == large.count("\n") and names(small) == names(large)
