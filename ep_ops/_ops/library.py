"""Defines an op from its schema, its fake implementation and its autograd formula."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops._ops import transforms
from ep_ops.lowering import select
from ep_ops.lowering.registry import Call
from ep_ops.lowering.torch_private import compat, dynamo, functorch, inductor
from ep_ops.lowering.torch_private.compat import Op
from ep_ops.meta.operands import BUFFER_NAMES, Arguments
from ep_ops.meta.rules import Rule

LIBRARY = torch.library.Library("ep_ops", "DEF")

# Kernels take any strides, so Inductor need not reproduce the eager ones.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
Formula = Callable[[Arguments], object]
Flat = Callable[..., object]  # takes its arguments one by one
_kernels: dict[Op, Flat] = {}


def declare(schema: str) -> Op:
    LIBRARY.define(schema, tags=_TAGS)
    name, _, overload = schema.partition("(")[0].partition(".")
    return getattr(getattr(torch.ops.ep_ops, name), overload or "default")


@functools.cache
def arguments_of(op: Op) -> Any:
    """The named tuple of ``op``'s arguments. The dispatcher leaves out trailing defaults, and this puts them back."""
    arguments = compat.schema_arguments(op)
    defaults = [argument.default_value for argument in arguments if argument.has_default_value()]
    return collections.namedtuple("Arguments", [argument.name for argument in arguments], defaults=defaults)


def define(schema: str, fake: Flat, bind: Callable[[Arguments], Call] | None = None) -> Op:
    """An op that runs the kernel that selection picks.

    ``fake`` and the kernels take the operands that ``bind`` makes of the named arguments. By default those are the
    arguments themselves, but for the last, ``backend``.
    """
    op = declare(schema)
    name, arguments = compat.op_name(op), arguments_of(op)

    def bound(*args: Any) -> Call:
        if bind is not None:
            return bind(arguments(*args))
        *operands, backend = args
        return Call(tuple(operands), backend)

    def run(*args: object) -> object:
        call = bound(*args)
        return select.select(name, args, call).kernel.run(*call.operands)

    def allocate(*args: object) -> object:
        return fake(*bound(*args).operands)

    _implement(op, allocate, run)
    inductor.lower(op, bound)
    return op


def skips_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing observes or differentiates an eager call, so :func:`run_now` can save the dispatcher's time."""
    return not torch.compiler.is_compiling() and compat.is_unobserved(tensors) and not functorch.has_tangent(tensors)


def call(op: Op, *args: object) -> Any:
    """``op(*args)``, straight by its kernel if that makes no difference."""
    if skips_dispatcher([arg for arg in args if isinstance(arg, Tensor)]):
        return _kernels[op](*args)
    return op(*args)


def run_now(rule: Rule, args: tuple[object, ...], tensors: tuple[Tensor, ...], call: Call) -> Any:
    """The kernel of ``rule``'s op. ``args`` are what the rule names, and ``tensors`` the tensors among them."""
    rule.check(args)
    kernel = select.select(rule.op, tensors, call).kernel.run
    return _without_autocast(kernel, tensors[0], call.operands)


def define_call(schema: str, fake: Formula, kernel: Formula, vmap: Flat | None = None) -> Op:
    """An op with one kernel, which stays a call under Inductor. ``fake`` and ``kernel`` take the named arguments."""
    op = declare(schema)
    arguments = arguments_of(op)
    _implement(op, lambda *args: fake(arguments(*args)), lambda *args: kernel(arguments(*args)), vmap)
    return op


def define_ordered(
    schema: str, fake: Formula, kernel: Formula, reads_host: Callable[[Arguments], bool] = lambda _: True
) -> Op:
    """An op that communicates: the compiler may not drop, merge, reorder or repeat it.

    No CUDA graph holds a call for whose arguments ``reads_host`` is true.
    """
    op = define_call(schema, fake, kernel, transforms.refuse_across_ranks)
    compat.keep_in_order(LIBRARY, op)
    inductor.lower_in_order(op, lambda *args: reads_host(arguments_of(op)(*args)))
    return op


