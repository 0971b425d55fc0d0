"""The Inductor lowering: select an op's kernel, then trace it into the graph or leave it a call.

Every private name of Inductor that the lowering needs is in this module. What ep_ops replaces in Inductor is in
``patches.py``.
"""

import contextlib
import functools
import hashlib
import pathlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.registry import Call
from ep_ops.lowering.select import select
from ep_ops.lowering.torch_private import compat, patches
from ep_ops.lowering.torch_private.compat import Op

if TYPE_CHECKING:
    from torch._inductor.graph import GraphLowering

    from ep_ops.lowering.triton.schedule import GraphSchedules

Function = Callable[..., object]

# Each op with its lowering, until Inductor is loaded. A lowering takes the function that emits a plain call of the op,
# and then the op's arguments.
_waiting: list[tuple[Op, Function]] = []


def lower(op: Op, bind: Callable[..., Call]) -> None:
    """Give ``op`` a lowering, as soon as Inductor is in use. ``bind`` takes its arguments."""
    _waiting.append((op, functools.partial(_lower, op, bind)))


def lower_in_order(op: Op, reads_host: Callable[..., bool]) -> None:
    """Keep ``op``, which has an ordered effect, behind the one before it in Inductor's schedule."""
    _waiting.append((op, functools.partial(_lower_in_order, op, reads_host)))


def on_trace() -> None:
    """Hook into whatever part of Inductor is loaded by now.

    Fake implementations call this. They run before any cache lookup and any lowering, and only under a tracer, so
    ``import ep_ops`` and eager calls never import Inductor.
    """
    patches.on_trace(_cache_key)
    if _waiting and "torch._inductor.compile_fx" in sys.modules:
        ops = _waiting.copy()
        _waiting.clear()
        patches.provide_scratch()  # now, because code from a warm cache runs without any lowering
        try:
            _register(ops)
        except (ImportError, AttributeError, TypeError) as error:
            _warn_opaque(error)


@functools.cache
def source_hash() -> str:
    """A digest of the package's sources and tuning tables, which shape compiled graphs."""
    digest = hashlib.sha256()
    folders = (pathlib.Path(sys.modules[name].__path__[0]) for name in ("ep_ops", "ep_ops.lowering", "ep_ops.meta"))
    for path in sorted({path for folder in folders for kind in ("*.py", "*.json") for path in folder.rglob(kind)}):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


_INSTRUCTION_SET = torch.backends.cpu.get_cpu_capability()


def _cache_key() -> str:
    """What shapes our compiled graphs, but is not in torch's key. The carve-out decides the size of a GPU's grids."""
    return f"{source_hash()} {compat.sm_carveout()} {_INSTRUCTION_SET}"


def _warn_opaque(error: Exception) -> None:
    compat.warn_once(
        f"ep_ops cannot hook into Inductor in torch {torch.__version__} ({error!r}). Its ops still run the same "
        "kernels, as opaque calls that fuse with nothing. Upgrade ep_ops to restore the lowering."
    )


def _register(ops: list[tuple[Op, Function]]) -> None:
    from torch._inductor import lowering

    for op, rule in ops:
        call = lowering.fallback_handler(op, add_to_fallback_set=False)
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(rule, call))


def _forbid_cuda_graphs(op: Op) -> None:
    # This holds for the whole graph, because a graph partition could end between an exchange's start and its finish.
    # torch's tag cudagraph_unsafe would not serve: it cannot depend on the arguments, and the node that wraps an
    # ordered op hides it.
    from torch._inductor.virtualized import V

    graph = V.graph
    while hasattr(graph, "parent"):  # Inductor asks only the outermost graph, not a branch or a nested region
        graph = graph.parent
    graph.disable_cudagraphs_reason = (
        f"{op.name()} works from values on the host. Of ep_ops, a CUDA graph can hold the Triton kernels on one rank "
        "and in bounded mode (capacity_factor=), but not dropless mode, all_to_all_2d, replicas or the reference."
    )


def _lower_in_order(op: Op, reads_host: Callable[..., bool], call: Function, *args: object) -> object:
    # Inductor makes each ordered op depend on the one before, but torch 2.13 and older store that dependency under a
    # name that the scheduler never looks up. The scheduler then reorders the ops to save memory. Ranks with different
    # shapes may get different orders, and hang.
    from torch._inductor.virtualized import V

    if reads_host(*args):
        _forbid_cuda_graphs(op)
    _hide_tokens(V.graph.current_node)
    _keep_results_aligned(V.graph)
    if not hasattr(V.graph, "additional_star_deps"):  # the torch that mended this also removed that table
        return call(*args)
    previous, first = V.graph.effectful_ops.get(torch.library.EffectType.ORDERED), len(V.graph.operations)
    result = call(*args)
    for operation in V.graph.operations[first:]:
        if previous is not None and getattr(operation, "op_overload", None) is not None:
            V.graph.additional_star_deps[operation.get_operation_name()].add(previous.get_name())
    return result


