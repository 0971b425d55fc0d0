"""What Inductor would put in a CUDA graph. The replay of the same step says which ops involve the host."""

import ast
import functools
import re

import pytest
import torch
import torch._inductor.lowering
from torch._dynamo.utils import counters
from torch._inductor import config, ir
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import fresh_cache

import ep_ops
from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.torch_private import compat, inductor
from ep_ops.testing import _replay, pretend_world
from ep_ops.testing._codegen import lower
from ep_ops.testing._tracing import Call
from tests.lowering.gpu_steps import STEPS, float64
from tests.lowering.triton.shapes import layer
from tests.support.oracle import fused

pytestmark = pytest.mark.filterwarnings("ignore:ep_ops.* runs its slow reference kernel")

CUDA_GRAPHS = {"triton.cudagraphs": True, "graph_partition": True}
# These complete a buffer that an earlier kernel has partly written.
SECOND_WRITERS = {"place_routes_kernel", "place_sends_kernel", "zero_padding_kernel"}
# For a symbolic number of routes, both sorts are in the graph, and one of them launches.
SECOND_WRITERS |= {"count_routes_kernel", "lay_out_groups_kernel"}


def slow(step):
    return pytest.param(step, marks=pytest.mark.slow)


def lower_and_replay(step):
    """For each graph: its lowering, and the ops that no CUDA graph may hold."""
    with pretend_world(2) as group:
        call = step(group)
        with _replay.without_launches():
            use = _replay.replay(_replay.trace(call)[0], KNOWN["sm_90"])
        with config.patch(CUDA_GRAPHS):
            parts = lower(call, "sm_90")
    for part, direction in zip(parts, ("forward", "backward"), strict=False):
        assert_kernels_write_only_their_outputs(part.graph)
        yield part, {name.split()[0] for name in use.reads + use.inputs if name.endswith(direction)}


def assert_kernels_write_only_their_outputs(graph):
    """An output is a new buffer, computed from nothing, that no earlier kernel has written. None is overlooked."""
    written = set()
    for operation in graph.operations:
        if isinstance(operation, ir.UserDefinedTritonKernel):
            kernel = operation.get_kernel_and_metadata()[0].__name__
            for name in {argument.get_name() for argument in operation.mutable_args}:
                assert name not in graph.graph_inputs, f"{kernel} is taken to write the input {name}"
                buffer = graph.get_buffer(name)
                assert isinstance(buffer, ir.ComputedBuffer) and not buffer.get_read_names(), f"{kernel}: {name}"
                assert name not in written or kernel in SECOND_WRITERS, f"{kernel} is taken to write {name} again"
                written.add(name)
            for name in {argument.get_name() for argument in operation.inputs} - written:
                buffer = graph.try_get_buffer(name)
                unwritten = isinstance(buffer, ir.ComputedBuffer) and 0 in buffer.data.get_size()
                assert not unwritten or 0 in buffer.get_size(), f"{kernel} is taken to read the empty {name}"


def work_in(part, functions):
    """The ops and launches in the wrapper's functions whose names match ``functions``."""
    nodes = [node for node in ast.walk(ast.parse(part.source)) if isinstance(node, ast.FunctionDef)]
    text = "\n".join(ast.unparse(node) for node in nodes if re.fullmatch(functions, node.name))
    return set(re.findall(r"(?:torch\.ops\.)?(\w+\.\w+)(?:\.default\(|(?<=\.run)\()", text))


def assert_captured_whole(part):
    assert part.graph.disable_cudagraphs_reason is None
    assert len(part.graph.partition_maps) == 1 and work_in(part, "partition_0") and not work_in(part, "call")
    assert {device.type for device in part.graph.device_node_mapping} == {"cuda"}


@pytest.mark.parametrize(
    "step",
    [
        pytest.param("fused", marks=pytest.mark.versions),
        "padding",
        "bounded",
        *map(slow, ["given plan, fp8", "quantized", "bounded, fp8"]),
    ],
)
def test_a_static_step_is_captured_whole_and_mutates_no_input(step):
    for part, on_host in lower_and_replay(STEPS[step]):
        assert not on_host and not part.graph.mutated_inputs
        assert_captured_whole(part)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("target", "fp8", "tokens"),
    [
        ("sm_90", None, 32768),
        ("sm_90", None, 1),
        *(
            pytest.param(*each, marks=pytest.mark.audit)
            for each in [("sm_90", "blockwise", 32768), ("sm_100", None, 32768), ("gfx942", None, 32768)]
        ),
    ],
)
def test_inductor_knows_what_is_written_through_descriptors_and_epilogues(target, fp8, tokens):
    with config.patch(CUDA_GRAPHS):
        parts = lower(Call(functools.partial(fused, fp8=fp8), layer(tokens)), target)
    for part in parts:
        assert_kernels_write_only_their_outputs(part.graph)
        assert_captured_whole(part)
        assert not part.graph.mutated_inputs