def rewrite_this_graph(*_: object) -> None:
    """Have ``lowering/fusion`` rewrite the graph that Dynamo is building."""
    from ep_ops.lowering.fusion.patterns import rewrite  # its table names ops, which are defined after this module

    dynamo.rewrite_when_traced(rewrite)


def _implement(op: Op, fake: Flat, kernel: Flat, vmap: Flat | None = None) -> None:
    names = arguments_of(op)._fields
    rule = Rule(compat.op_name(op), names) if "backend" in names else None  # the other ops only call torch's

    def traced(*args: object) -> object:
        inductor.on_trace()
        if not BUFFER_NAMES.keys().isdisjoint(names) and dynamo.is_tracing():  # the user may have cast its weight
            rewrite_this_graph()
        if rule is not None:
            rule.check_traced(args)
        return fake(*args)

    def checked(*args: Any) -> object:
        if rule is not None:
            rule.check(args)
        return _without_autocast(kernel, args[0], args)

    _kernels[op] = compat.hidden_from_dynamo(checked)
    LIBRARY.impl(op, _kernels[op], "CompositeExplicitAutograd")
    torch.library.register_fake(op, traced, lib=LIBRARY)
    torch.library.register_vmap(op, vmap or transforms.one_by_one(op, fake), lib=LIBRARY)


