"""The Inductor lowering: select an op's kernel, then trace it into the graph or leave it a call.

Every private name of Inductor that ep_ops needs at run time is in this module.
"""

import contextlib
import functools
import hashlib
import pathlib
import re
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.registry import Call
from ep_ops.lowering.select import select
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.torch_private.compat import Op

if TYPE_CHECKING:
    from ep_ops.lowering.triton.schedule import GraphSchedules

Kernel = Callable[..., Any]

_waiting: list[tuple[Op, Kernel]] = []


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
    config = sys.modules.get("torch._inductor.config")
    if config is not None:
        _key_caches(config)
    if _waiting and "torch._inductor.compile_fx" in sys.modules:
        ops = _waiting.copy()
        _waiting.clear()
        compat.provide_scratch()  # now, because code from a warm cache runs without any lowering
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


_keyed = True
_INSTRUCTION_SET = torch.backends.cpu.get_cpu_capability()


def _key_caches(config: Any) -> None:
    # The caches key on the graph, where an op is only a name, and on this setting. Without the digest they would
    # serve the kernels of an older ep_ops, or grids for another carve-out. Their own key lacks the instruction set.
    global _keyed
    key = f"{source_hash()} {compat.sm_carveout()} {_INSTRUCTION_SET}"
    try:
        marked = config.unsafe_marked_cacheable_functions
        if marked.get("ep_ops") != key:
            # Assigned, not mutated: torch keeps a copy of its settings until one is assigned.
            config.unsafe_marked_cacheable_functions = {**marked, "ep_ops": key}
            # An assignment holds for this thread only, and another may compile the backward graph.
            config._config["unsafe_marked_cacheable_functions"].default = {"ep_ops": key}
    except (AttributeError, KeyError) as error:
        _keyed = False  # so nothing is inlined: a call always reaches today's kernel, and is safe to cache
        _warn_opaque(error)


_warned = False


def _warn_opaque(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"ep_ops cannot hook into Inductor in torch {torch.__version__} ({error!r}). Its ops still run the same "
            "kernels, as opaque calls that fuse with nothing. Upgrade ep_ops to restore the lowering.",
            stacklevel=2,
        )


def _register(ops: list[tuple[Op, Kernel]]) -> None:
    from torch._inductor import lowering

    for op, rule in ops:
        call = lowering.fallback_handler(op, add_to_fallback_set=False)
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(rule, call))
    _keep_reads_behind_writes()
    _size_scratch_by_grid()
    _put_fixed_floats_in_the_graph()


@functools.cache
def _keep_reads_behind_writes() -> None:
    # When Inductor reshapes a CPU loop to fuse it, older releases forget that the loop reads a buffer after a write to
    # it. The router's backward pass then reads gather's gradient before the scatter that fills it, and gets zeros.
    from torch._inductor.scheduler import SchedulerNode

    if torch.__version__ >= "2.16.0.dev":
        return
    node: Any = SchedulerNode
    recompute = node.recompute_size_and_body

    @functools.wraps(recompute)
    def with_writes(self: Any, *args: Any, **options: Any) -> None:
        recompute(self, *args, **options)
        if self.mutation_renames:
            self.set_read_writes(self.read_writes.rename(self.mutation_renames))

    node.recompute_size_and_body = with_writes


@functools.cache
def _size_scratch_by_grid() -> None:
    # Each program of a launch writes its TMA descriptors to its own part of a scratch buffer. Older C++ wrappers, as
    # AOTInductor's, allocate one program's part, and the others then write out of bounds.
    if torch.__version__ >= "2.13.0":
        return
    from torch._inductor.codegen.cpp_wrapper_gpu import DeferredTritonCallWrapper

    launcher: Any = DeferredTritonCallWrapper
    generate, size = launcher.generate, re.compile(r"(int64_t \w*scratch\w*_size\[\] = \{)(?!.*grid_0)")

    @functools.wraps(generate)
    def with_room(self: Any, wrapper: Any) -> None:
        generate(self, wrapper)
        lines, programs = wrapper.prefix._lines, r"\1int64_t(grid_0) * grid_1 * grid_2 * "
        lines[:] = [size.sub(programs, line) if isinstance(line, str) else line for line in lines]

    launcher.generate = with_room


