"""Graphs across ranks, traced in one process."""

import re

import pytest
import torch
from expecttest import assert_expected_inline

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
count_routes_kernel
scan_chunks_kernel
lay_out_groups_kernel
count_routes_kernel
scan_chunks_kernel
lay_out_groups_kernel
place_routes_kernel
ep_ops.exchange_reports
ep_ops.received_sizes
ep_ops.start_exchange
ep_ops.finish_exchange
sort_few_routes_kernel
count_routes_kernel
scan_chunks_kernel
lay_out_groups_kernel
place_routes_kernel
ep_ops.start_exchange
ep_ops.finish_exchange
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
schedule_kernel
ep_ops.finish_exchange
grouped_gemm_kernel
gather_sum_kernel
ep_ops.start_exchange
grouped_gemm_kernel
gather_sum_kernel
ep_ops.finish_exchange
ep_ops.start_exchange
ep_ops.finish_exchange
grouped_wgrad_kernel
grouped_wgrad_kernel
""",
    )


@pytest.mark.parametrize(("mode", "grad"), [("dropless", True), ("bounded", True), ("bounded", False)])
def test_the_shared_expert_runs_while_tokens_are_in_flight(mode, grad):
    up, down = meta(2048, 512, grad=grad), meta(512, 2048, grad=grad)
    graphs = graphs_at(8, mode, grad=grad, shared=lambda x: torch.relu(x @ up) @ down, stage="lowered", target="sm_90")

    def hidden_products(text):
        steps = "".join({"ep_ops.start_exchange": "(", "ep_ops.finish_exchange": ")", "aten.mm": "m"}.get(name, "")
                        for name in names(text))  # fmt: skip
        assert re.fullmatch(r"(m|\(m*\))*", steps), f"the exchanges are out of order: {steps}"
        return sum(map(len, re.findall(r"\((m*)\)", steps))), steps.count("m")

    assert hidden_products(graphs.forward) == (2, 2)
    if grad:
        assert hidden_products(graphs.backward) == (4, 4)