@compat.hidden_from_dynamo
def _without_autocast(kernel: Flat, first: Tensor, args: tuple[object, ...]) -> Any:
    # The public functions have already cast what autocast should. A kernel's own fp32 GEMMs must stay fp32.
    device = "cpu" if first.is_cpu else first.device.type
    if (device == "cpu" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return kernel(*args)
    return kernel(*args)


class Saved:
    """What a formula's ``save`` returned, as attributes.

    Attributes:
        trained: the arguments that require a gradient.
        needs: those of them whose gradient this pass wants.
        buffers: by weight, its ``grad_into`` and ``grad_scale``. A gradient that the formula returns is added there.
    """

    def __init__(self, ctx: Any, trained: set[str], needs: set[str]) -> None:
        self.__dict__.update(ctx.values, _ctx=ctx)
        self.trained, self.needs = trained, needs
        self.buffers: dict[str, tuple[Tensor, float]] = ctx.buffers

    def __getattr__(self, name: str) -> Any:
        # Tensors are unpacked on first use: under a checkpoint that starts the recomputation, and its exchanges.
        if name not in self._ctx.names:
            raise AttributeError(name)
        self.__dict__.update(zip(self._ctx.names, self._ctx.saved_tensors, strict=True))
        return self.__dict__[name]


Gradients = dict[str, Tensor | None]  # by argument


def differentiate(
    op: Op,
    save: Callable[[Arguments, Any], dict[str, object]],
    backward: Callable[..., Gradients],
    *,
    leading: int = 0,
    in_forward: Callable[[Arguments], Arguments] | None = None,
    linear_in: transforms.LinearIn = (),
    decomposed: Formula | None = None,
) -> None:
    """Register ``op``'s autograd formula: ``save(arguments, result)``, then ``backward(saved, *gradients)``.

    This is ``torch.library.register_autograd`` without its walk of the schema at each call, which takes 40 us for 13
    arguments and 120 us for 24.

    Args:
        leading: only this many results have gradients. Those that nothing used come as None.
        in_forward: the arguments, without those that only backward reads. A compiler may then compute these there.
        linear_in: what gives the tangent, in forward mode.
        decomposed: what runs in the op's place in forward mode and under ``torch.func.grad``. An op with neither of
            these two refuses both, as one that communicates must.
    """
    arguments, kernel = arguments_of(op), _kernels[op]
    weights = {
        name: operator.attrgetter(*fields) for name, fields in BUFFER_NAMES.items() if fields[0] in arguments._fields
    }
    is_local = bool(linear_in or decomposed)

    def forward(ctx: Any, run: Callable[[Sequence[object]], Any], *args: Any) -> object:
        named = arguments(*args)
        # Not as saved tensors: other backward passes write to them meanwhile, and a hook may swap in a copy.
        ctx.buffers = {name: found for name, get in weights.items() if (found := get(named))[0] is not None}
        for buffer, _ in ctx.buffers.values():
            compat.keep_on_context(buffer)
        if compat.in_joint_graph(args[0]):
            read = named._replace(**{BUFFER_NAMES[name][0]: None for name in weights})
            args = tuple(read if in_forward is None else in_forward(read))
        result = run(args)
        kept = save(named, result)
        ctx.names = [name for name, value in kept.items() if value is not None and isinstance(value, Tensor)]
        ctx.save_for_backward(*[kept.pop(name) for name in ctx.names])
        ctx.values = kept
        if leading:
            ctx.mark_non_differentiable(*result[leading:])
            ctx.set_materialize_grads(False)  # or autograd would allocate zeros for the others
        return result

    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *needs = ctx.needs_input_grad
        trained = list(itertools.compress(arguments._fields, needs))
        # An op that communicates computes all its gradients, so that it makes the same calls in every pass.
        wanted = compat.wanted_inputs(ctx, trained) if is_local else trained
        if ctx.buffers and torch.is_grad_enabled():
            raise RuntimeError("grad_into and main_grad have no second derivative. Use create_graph=False.")
        found = backward(Saved(ctx, set(trained), set(wanted)), *(grads[:leading] if leading else grads))
        for name, (buffer, scale) in ctx.buffers.items():
            if (grad := found.pop(name, None)) is not None:
                buffer.add_(grad, alpha=scale)
        return None, *[found.get(name) if need else None for name, need in zip(arguments._fields, needs, strict=False)]

    def dual_forward(ctx: Any, run: Callable[[Sequence[object]], Any], *args: Any) -> object:
        ctx.duals = arguments(*args)
        ctx.set_materialize_grads(False)  # or jvp would get zeros as large as each weight
        return forward(ctx, run, *args)

    def jvp(ctx: Any, *_: object) -> object:
        ctx.set_materialize_grads(True)
        return transforms.tangent(op, linear_in, vars(ctx).pop("duals"))

    def function(base: Any, **methods: Flat) -> Any:
        hidden = {name: staticmethod(compat.hidden_from_dynamo(method)) for name, method in methods.items()}
        return type(f"ep_ops_{compat.op_name(op)}_", (base,), hidden)

    formula = function(torch.autograd.Function, forward=forward, backward=gradients)
    level_formula = function(functorch.OneLevelFunction, forward=forward, backward=gradients)
    dual_formula = function(level_formula, forward=dual_forward, jvp=jvp)

    def with_autograd(keyset: torch.DispatchKeySet, *args: object) -> object:
        dual = functorch.has_tangent(args)
        if not dual and not compat.needs_graph(args):
            return compat.below_autograd(op, keyset, kernel, args)
        run = functools.partial(compat.below_autograd, op, keyset, kernel)
        if not dual and not functorch.is_active():
            return formula.apply(run, *args)
        transforms.refuse_fp8(arguments(*args))
        if decomposed is not None:
            return decomposed(arguments(*args))
        if not linear_in:
            transforms.refuse_across_ranks()
        return functorch.apply_at_this_level(dual_formula if dual else level_formula, run, *args)

    LIBRARY.impl(op, compat.hidden_from_dynamo(with_autograd), "Autograd", with_keyset=True)


def detach_results(op: Op) -> None:
    """Keep ``op``'s results off the graph. A ``detach`` before it would not do: ``run_decompositions`` removes that."""

    def detached(keyset: torch.DispatchKeySet, *args: object) -> object:
        return compat.below_autograd(op, keyset, _kernels[op], args)

    LIBRARY.impl(op, compat.hidden_from_dynamo(detached), "Autograd", with_keyset=True)
