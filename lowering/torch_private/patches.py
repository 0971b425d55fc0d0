"""Every attribute of torch or Triton that ep_ops replaces, with the reason and the version that makes it needless.

``PATCHES``, below the replacements, is the table. To add a patch, write a function that takes the original first, and
add a row. Delete both when the oldest torch that ep_ops supports reaches the row's ``fixed_in``.

``import ep_ops`` applies none of them. Those of the compiler are applied when it first traces one of our ops, and they
leave a graph that has nothing to do with ep_ops exactly as it would be. ``ep_ops.testing`` patches more, but only
inside its context managers.
"""

import functools
import inspect
import os
import pathlib
import pkgutil
import re
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch._guards import TracingContext
from torch.fx import GraphModule

if TYPE_CHECKING:
    from torch._inductor.codecache import FxGraphHashDetails
    from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
    from torch._inductor.scheduler import SchedulerNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

Original = Callable[..., None]

_PACKAGE = f"{pathlib.Path(__file__).parents[2]}{os.sep}"
_our_compiles: weakref.WeakSet[TracingContext] = weakref.WeakSet()  # those in which one of our ops has been traced
_cache_key: Callable[[], str]
before_state_dict: Callable[[torch.optim.Optimizer], None] | None = None  # set by ep_ops.parallel
after_copy: Callable[[torch.optim.Optimizer], None] | None = None  # likewise


def _is_ours(graph: torch.nn.Module | None) -> bool:
    """Whether ``graph`` holds one of our ops, or comes from a compile that traced one of them or our Python code.

    The nodes alone would not tell. In Dynamo's graph a tensor subclass can hide an op, the router's backward graph
    holds none, and a graph break can cut the shared expert off from the others.
    """
    files = (code.co_filename for code in TracingContext.get_traced_code() or ())
    if TracingContext.try_get() in _our_compiles or any(file.startswith(_PACKAGE) for file in files):
        return True
    modules = [] if graph is None else [each for each in graph.modules() if isinstance(each, GraphModule)]
    # An op with an effect, or one that writes to a tensor, is an argument of the node that wraps it.
    callees = (each for module in modules for node in module.graph.nodes for each in (node.target, *node.args))
    return any(getattr(each, "__module__", None) == "torch._ops.ep_ops" for each in callees)


def _add_to_cache_key(original: Original, details: "FxGraphHashDetails", *args: object, **options: object) -> None:
    original(details, *args, **options)
    if _is_ours(details.gm):
        vars(details)["ep_ops"] = _cache_key()  # both caches hash all the attributes of this object


def _restart_for_fixed_floats(original: Original, graph: GraphModule, shapes: "ShapeEnv", *args: object) -> None:
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import TensorifyState
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    original(graph, shapes, *args)
    fixed = {symbol for guard in shapes.guards if guard.expr.is_Equality for symbol in guard.expr.free_symbols}
    floats = [str(symbol) for symbol in fixed if symbol_is_type(symbol, SymT.FLOAT)]
    if not all(map(TensorifyState.should_specialize, floats)) and _is_ours(graph):
        for name in floats:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis  # Dynamo traces again with these as constants, which the cache key holds


def _keep_reads_behind_writes(original: Original, node: "SchedulerNode", *args: object, **options: object) -> None:
    from torch._inductor.virtualized import V

    original(node, *args, **options)
    if node.mutation_renames and _is_ours(V.graph.module):
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))


def _size_scratch_by_grid(original: Original, launcher: object, wrapper: "CppWrapperGpu") -> None:
    from torch._inductor.virtualized import V

    original(launcher, wrapper)
    if _is_ours(V.graph.module):
        size = re.compile(r"(int64_t \w*scratch\w*_size\[\] = \{)(?!.*grid_0)")
        lines, times_programs = wrapper.prefix._lines, r"\1int64_t(grid_0) * grid_1 * grid_2 * "
        lines[:] = [size.sub(times_programs, line) if isinstance(line, str) else line for line in lines]


