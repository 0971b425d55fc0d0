"""The private names of torch's dispatcher, Dynamo, checkpoints and FSDP that ep_ops needs.

If torch lacks one, then either the import fails and names it, or there is a fallback where it is used. So no call of an
op fails halfway for a missing name.
"""

import functools
import inspect
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import _get_proxies, get_proxy_mode
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode

from ep_ops.lowering.walk import autograd_sources

# The names that functions of this package use, and that have no fallback, by their owner in torch.
REQUIRED = {
    "torch": "_assert_async _check _disable_dynamo",
    "torch._C": "_AutoDispatchBelowAutograd _DisableTorchDispatch _SetExcludeDispatchKeyGuard "
    "_after_autograd_keyset _any_requires_grad _dispatch_keys _dispatch_tls_local_include_set _is_fwd_grad_enabled "
    "_get_sm_carveout_experimental _is_torch_function_mode_enabled _pop_torch_dispatch_stack "
    "_current_autograd_node _push_on_torch_dispatch_stack _will_engine_execute_node",
    "torch._C._autograd": "CreationMeta _get_current_graph_task_keep_graph _profiler_enabled _set_creation_meta",
    "torch._C._functorch": "is_batchedtensor is_gradtrackingtensor",
    "torch._guards.TracingContext": "get_traced_code try_get",
    "torch.Tensor": "_base _is_view _version",
    "torch.UntypedStorage": "_cdata",
    "torch.autograd.forward_ad": "_current_level",
    "torch.nn.modules.module": "_has_any_global_hook",
}


def check_required() -> None:
    for name in (f"{owner}.{each}" for owner, names in REQUIRED.items() for each in names.split()):
        try:
            operator.attrgetter(name.removeprefix("torch."))(torch)
        except AttributeError:
            raise ImportError(
                f"ep_ops needs {name}, which torch {torch.__version__} lacks. Upgrade ep_ops, or use an earlier torch."
            ) from None


check_required()

Params = ParamSpec("Params")
Result = TypeVar("Result")
Args = Sequence[object]
Kwargs = Mapping[str, object]

_Key = torch.DispatchKey
Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket
HigherOrderOp = torch._ops.HigherOrderOperator
Subclasses = Sequence[type[torch.Tensor]]
Handler = Callable[[Op, Subclasses, Args, Kwargs], object]
pytree = _pytree
to_copy = torch.ops.aten._to_copy.default
outside_tracing = _disable_current_modes
reparametrized = _reparametrize_module  # a context in which a module has other tensors, which Dynamo traces
without_storage = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
_PLAIN_TENSORS = {
    torch.DispatchKeySet(device).add(autograd).raw_repr()
    for device, autograd in ((_Key.CPU, _Key.AutogradCPU), (_Key.CUDA, _Key.AutogradCUDA))
}


@functools.cache
def warn_once(message: str) -> None:
    """Say that a fallback is in use, once whatever the warning filters are."""
    warnings.warn(message, stacklevel=2)


def op_name(op: Op) -> str:
    return op._opname


def schema_arguments(op: Op) -> list[torch.Argument]:
    return op._schema.arguments


def named_arguments(op: Op, args: Sequence[Result], kwargs: Mapping[str, Result] | None = None) -> dict[str, Result]:
    """The arguments that a call of ``op`` gives, by their names in its schema."""
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False), **(kwargs or {}))


def decomposed(op: Op, args: Args, kwargs: Kwargs) -> object:
    """Run ``op``, which must write to nothing, as simpler ops on fp32 tensors. NotImplemented if torch cannot."""
    # Without the wrappers that promote types, which take seconds to import Dynamo.
    return inspect.unwrap(decomposition_table.get(op, op.decompose))(*args, **kwargs)


def needs_graph(args: Args) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def wanted_inputs(node: torch.autograd.graph.Node, names: Sequence[str]) -> list[str]:
    """Of the ``names`` of ``node``'s inputs that require a gradient, those that the running backward pass wants."""
    if torch._C._current_autograd_node() is not node:  # it is called by hand, perhaps inside another pass
        return list(names)
    wanted = []
    for name, following in zip(names, autograd_sources(node), strict=True):
        try:
            if torch._C._will_engine_execute_node(following):
                wanted.append(name)
        except RuntimeError:  # for a leaf that autograd.grad was asked for, and under compiled autograd
            wanted.append(name)
    return wanted


