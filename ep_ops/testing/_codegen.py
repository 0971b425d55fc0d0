"""Inductor's generated source for a call, on any target, without compiling or running it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ep_ops.testing._fake_gpu import GPU, fake_gpu, known_target, retarget
from ep_ops.testing._tracing import Call, inductor_graphs, with_dynamo

_SETTINGS = {
    "compile_threads": 1,  # a worker process would look for a real GPU
    "cpp.vec_isa_ok": True,  # spares a run of the C++ compiler
    "triton.autotune_at_compile_time": False,
}


@dataclasses.dataclass(frozen=True)
class Lowered:
    source: str
    graph: Any  # Inductor's GraphLowering, after it has generated the source


def generated_source(call: Call, target: str, *, dynamic: bool = False) -> list[str]:
    """The source of the forward graph and, if a gradient is needed, of the backward one."""
    return [part.source for part in lower(call, target, dynamic=dynamic)]


def lower(call: Call, target: str, *, dynamic: bool = False) -> list[Lowered]:
    """The forward graph and, if a gradient is needed, the backward one."""
    from torch._inductor import config

    gpu = None if target == "cpu" else known_target(target)
    parts: list[Lowered] = []

    def generate(graph: GraphModule, **kind: bool) -> None:
        with contextlib.nullcontext() if gpu is None else fake_gpu(gpu):
            parts.append(_generate(graph, torch.device("cpu") if gpu is None else GPU, **kind))

    def visit(graph: GraphModule, inputs: Sequence[Any]) -> None:
        # This pass replaces every result on the meta device with an empty tensor.
        folding = config.joint_graph_constant_folding and not any(getattr(value, "is_meta", False) for value in inputs)
        with config.patch(joint_graph_constant_folding=folding):
            inductor_graphs(graph, inputs, generate)

    with config.patch(_SETTINGS):
        with_dynamo(call, visit, dynamic=dynamic)
    return parts


def _generate(graph: GraphModule, device: torch.device, *, is_backward: bool, is_inference: bool) -> Lowered:
    """The steps of Inductor's own ``codegen_and_compile``, up to the source."""
    from torch._guards import detect_fake_mode
    from torch._inductor import compile_fx
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    graph, devices = retarget(graph, device)
    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(values)
    assert mode is not None
    with mode:
        inputs = [
            value
            if where is None
            else torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=where)
            for value, where in zip(values, devices, strict=True)
        ]
    with V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs, force_allow_non_fake_inputs=True)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        lowering = GraphLowering(
            graph, example_inputs=inputs, shape_env=mode.shape_env, is_backward=is_backward, is_inference=is_inference
        )
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return Lowered(str(lowering.codegen()[0].value), lowering)