def _allocate_scratch(_: Original, allocator: object, size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")  # aligned to 512 bytes, on the launch's own stream


def _with_one_thread(
    original: Original, group: object, store: "dist.Store", rank: int, size: int, *args: object, **named: object
) -> None:
    if args or "timeout" not in named:  # not torch's own call
        original(group, store, rank, size, *args, **named)
        return
    gloo = pkgutil.resolve_name("torch.distributed:ProcessGroupGloo")  # its stub lacks the options
    options = gloo._Options()
    options._threads, options._timeout = 1, named.pop("timeout")
    for name, value in named.items():
        setattr(options, name, value)
    interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [gloo.create_default_device()]
    original(group, store, rank, size, options)


def _show_optimizer(
    original: Callable[..., object], optimizer: torch.optim.Optimizer, *args: object, **options: object
) -> object:
    if before_state_dict is not None:
        before_state_dict(optimizer)
    return original(optimizer, *args, **options)


def _show_copy(original: Original, optimizer: torch.optim.Optimizer, state: object) -> None:
    original(optimizer, state)
    if after_copy is not None:
        after_copy(optimizer)


class Patch(NamedTuple):
    owner: str  # a module, or "module:Class"
    attribute: str
    replacement: Callable[..., object]  # takes the original, and then the original's arguments
    reason: str
    fixed_in: str | None  # the first torch that is known not to need it. None: every torch up to 2.16 needs it.
    upstream: str | None = None
    # :func:`on_trace` applies it once this module is loaded, so that it loads no part of the compiler that is not in
    # use. None: it has a function of its own, at the end of this file.
    once_loaded: str | None = None


PATCHES = {
    "cache key": Patch(
        "torch._inductor.codecache:FxGraphHashDetails",
        "__init__",
        _add_to_cache_key,
        reason="AOTAutograd's and Inductor's caches know an op only by its name, so they would serve the kernels of "
        "another version of ep_ops, or of other hardware settings. torch's own ways to extend the key change it for "
        "every graph in the process.",
        fixed_in=None,
        upstream="https://github.com/pytorch/pytorch/issues/160472",
        once_loaded="torch._inductor.config",
    ),
    "stale floats": Patch(
        "torch._functorch._aot_autograd.graph_compile",
        "tensorify_python_scalars",
        _restart_for_fixed_floats,
        reason="A float that has changed becomes an input of Dynamo's graph. If one op takes it as a tensor and "
        "another needs its value, AOTAutograd compiles the value in and caches the result with no guard. An activation "
        "would then clamp at the limit of another layer.",
        fixed_in=None,  # 2.16 mends it for clamp, but not for arguments such as a norm's eps
        upstream="https://github.com/pytorch/pytorch/issues/197889",
        once_loaded="torch._inductor.compile_fx",
    ),
    "lost dependency": Patch(
        "torch._inductor.scheduler:SchedulerNode",
        "recompute_size_and_body",
        _keep_reads_behind_writes,
        reason="When Inductor reshapes a CPU loop to fuse it, it forgets that the loop reads a buffer after a write to "
        "it. The router's backward pass then reads a gradient before the scatter that fills it, and gets zeros.",
        fixed_in="2.16.0.dev",
        upstream="https://github.com/pytorch/pytorch/pull/185873",
        once_loaded="torch._inductor.compile_fx",
    ),
    "scratch size": Patch(
        "torch._inductor.codegen.cpp_wrapper_gpu:DeferredTritonCallWrapper",
        "generate",
        _size_scratch_by_grid,
        reason="Each program of a Triton launch writes its TMA descriptors to its own part of a scratch buffer. The "
        "C++ wrapper, which AOTInductor uses, allocates one program's part, and the others write out of bounds.",
        fixed_in="2.13.0",
        once_loaded="torch._inductor.compile_fx",
    ),
    "scratch allocator": Patch(
        "triton.runtime._allocation:NullAllocator",
        "__call__",
        _allocate_scratch,
        reason="Triton takes scratch memory from an allocator that is set for each thread, and raises if there is "
        "none. Inductor sets one only at a kernel's first launch, so a compiled model would fail on any other thread. "
        "This replaces only that error, for any kernel. An allocator that the user has set is still used.",
        fixed_in=None,  # Triton 3.9 still raises
        upstream="https://github.com/triton-lang/triton/pull/10002",
    ),
    "gloo threads": Patch(
        "torch.distributed:ProcessGroupGloo",
        "__init__",
        _with_one_thread,
        reason="gloo's two worker threads write the name of their last collective to one string, without a lock, which "
        "can corrupt the heap. torch's functions that make groups drop gloo's option for the number of threads.",
        fixed_in=None,
    ),
    "optimizer saves": Patch(
        "torch.optim:Optimizer",
        "state_dict",
        _show_optimizer,
        reason="An optimizer whose experts have moved needs our hooks to save its state in expert order. If it is a "
        "copy, or only shares another's state, nothing leads to it: torch has a global hook for steps, but none for "
        "state_dict. This supplies one, until torch has such a hook.",
        fixed_in=None,
    ),
    "optimizer loads": Patch(
        "torch.optim:Optimizer",
        "load_state_dict",
        _show_optimizer,
        reason="Loaded state must follow experts that have moved, and torch has no global hook for load_state_dict "
        "either. This supplies one, until torch has such a hook.",
        fixed_in=None,
    ),
    "optimizer copies": Patch(
        "torch.optim:Optimizer",
        "__setstate__",
        _show_copy,
        reason="torch leaves an optimizer's hooks out of its copies and pickles, and has no hook for making one.",
        fixed_in=None,
    ),
}


@functools.cache  # so that a second call does not wrap the wrapper
def wrap(owner: object, name: str, replacement: Callable[..., object]) -> None:
    """Replace the function ``owner.name`` by ``replacement``, which takes the original first."""
    found = inspect.getattr_static(owner, name)
    is_bound_otherwise = isinstance(found, (staticmethod, classmethod))
    original = found.__func__ if is_bound_otherwise else found

    @functools.wraps(original)
    def patched(*args: object, **options: object) -> object:
        return replacement(original, *args, **options)

    setattr(owner, name, type(found)(patched) if is_bound_otherwise else patched)


@functools.cache
def _apply(name: str) -> None:
    patch = PATCHES[name]
    if patch.fixed_in is None or torch.__version__ < patch.fixed_in:
        wrap(pkgutil.resolve_name(patch.owner), patch.attribute, patch.replacement)


@functools.cache
def _apply_or_warn(name: str) -> bool:
    try:
        _apply(name)
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"ep_ops cannot apply its patch {name!r} to torch {torch.__version__} ({error!r}). Upgrade ep_ops, or use "
            f"an earlier torch. The patch has this reason: {PATCHES[name].reason}",
            stacklevel=2,
        )
        return False
    return True