def keeps_graph() -> bool:
    """Whether the running backward pass has ``retain_graph=True``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def keep_on_context(tensor: torch.Tensor) -> None:
    """Have a compiled forward pass hand ``tensor`` to backward as ``ctx.name = tensor`` does: past any hook."""
    for each in (tensor, tensor._base) if get_proxy_mode() is not None else ():
        for proxy in () if each is None else _get_proxies(each):
            proxy.node.meta["saved_tensor_with_no_vc_check"] = True


def below_autograd(op: Op, keyset: torch.DispatchKeySet, kernel: Callable[..., Result], args: Args) -> Result:
    """Go on with ``op`` after its autograd kernel. Plain tensors go straight to ``kernel``, which saves several us."""
    with torch._C._AutoDispatchBelowAutograd():
        if keyset.raw_repr() in _PLAIN_TENSORS:
            return kernel(*args)
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)


def _bits(*keys: torch.DispatchKey) -> int:
    return functools.reduce(operator.or_, (torch.DispatchKeySet(key).raw_repr() for key in keys))


_IDLE_THREAD = _bits(_Key.BackendSelect, _Key.ADInplaceOrView)
_ORDINARY = _bits(_Key.CPU, _Key.CUDA, _Key.AutogradCPU, _Key.AutocastCPU, _Key.AutocastCUDA, _Key.ADInplaceOrView)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_unobserved(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether an op would reach its kernel with no autograd, subclass, mode, tracer or profiler on the way."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or torch._C._dispatch_keys(tensor).raw_repr() & ~_ORDINARY:
            return False
    return not (
        torch._C._dispatch_tls_local_include_set().raw_repr() & ~_IDLE_THREAD
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
        or needs_graph(tensors)
    )


def mark_static(placeholder: torch.fx.Node) -> None:
    """Have Inductor use an input of Dynamo's graph where it lies, as it does a parameter, and never a copy of it."""
    placeholder.meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")


def in_joint_graph(tensor: torch.Tensor) -> bool:
    """Whether AOTAutograd is tracing ``tensor``, so that no autograd will run on the graph that it records."""
    return isinstance(tensor, FunctionalTensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is a dense one of no subclass, or stands for one in a trace."""
    kinds = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
    return type(tensor) in kinds and tensor.layout == torch.strided


def storages(values: object) -> set[int]:
    """An id for the memory of each tensor in a pytree: fake ones too, and those inside a subclass or a transform."""
    keys = set()
    for each in pytree.tree_leaves(values):
        if is_traceable_wrapper_subclass(each):
            keys |= storages([getattr(each, name) for name in each.__tensor_flatten__()[0]])
        elif isinstance(each, torch.Tensor) and each.layout == torch.strided:
            keys.add(torch.func.debug_unwrap(each).untyped_storage()._cdata)
    return keys


class _Handing(TorchDispatchMode):
    """Hands each op to a function, with the tensor subclasses among its arguments."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping Dynamo would import it

    def __torch_dispatch__(self, op: Op, types: Subclasses, args: Args = (), kwargs: Kwargs | None = None) -> object:
        return self.handler(op, types, args, kwargs or {})


def _handled_by(handler: Handler, function: Callable[..., Result], *args: object) -> Result:
    torch._C._push_on_torch_dispatch_stack(_Handing(handler))  # entering it would also set flags that all threads share
    try:
        return function(*args)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def dispatched_directly(function: Callable[..., Result], *args: object) -> Result:
    """Call ``function`` on tensor subclasses. torch's own dispatch to a subclass would import DTensor, in 0.7 s."""

    def hand_over(op: Op, types: Subclasses, args: Args, kwargs: Kwargs) -> object:
        if not types:
            return op(*args, **kwargs)
        return dispatched_directly(types[0].__torch_dispatch__, op, types, args, kwargs)

    return _handled_by(hand_over, function, *args)


def aten_calls(function: Callable[..., Result], *args: object) -> tuple[Result, list[tuple[Op, Any]]]:
    """The result of ``function``, and each op that it called with that op's result."""
    calls: list[tuple[Op, Any]] = []

    def note(op: Op, _: Subclasses, args: Args, kwargs: Kwargs) -> object:
        calls.append((op, result := op(*args, **kwargs)))
        return result

    return _handled_by(note, function, *args), calls


def writes_to(memory: set[int], function: Callable[..., object], args: Args, kwargs: Kwargs) -> bool:
    """Whether a call on fake tensors may write to ``memory``. It is stopped before it does."""

    def watch(op: Op, _: Subclasses, args: Args, kwargs: Kwargs) -> object:
        named, schema = named_arguments(op, args, kwargs), op._schema.arguments
        if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
            raise PermissionError  # running it again would leave a new size unbound
        if storages([named.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]) & memory:
            raise PermissionError
        return op(*args, **kwargs)

    try:
        with torch.no_grad():
            _handled_by(watch, lambda: function(*args, **kwargs))
    except Exception:  # also if it cannot be run again
        return True
    return False


def modules_being_exported() -> dict[str, object]:
    """The stack of modules that a non-strict ``torch.export`` is inside of, which the caller may change."""
    if not torch._C._is_torch_function_mode_enabled():  # every export has such a mode, and this is the quicker question
        return {}
    return getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})