@functools.cache
def _put_fixed_floats_in_the_graph() -> None:
    # A float that has changed is an input of Dynamo's graph. If one op can take it as a tensor and another, such as
    # clamp, needs its value, AOTAutograd compiles that value in, and caches the result with no guard: the next value
    # gets the same code. Tracing again with the float as a constant puts it in the cache key (PyTorch issue 197889).
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import TensorifyState
    from torch._functorch._aot_autograd import graph_compile
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    compiler: Any = graph_compile
    tensorify = compiler.tensorify_python_scalars

    @functools.wraps(tensorify)
    def with_restart(module: torch.fx.GraphModule, shapes: Any, *more: object) -> None:
        tensorify(module, shapes, *more)
        fixed = {symbol for guard in shapes.guards if guard.expr.is_Equality for symbol in guard.expr.free_symbols}
        floats = [str(symbol) for symbol in fixed if symbol_is_type(symbol, SymT.FLOAT)]
        if not all(map(TensorifyState.should_specialize, floats)):
            for name in floats:
                TensorifyState.specialize(name)
            raise TensorifyScalarRestartAnalysis

    compiler.tensorify_python_scalars = with_restart


def _forbid_cuda_graphs(op: Op) -> None:
    # For the whole graph, since a partition could end between an exchange's start and its finish. The tag
    # cudagraph_unsafe would not serve anyway: it holds for all arguments, and an ordered op's wrapper hides it.
    from torch._inductor.virtualized import V

    graph = V.graph
    while hasattr(graph, "parent"):  # Inductor asks only the outermost graph, not a branch or a nested region
        graph = graph.parent
    graph.disable_cudagraphs_reason = (
        f"{op.name()} works from values on the host. Of ep_ops, a CUDA graph can hold the Triton kernels on one rank "
        "and in bounded mode (capacity_factor=), but not dropless mode, all_to_all_2d, replicas or the reference."
    )


def _lower_in_order(op: Op, reads_host: Callable[..., bool], call: Kernel, *args: Any) -> Any:
    # Inductor means to chain ordered ops, but older ones file each link under a name that the scheduler never looks
    # up. It then orders them to save memory, which ranks with different shapes may do differently, and they hang.
    from torch._inductor.virtualized import V

    if reads_host(*args):
        _forbid_cuda_graphs(op)
    _hide_tokens(V.graph.current_node)
    _keep_results_aligned(V.graph)
    if not hasattr(V.graph, "additional_star_deps"):  # that table went when torch mended the chain
        return call(*args)
    previous, first = V.graph.effectful_ops.get(torch.library.EffectType.ORDERED), len(V.graph.operations)
    result = call(*args)
    for operation in V.graph.operations[first:]:
        if previous is not None and getattr(operation, "op_overload", None) is not None:
            V.graph.additional_star_deps[operation.get_operation_name()].add(previous.get_name())
    return result


def _keep_results_aligned(graph: Any) -> None:
    # Inductor takes every host input for unaligned, and then all results of a call that reads one. The splits that a
    # dropless backward pass holds would so make its GEMMs load the received gradients one element at a time.
    fakes = {node.name: node.meta.get("val") for node in graph.current_node.all_input_nodes}
    tensors = {name: fake for name, fake in fakes.items() if isinstance(fake, Tensor)}
    if any(tensor.is_cuda for tensor in tensors.values()):
        graph.unaligned_buffers.difference_update(name for name, tensor in tensors.items() if tensor.is_cpu)


def _hide_tokens(node: torch.fx.Node) -> None:
    # An ordered op takes and returns a token, an empty CPU tensor that never exists at run time. From torch 2.16,
    # Inductor takes that for a second device, and would end a CUDA graph between an exchange's start and its finish.
    if node.target is torch.ops.higher_order.with_effects:
        token, nowhere = node.all_input_nodes[0], torch.empty(0, device="meta")
        token.meta["val"], node.meta["val"] = nowhere, (nowhere, *node.meta["val"][1:])