def on_trace(cache_key: Callable[[], str]) -> None:
    """Mark the running compile as ours, and patch what is loaded of the compiler. ``cache_key`` extends our keys."""
    global _cache_key
    _cache_key = cache_key
    if (context := TracingContext.try_get()) is not None:
        _our_compiles.add(context)
    for name, patch in PATCHES.items():
        if patch.once_loaded in sys.modules:
            _apply_or_warn(name)


def caches_are_keyed() -> bool:
    """Whether the compiler's caches tell one version of ep_ops from another."""
    return _apply_or_warn("cache key")


@functools.cache
def provide_scratch() -> bool:
    """Give Triton memory for the descriptors that a kernel builds as it starts. False if it has no place for that."""
    try:
        _apply("scratch allocator")
    except (ImportError, AttributeError):
        return False
    return True


def hook_optimizer_state_dicts() -> None:
    """From now on, call ``before_state_dict`` before any optimizer saves or loads, and ``after_copy`` with a copy."""
    _apply("optimizer saves")
    _apply("optimizer loads")
    _apply("optimizer copies")


def use_one_gloo_thread() -> None:
    """Have every gloo group that this process makes from now on run its collectives on one thread.

    Call it before ``init_process_group``. With torch's two threads, DTensor's gathers can corrupt the heap.
    """
    _apply("gloo threads")