def hidden_from_dynamo(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Keep Dynamo from compiling ``function`` and what it calls, as it would for an eager call after a graph break."""
    # torch.compiler.disable does that too, but it imports Dynamo and adds time to every call.
    try:
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    except (ImportError, TypeError):
        return torch.compiler.disable(function)
    return function


def never_traced(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """``torch.compiler.disable``, which imports Dynamo only at the first call."""
    return torch._disable_dynamo(function)


def called_while_tracing(function: Callable[..., None]) -> Callable[..., None]:
    """``torch.compiler.assume_constant_result``, without importing Dynamo: it makes the call, outside the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return hidden_from_dynamo(function)


def guarded_truth() -> property:
    """A property that gives ``bool(self)``, and that compiled code evaluates anew before each call.

    Dynamo would trace a getter that is written in Python, and fail where that reads a tensor's version counter. A
    getter that is written in C is called as it is, and Dynamo guards on the result.
    """
    return property(operator.truth)


def has_step_hooks(optimizer: object) -> bool:
    """Whether ``optimizer.step`` runs the step hooks, which ``Optimizer.__init__`` arranges for its class."""
    return getattr(getattr(type(optimizer), "step", None), "hooked", False)


def has_global_module_hooks() -> bool:
    """Whether calling any module runs hooks, as after ``register_module_forward_hook``."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether calling ``module``, or a module inside it, runs a forward hook or a global hook."""
    own = module._forward_hooks or module._forward_pre_hooks or has_global_module_hooks()
    return bool(own) or any(each is not None and has_forward_hooks(each) for each in module._modules.values())


def is_exporting() -> bool:
    """``torch.compiler.is_exporting()``, which the Dynamo of torch 2.11 answers with True under any compile."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def in_environment(key: object) -> bool:
    """Whether a variable, given as ``os.environ.encodekey(name)``, is set."""
    # Dynamo guards on a key's absence from a dict, but not from os.environ itself: setting it would not recompile.
    return key in os.environ._data  # type: ignore[attr-defined]


def mark_rows_unbacked(tensor: torch.Tensor) -> None:
    """Keep a compiled function that takes ``tensor`` from specializing on its first dimension."""
    try:
        from torch._dynamo.decorators import mark_unbacked
    except ImportError as error:
        warnings.warn(f"ep_ops: a compiled function may compile again for each plan ({error}).", stacklevel=1)
    else:
        mark_unbacked(tensor, 0)


def is_under_fsdp(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def keep_in_order(library: torch.library.Library, op: Op) -> None:
    """Keep the compiler from dropping, merging or reordering ``op``, and a checkpoint from repeating it."""
    # This has no fallback: without the effect, Inductor deletes collectives and gradients are silently wrong.
    library._register_effectful_op(op.name(), torch.library.EffectType.ORDERED)
    never_recompute(library, op)


def never_recompute(library: torch.library.Library, op: Op) -> None:
    """Have a compiled checkpoint save ``op``'s result, whatever its policy says.

    A checkpoint marks every op inside it for recomputation, and an ordered op cannot be repeated in the backward graph.
    """
    # This has no fallback: a router's choice that is made again may differ, and the gradients would then be wrong.
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, _tag_as_saved, lib=library)
    torch.library.register_torch_dispatch(op, _CachingTorchDispatchMode, _overrule_policy, lib=library)


def _tag_as_saved(mode: TorchDispatchMode, *call: object) -> object:
    """In torch 2.11, a node takes its checkpoint policy from the tracer's current metadata."""
    mark = traceback.current_meta.get("recompute")
    if mark is None:
        return mode.__torch_dispatch__(*call)
    traceback.current_meta["recompute"] = CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        traceback.current_meta["recompute"] = mark


def _overrule_policy(mode: _CachingTorchDispatchMode, *call: object) -> object:
    """In torch 2.13, the checkpoint asks its policy after a node is made. An eager checkpoint is left as it is."""
    policy = mode.policy_fn
    if get_proxy_mode() is not None:
        mode.policy_fn = lambda *_, **__: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        mode.policy_fn = policy


def inductor_compiles_assertions() -> bool:
    """Whether Inductor has Triton compile a kernel's assertions."""
    from torch._inductor import config

    return config.assert_indirect_indexing and not torch.version.hip


def sm_carveout() -> int:
    """The multiprocessors that the user keeps free of GEMMs, as cuBLAS and Inductor's templates do."""
    return torch._C._get_sm_carveout_experimental() or 0