def _lower(op: Op, bind: Callable[..., Call], call: Kernel, *args: Any) -> Any:
    try:
        from torch._inductor.virtualized import V

        fakes: Any = torch.fx.node.map_arg(V.graph.current_node.args, lambda node: node.meta["val"])
    except (ImportError, AttributeError) as error:
        _warn_opaque(error)
        return call(*args)

    bound = bind(*fakes)
    choice = select(compat.op_name(op), fakes, *bound[1:])
    on_gpu = fakes[0].device.type != "cpu"
    if on_gpu and not (choice.kernel.capturable or choice.kernel.inline):
        _forbid_cuda_graphs(op)  # before the hooks that inlining needs, so that it holds without them
    try:
        from torch._inductor import config
        from torch._inductor.ir import ExternKernel
        from torch._inductor.lowering import process_subgraph_nodes
        from torch._inductor.runtime.runtime_utils import cache_dir

        require_exact_strides = ExternKernel.require_exact_strides
        trace, timed = _tracer(), config.max_autotune or config.max_autotune_gemm
        asserts = compat.inductor_compiles_assertions()
    except (ImportError, AttributeError) as error:
        _warn_opaque(error)
        return call(*args)

    if not choice.kernel.inline or not _keyed:
        return call(*args)
    form: Kernel = functools.partial(_bound, choice.kernel.traced or choice.kernel.run, bind)
    if timed and choice.backend == "triton":
        from ep_ops.lowering.triton.autotune import fastest_form

        form = fastest_form(op, form, fakes, pathlib.Path(cache_dir(), "ep_ops", source_hash()))
    live = [i for i, fake in enumerate(fakes) if isinstance(fake, (Tensor, torch.SymInt))]
    schedules = _schedules_of(op) if choice.backend == "triton" else None
    if schedules is None:
        graph = trace(form, fakes, live)
    else:
        live += range(len(fakes), len(fakes) + len(schedules.lowered))
        graph = trace(functools.partial(schedules.run, form, len(fakes)), [*fakes, *schedules.fakes], live)
    if on_gpu and not asserts:
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg):
            node.target = values.opaque_assert
    inputs = list(args)
    if choice.backend == "triton":
        # The launches now hold these strides as numbers, so Inductor may no longer choose others.
        for i in live:
            if i < len(fakes) and isinstance(fakes[i], Tensor):
                inputs[i] = require_exact_strides(inputs[i], fakes[i].stride())
    inputs += [] if schedules is None else schedules.lowered
    # Otherwise Inductor could replace a GEMM of torch's, whose values tuning has checked, by a template of its own.
    with config.patch(max_autotune=False, max_autotune_gemm=False) if timed else contextlib.nullcontext():
        results = process_subgraph_nodes(graph, [inputs[i] for i in live])
    if schedules is None:
        return results
    result, made = results
    schedules.lowered += made
    return result


def _schedules_of(op: Op) -> "GraphSchedules | None":
    """Those that this graph has made of the offsets of the node that is being lowered."""
    from torch._inductor.virtualized import V

    from ep_ops.lowering.triton.schedule import GraphSchedules

    names = (each.name for each in compat.schema_arguments(op))
    offsets = dict(zip(names, V.graph.current_node.args, strict=False)).get("offsets")
    if not isinstance(offsets, torch.fx.Node):
        return None
    return vars(V.graph).setdefault("ep_ops_schedules", {}).setdefault(offsets, GraphSchedules())


def _bound(kernel: Kernel, bind: Callable[..., Call], *args: Any) -> Any:
    return kernel(*bind(*args).operands)


def _tracer() -> Kernel:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    def trace(form: Kernel, fakes: list[Any], live: list[int]) -> torch.fx.GraphModule:
        def call(*traced: Any) -> Any:
            replaced = dict(zip(live, traced, strict=True))
            return form(*(replaced.get(i, fake) for i, fake in enumerate(fakes)))

        with V.fake_mode, enable_python_dispatcher():
            # detach: a tensor that is passed twice must still give two placeholders
            inputs = [fakes[i].detach() if isinstance(fakes[i], Tensor) else fakes[i] for i in live]
            return make_fx(call, decomposition_table=select_decomp_table())(*inputs)

    return trace