@pytest.mark.slow
def test_a_module_is_captured_whole_and_mutates_only_its_counts():
    (forward, on_host), (backward, also_on_host) = lower_and_replay(STEPS["replayed router"])
    assert not on_host and not also_on_host
    assert_captured_whole(forward)
    assert_captured_whole(backward)
    assert {"ep_ops.unless_recomputing", "ep_ops.checked_replay"} <= work_in(forward, "partition_0")
    mutated = [forward.graph.graph_inputs_original[name] for name in forward.graph.mutated_inputs]
    assert [buffer.get_dtype() for buffer in mutated] == [torch.int64] * 2  # the router's and the experts' buffers
    assert not backward.graph.mutated_inputs


@pytest.mark.parametrize(
    "step", ["dropless", "shuffle", "replicas", "float64", *map(slow, ["dropless, fp8", "dropless, given plan"])]
)
def test_no_cuda_graph_holds_an_op_that_involves_the_host(step):
    for part, on_host in lower_and_replay((STEPS | {"float64": float64})[step]):
        assert on_host & work_in(part, r"partition_\d+|call")
        assert "works from values on the host" in part.graph.disable_cudagraphs_reason
        assert not part.graph.mutated_inputs


def test_a_missing_hook_still_keeps_the_reference_out(monkeypatch):
    monkeypatch.delattr(torch._inductor.lowering, "process_subgraph_nodes")
    compat.warn_once.cache_clear()
    with config.patch(CUDA_GRAPHS), pytest.warns(UserWarning, match="cannot hook into Inductor"):
        parts = lower(float64(None), "sm_90")
    assert len(parts) == 2 and all(part.graph.disable_cudagraphs_reason for part in parts)


@pytest.fixture
def forbidding_call(monkeypatch):
    """Arguments of a ``grouped_mm`` that runs here, and whose lowering forbids CUDA graphs as it would on a GPU."""
    select = inductor.select

    def forbidding(*args):
        inductor._forbid_cuda_graphs(torch.ops.ep_ops.grouped_mm.default)
        return select(*args)

    monkeypatch.setattr(inductor, "select", forbidding)
    return torch.ones(3, 4), torch.ones(2, 4, 4), torch.tensor([1, 3], dtype=torch.int32)


def test_an_op_in_a_branch_keeps_the_whole_graph_out(forbidding_call):
    def step(branch, *operands):
        return torch.cond(branch, ep_ops.grouped_mm, ep_ops.grouped_mm, operands)

    (part,) = lower(Call(step, (torch.tensor(True), *forbidding_call)), "cpu")
    assert "ep_ops::grouped_mm" in part.graph.disable_cudagraphs_reason


@pytest.mark.versions
def test_torch_heeds_the_reason_also_from_its_cache(monkeypatch, forbidding_call):
    seen, post_compile = [], CompiledFxGraph.post_compile

    def watched(graph, inputs, constants, options):
        post_compile(graph, inputs, constants, options)
        seen.append((graph.disabled_cudagraphs_reason.split()[0], bool(options["cudagraphs"])))

    monkeypatch.setattr(CompiledFxGraph, "post_compile", watched)
    hits = counters["inductor"]["fxgraph_cache_hit"]
    with fresh_cache():
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(ep_ops.grouped_mm, fullgraph=True, mode="reduce-overhead")(*forbidding_call)
    assert seen == [("ep_ops::grouped_mm", False)] * 2
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


@pytest.mark.parametrize(
    ("step", "reads"),
    [
        ("dropless, composed", ["exchange_reports"]),
        ("dropless, given plan", []),
        ("dropless, two levels", ["exchange_reports"] * 3),
        ("shuffle", ["plan_shuffle", "plan_unshuffle"]),
    ],
)
def test_only_planning_reads_the_host(step, reads):
    with pretend_world(4 if "two levels" in step else 2) as group:
        found = _replay.host_reads(STEPS[step](group), KNOWN["gfx942"])
    assert found == [f"ep_ops.{op} in forward" for op in reads]
