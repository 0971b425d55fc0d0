"""The Inductor lowering: select an op's kernel, then trace it into the graph or leave it a call.

Every private name of Inductor that ep_ops needs at run time is in this module.
"""

import functools
import hashlib
import pathlib
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering.inlining import Kernel, inline_form
from ep_ops.lowering.select import select

_waiting: list[torch._ops.OpOverload] = []


def lower(op: torch._ops.OpOverload) -> None:
    """Give ``op`` a lowering, as soon as Inductor is in use."""
    _waiting.append(op)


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
        try:
            _register(ops)
        except (ImportError, AttributeError, TypeError) as error:
            _warn_opaque(error)


@functools.cache
def source_hash() -> str:
    """A digest of the sources that shape compiled graphs: formulas, fakes and kernels."""
    digest = hashlib.sha256()
    for package in ("ep_ops._ops", "ep_ops.lowering", "ep_ops.meta"):
        for path in sorted(pathlib.Path(sys.modules[package].__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _key_caches(config: Any) -> None:
    # The caches key on the graph, where an op is only a name, and on this setting. Without the digest they would
    # serve the kernels of an older ep_ops.
    try:
        config.unsafe_marked_cacheable_functions["ep_ops"] = source_hash()
    except AttributeError as error:
        _warn_opaque(error)
        _waiting.clear()  # a call always reaches today's kernel, so it is safe to cache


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


def _register(ops: list[torch._ops.OpOverload]) -> None:
    from torch._inductor import lowering

    for op in ops:
        call = lowering.fallback_handler(op, add_to_fallback_set=False)
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(_lower, op, call))


def _lower(op: torch._ops.OpOverload, call: Kernel, *args: Any) -> Any:
    try:
        from torch._inductor.ir import ExternKernel
        from torch._inductor.lowering import process_subgraph_nodes
        from torch._inductor.virtualized import V

        require_exact_strides = ExternKernel.require_exact_strides
        *fakes, override = torch.fx.node.map_arg(V.graph.current_node.args, lambda node: node.meta["val"])
        trace = _tracer()
    except (ImportError, AttributeError) as error:
        _warn_opaque(error)
        return call(*args)

    choice = select(op._opname, fakes, override)
    form = inline_form(choice.kernel)
    if form is None:
        return call(*args)
    live = [i for i, fake in enumerate(fakes) if isinstance(fake, (Tensor, torch.SymInt))]
    graph = trace(form, fakes, live)
    inputs = list(args)
    if choice.backend == "triton":
        # The launches now hold these strides as numbers, so Inductor may no longer choose others.
        for i in live:
            if isinstance(fakes[i], Tensor):
                inputs[i] = require_exact_strides(inputs[i], fakes[i].stride())
    return process_subgraph_nodes(graph, [inputs[i] for i in live])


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
