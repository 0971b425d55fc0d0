"""The ops' rules for ``torch.func`` and forward-mode AD, and the errors where there is none."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ep_ops.lowering.torch_private import functorch
from ep_ops.lowering.torch_private.compat import Op, pytree
from ep_ops.meta.operands import Arguments

# Each set holds arguments that an op is linear in together, while the others stay fixed.
LinearIn = Sequence[set[str]]


class VmapInfo(Protocol):
    batch_size: int


def refuse_across_ranks(*_: object) -> NoReturn:
    raise NotImplementedError(
        "torch.func transforms and forward-mode AD work on one rank only, and this call has a process group or "
        "DTensors. Use backward() or torch.autograd.grad."
    )


def one_rank_only(*tensors: Tensor) -> None:
    """Refuse transforms in a step across ranks that is an ``autograd.Function``, where torch would not say why."""
    if functorch.is_active() or (tensors and not torch.compiler.is_compiling() and functorch.has_tangent(tensors)):
        refuse_across_ranks()


_WEIGHTS = ("weight_format", "w_in_format", "w_out_format")  # packed, unless another operand has a format too


def refuse_fp8(args: Arguments) -> None:
    if any(value for name, value in args._asdict().items() if name.endswith("_format") and name not in _WEIGHTS):
        raise NotImplementedError(
            "Of the torch.func transforms only vmap works through FP8 GEMMs, and forward-mode AD does not. "
            "Use backward() or torch.autograd.grad, or fp8=None."
        )


def tangent(op: Op, linear_in: LinearIn, args: Arguments) -> object:
    """The product rule: one call of ``op`` for each set, with tangents in the place of its arguments."""
    with functorch.forward_mode(True):  # autograd turns it off, and a jvp around this one would then get zeros
        duals = {name: functorch.unpack_dual(value) for name, value in args._asdict().items()}
        primals = {name: primal for name, (primal, _) in duals.items()}
        tangents = {name: tangent for name, (_, tangent) in duals.items() if tangent is not None}
        terms = []
        for names in linear_in:
            if not names.isdisjoint(tangents):
                given = [name for name in names if primals[name] is not None]
                changed = {n: tangents.pop(n) if n in tangents else torch.zeros_like(primals[n]) for n in given}
                terms.append(op(**(primals | changed)))
        if tangents:
            raise NotImplementedError(f"{op.name()} has no forward-mode derivative by {', '.join(tangents)}.")
        return pytree.tree_map(lambda first, *rest: sum(rest, first), *terms)


def one_by_one(op: Op, fake: Callable[..., object]) -> Callable[..., object]:
    """A ``vmap`` rule that calls ``op`` for each element. Each may have its own plan, and its own FP8 scales."""

    def rule(info: VmapInfo, dims: tuple[object, ...], *args: Any) -> tuple[object, object]:
        def each(take: Callable[[Tensor, int], Sequence[Tensor]]) -> list[Sequence[Tensor] | None]:
            return [take(arg, dim) if isinstance(dim, int) else None for arg, dim in zip(args, dims, strict=True)]

        def element(parts: list[Sequence[Tensor] | None], index: int) -> list[object]:
            return [arg if part is None else part[index] for arg, part in zip(args, parts, strict=True)]

        if info.batch_size == 0:
            like = fake(*element(each(lambda arg, dim: [arg.new_empty(arg.movedim(dim, 0).shape[1:])]), 0))
            stacked = pytree.tree_map(lambda result: result[None][:0], like)
        else:
            parts = each(Tensor.unbind)
            results = [op(*element(parts, index)) for index in range(info.batch_size)]
            stacked = pytree.tree_map(lambda *same: torch.stack(same), *results)
        return stacked, pytree.tree_map(lambda _: 0, stacked)

    return rule