def _keep_results_aligned(graph: "GraphLowering") -> None:
    # Inductor assumes that every input in host memory is unaligned, and so is every result of a call that reads one. A
    # dropless backward pass reads its split sizes from the host, so its GEMMs would load the gradients that it receives
    # one element at a time.
    fakes = {node.name: node.meta.get("val") for node in graph.current_node.all_input_nodes}
    tensors = {name: fake for name, fake in fakes.items() if isinstance(fake, Tensor)}
    if any(tensor.is_cuda for tensor in tensors.values()):
        graph.unaligned_buffers.difference_update(name for name, tensor in tensors.items() if tensor.is_cpu)


def _hide_tokens(node: torch.fx.Node) -> None:
    # An ordered op takes and returns a token, an empty CPU tensor that never exists at run time. From torch 2.16,
    # Inductor takes that for a second device, and would end a CUDA graph between an exchange's start and its finish.
    if node.target is torch.ops.higher_order.with_effects:
        token, nowhere = node.all_input_nodes[0], torch.empty(0, device="meta")
        _, *results = node.meta["val"]
        token.meta["val"], node.meta["val"] = nowhere, (nowhere, *results)


def _lower(op: Op, bind: Callable[..., Call], call: Function, *args: object) -> object:
    try:
        from torch._inductor.virtualized import V

        fakes = [torch.fx.node.map_arg(arg, lambda node: node.meta["val"]) for arg in V.graph.current_node.args]
    except (ImportError, AttributeError) as error:
        _warn_opaque(error)
        return call(*args)

    bound, first = bind(*fakes), fakes[0]
    assert isinstance(first, Tensor)
    choice = select(compat.op_name(op), fakes, bound)
    if not first.is_cpu and not (choice.kernel.capturable or choice.kernel.inline):
        _forbid_cuda_graphs(op)  # now, so that it also holds if one of the imports below fails
    try:
        from torch._dispatch.python import enable_python_dispatcher
        from torch._inductor import config
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.ir import ExternKernel, IRNode
        from torch._inductor.lowering import process_subgraph_nodes
        from torch._inductor.runtime.runtime_utils import cache_dir
        from torch.fx.experimental.proxy_tensor import make_fx

        require_exact_strides = ExternKernel.require_exact_strides
        fake_mode, timed = V.fake_mode, config.max_autotune or config.max_autotune_gemm
        asserts = compat.inductor_compiles_assertions()
    except (ImportError, AttributeError) as error:
        _warn_opaque(error)
        return call(*args)

    # A call always reaches the installed kernel, so it is safe in a cache that cannot tell versions of ep_ops apart.
    if not choice.kernel.inline or not patches.caches_are_keyed():
        return call(*args)

    def run(*args: object) -> object:
        return (choice.kernel.traced or choice.kernel.run)(*bind(*args).operands)

    kernel: Function = run
    inputs, schedules = list(args), None
    if choice.backend == "triton":
        from ep_ops.lowering.triton.autotune import fastest_form

        if timed:
            kernel = fastest_form(op, kernel, fakes, pathlib.Path(cache_dir(), "ep_ops", source_hash()))
        # The launches hold these strides as numbers, so Inductor may no longer choose others.
        for index, (fake, arg) in enumerate(zip(fakes, args, strict=False)):
            if isinstance(fake, Tensor) and isinstance(arg, IRNode):
                inputs[index] = require_exact_strides(arg, fake.stride())
        schedules = _schedules_of(op)
    if schedules is not None:
        kernel = functools.partial(schedules.run, kernel, len(fakes))
        fakes, inputs = [*fakes, *schedules.fakes], [*inputs, *schedules.lowered]

    # These arguments are inputs of the traced graph. The others are constants in it.
    live = [index for index, fake in enumerate(fakes) if isinstance(fake, (Tensor, torch.SymInt))]

    def with_constants(*traced: object) -> object:
        replaced = dict(zip(live, traced, strict=True))
        return kernel(*(replaced.get(i, fake) for i, fake in enumerate(fakes)))

    with fake_mode, enable_python_dispatcher():
        # detach: a tensor that is passed twice must still give two placeholders
        examples = [fake.detach() if isinstance(fake := fakes[i], Tensor) else fake for i in live]
        graph = make_fx(with_constants, decomposition_table=select_decomp_table())(*examples)
    if not first.is_cpu and not asserts:
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg):
            node.target = values.opaque_assert
    # Otherwise Inductor could replace a GEMM of torch's, whose values tuning has checked, by a template of its own.
    with config.patch(max_autotune=False, max_autotune_gemm=False) if timed else contextlib.nullcontext():
        results = process_subgraph_nodes(graph, [inputs[index] for index in live])
    if schedules is None:
        return results
    result, made = results
    schedules.lowered += made
    return result


def _schedules_of(op: Op) -> "GraphSchedules | None":
    """The tile schedules that this graph has so far for the ``offsets`` of the node that is being lowered."""
    from torch._inductor.virtualized import V

    from ep_ops.lowering.triton.schedule import GraphSchedules

    offsets = compat.named_arguments(op, V.graph.current_node.args).get("offsets")
    if not isinstance(offsets, torch.fx.Node):
        return None
    return vars(V.graph).setdefault("ep_ops_schedules", {}).setdefault(offsets, GraphSchedules())
