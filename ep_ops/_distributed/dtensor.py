"""DTensor arguments to local tensors, and local results back, by the rules of :mod:`ep_ops.meta.sharding`.

Imported only once a DTensor turns up.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from ep_ops._arguments import Group, needs_grad, process_group
from ep_ops._distributed import collectives, shared_parameters
from ep_ops._distributed.deferred import AnyPlan
from ep_ops._experts import Parameters, Settings
from ep_ops._ops.transforms import one_rank_only
from ep_ops._weights import writes
from ep_ops.lowering.torch_private.versions import to_local
from ep_ops.lowering.transport import groups
from ep_ops.meta import sharding
from ep_ops.meta.activation import Activation
from ep_ops.meta.sharding import Split

_ZERO_GRADIENTS = torch.__version__ < "2.13"  # where the local tensor gets no gradient, to_local() makes one of zeros


def _no_gradient(_: Tensor) -> None:
    return None


@torch.compiler.assume_constant_result
def _same_ranks(first: str, second: str) -> bool:
    return dist.get_process_group_ranks(groups.resolve(first)) == dist.get_process_group_ranks(groups.resolve(second))


@torch.compiler.assume_constant_result
def _common_ranks(first: str, second: str) -> int:
    ranks = dist.get_process_group_ranks(groups.resolve(first))
    return len(set(ranks).intersection(dist.get_process_group_ranks(groups.resolve(second))))


def _group_names(value: DTensor) -> list[str]:
    mesh = value.device_mesh
    return [mesh.get_group(dim).group_name for dim in range(mesh.ndim)]


def wrap(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: tuple[int, ...]) -> Tensor:
    # The global shape is given, because from_local would assume that every rank has as many tokens as this one.
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=tuple(strides))  # type: ignore[arg-type]


def local_ids(ids: DTensor, group: Group | None) -> tuple[Tensor, dist.ProcessGroup, bool, dict[str, Any]]:
    """This rank's ids, the experts' group, whether tokens are exchanged over it, and the fields that a plan records."""
    one_rank_only()
    if group is None and ids.device_mesh.ndim != 1:
        raise ValueError(f"topk_ids is on a {ids.device_mesh.ndim}-D mesh, so group must name the experts' dimension.")
    group = process_group(ids.device_mesh if group is None else group)
    exchanged = True  # over a group that is not in the ids' mesh, each rank has tokens of its own
    for name, placement in zip(_group_names(ids), ids.placements, strict=True):
        split = sharding.tokens_are_split("topk_ids", placement)
        if _same_ranks(name, group.group_name):
            exchanged = split
    local = ids.to_local()
    fields = {"_mesh": ids.device_mesh, "_placements": ids.placements, "_all_tokens": local.new_empty(ids.shape[0], 0)}
    return local, group, exchanged, fields


def local_tokens(name: str, value: Tensor, plan: AnyPlan) -> Tensor:
    """This rank's part of a per-token argument, which must be placed as the plan's ids were."""
    one_rank_only()
    if plan._mesh is None:
        raise ValueError(f"{name} is a DTensor, but the plan was made from plain topk_ids. Make both one or the other.")
    if not isinstance(value, DTensor):
        raise ValueError(f"{name} is a plain tensor, but the plan was made from DTensor topk_ids. Place it like them.")
    if value.placements != plan._placements:
        raise ValueError(f"{name} has placements {value.placements}, but topk_ids had {plan._placements}.")
    if value.device_mesh != plan._mesh:
        raise ValueError(f"{name} is on another DeviceMesh than topk_ids was.")
    return to_local(value)


def placed_tokens(y: Tensor, plan: AnyPlan) -> Tensor:
    """``y``, placed as the plan's ids were."""
    assert plan._mesh is not None and plan._placements is not None and plan._all_tokens is not None
    return wrap(y, plan._mesh, plan._placements, (plan._all_tokens.shape[0], y.shape[1]))


def token_groups(x: DTensor) -> tuple[str, ...]:
    """The groups over which ``x [..., D]`` divides its tokens."""
    one_rank_only()
    for placement in x.placements:
        if sharding.shard_dim(placement) in (-1, x.dim() - 1):
            raise ValueError(f"x has placement {placement}; it must be Replicate(), or Shard on a token dimension.")
    return tuple(name for name, p in zip(_group_names(x), x.placements, strict=True) if not p.is_replicate())


def like_tokens(local: Tensor, x: DTensor) -> Tensor:
    """``local [..., n]``, with the leading dimensions and placements of ``x [..., D]``."""
    return wrap(local, x.device_mesh, x.placements, (*x.shape[:-1], local.shape[-1]))


def flat_tokens(x: DTensor) -> Tensor:
    """``x [..., n] -> [T, n]``, each rank flattening its own tokens. Nothing moves, so only local order is kept."""
    token_groups(x)
    placements = [placement if placement.is_replicate() else Shard(0) for placement in x.placements]
    tokens = 1
    for size in x.shape[:-1]:
        tokens *= size
    return wrap(to_local(x).flatten(0, -2), x.device_mesh, placements, (tokens, x.shape[-1]))


def whole_parameter(name: str, parameter: Tensor, over: tuple[str, ...]) -> Tensor:
    """A replicated parameter as a plain tensor, its gradient summed ``over`` the groups that divide the tokens."""
    one_rank_only()
    if isinstance(parameter, DTensor):
        if not all(placement.is_replicate() for placement in parameter.placements):
            raise ValueError(f"{name} has placements {parameter.placements}; it must be replicated.")
        parameter = to_local(parameter)
    return collectives.copy_to_groups(parameter, over)


def _counted_once(bias: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    """A bias for partial sums: each rank adds its fraction, and gets the whole gradient."""
    return collectives.copy_to_groups(bias, (mesh.get_group(dim).group_name,)) / mesh.size(dim)


def _check_together(operands: dict[str, Any], first: str) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, DTensor) or operand.device_mesh != operands[first].device_mesh:
            raise ValueError(f"{first} and {name} must both be DTensors on one mesh, or both be plain tensors.")


def local_grouped_mm(
    rows: Any, weight: Any, offsets: Any, bias: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Callable[[Tensor], Tensor]]:
    """The local operands of ``grouped_mm``, and the function that turns the local result into the global one."""
    one_rank_only()
    if isinstance(offsets, DTensor):
        offsets = whole_parameter("offsets", offsets, ())
    placed_rows = isinstance(rows, DTensor)
    if not placed_rows and not isinstance(weight, DTensor) and not isinstance(bias, DTensor):
        return rows, weight, offsets, bias, lambda out: out
    together = {"weight": weight, "rows": rows if placed_rows else None, "bias": bias}
    _check_together({name: operand for name, operand in together.items() if operand is not None}, "weight")
    mesh, names = weight.device_mesh, _group_names(weight)
    splits = [
        sharding.grouped_mm(
            rows.placements[i] if placed_rows else None, p, None if bias is None else bias.placements[i]
        )
        for i, p in enumerate(weight.placements)
    ]
    columns = tuple(name for name, split in zip(names, splits, strict=True) if split is Split.COLUMNS)
    inner = tuple(name for name, split in zip(names, splits, strict=True) if split is Split.INNER)
    local_bias = None if bias is None else bias.to_local()
    for dim, split in enumerate(splits):
        if split is Split.INNER and local_bias is not None:
            local_bias = _counted_once(local_bias, mesh, dim)

    def finish(out: Tensor) -> Tensor:
        writes.watch_dtensors(out, rows, weight, bias)
        if not placed_rows:
            return collectives.sum_over_groups(out, inner)
        placements = [
            Shard(1) if s is Split.COLUMNS else Partial() if s is Split.INNER else Replicate() for s in splits
        ]
        return wrap(out, mesh, placements, (rows.shape[0], weight.shape[2]))

    local_rows = collectives.copy_to_groups(to_local(rows) if placed_rows else rows, columns)
    return local_rows, to_local(weight), offsets, local_bias, finish


def local_experts(
    parameters: Parameters, settings: Settings, plan: AnyPlan
) -> tuple[Parameters, Settings, tuple[str, ...]]:
    """The local weights, biases and factors of ``fused_moe``, their settings, and the groups that F is split over."""
    one_rank_only()
    given = {name: operand for name, operand in parameters._asdict().items() if operand is not None}
    w_in, w_out = given["w_in"], given["w_out"]
    _check_together(given, "w_in")
    mesh, activation, into = w_in.device_mesh, settings.activation, settings.grad_into
    # Copies that see different tokens of one DTensor each hold a part of the gradient.
    over = _token_groups_outside(plan) if needs_grad(*given.values()) else ()
    if into is not None and (over or any(placement.is_shard(1) for placement in w_in.placements)):
        given = {name: into.after_autograd(name, operand) for name, operand in given.items()}
        settings = Settings(**{**settings._asdict(), "grad_into": None})  # type: ignore[arg-type]
    elif into is not None and _ZERO_GRADIENTS:
        given |= {name: collectives.on_gradient(given[name], _no_gradient) for name in into.buffers}
    local = {name: to_local(operand) for name, operand in given.items()}
    hidden_groups: list[str] = []
    for dim, group in enumerate(_group_names(w_in)):
        if mesh.size(dim) == 1:
            continue
        is_plan_group = plan._group is not None and _same_ranks(group, plan._group)
        split = sharding.experts({name: operand.placements[dim] for name, operand in given.items()}, is_plan_group)
        if split is Split.HIDDEN:
            tokens_split = any(_same_ranks(name, group) for name in plan._token_groups())
            _check_hidden_split(w_out.shape[2], mesh.size(dim), activation, bool(hidden_groups), tokens_split)
            hidden_groups.append(group)
            if "b_out" in local:
                local["b_out"] = _counted_once(local["b_out"], mesh, dim)
            if isinstance(activation, Activation) and activation.gated and not activation.interleaved:
                local |= {n: _gate_and_up(given[n], dim) for n in ("w_in", "b_in", "lora_b_in") if n in given}
            whole = [name for name in ("lora_a_in", "lora_b_out") if name in local]  # their gradients are partial
            local |= {name: collectives.copy_to_groups(local[name], (group,), plan._layer) for name in whole}
    local = {name: collectives.copy_to_groups(operand, over, plan._layer) for name, operand in local.items()}
    return Parameters(**local), settings, tuple(hidden_groups)


def _token_groups_outside(plan: AnyPlan) -> tuple[str, ...]:
    """The groups that the plan's ids were sharded over, and whose ranks hold copies of the same experts."""
    outside = []
    for group, size in plan._token_groups().items():
        common = _common_ranks(group, plan._group)
        if 1 < common < size:
            raise ValueError(
                f"The tokens are sharded over {size} ranks, of which only {common} are in the experts' group, so the "
                "gradients cannot be summed. Put the tokens on a mesh that has the experts' group as a dimension."
            )
        if common < size:
            outside.append(group)
    return tuple(outside)


def mean_factor(plan: AnyPlan) -> float:
    """What turns a sum of gradients over the plan's group into their mean over its losses.

    Each rank with plain tokens has a loss of its own. The ranks that divide a DTensor have one between them.
    """
    sharing = 1
    for group in plan._token_groups():
        sharing *= _common_ranks(group, plan._group)
    return sharing / plan._ranks if plan._exchanges else 1.0


def summed_over_tokens(module: object, plan: AnyPlan, factor: float) -> AbstractContextManager[None]:
    """``summed_over`` the ranks that hold other tokens: the plan's, and those that divide its ids."""
    over = _token_groups_outside(plan) if torch.is_grad_enabled() else ()
    if plan._group is not None and plan._exchanges and plan._ranks > 1:
        over = (*over, plan._group)
    return shared_parameters.summed_over(module, over, factor, plan._layer)


def _check_hidden_split(hidden: int, ranks: int, activation: object, twice: bool, tokens_split: bool) -> None:
    if not isinstance(activation, Activation):
        raise ValueError("Weights sharded along F need a known activation: a callable may mix any of its columns.")
    if hidden % ranks != 0:
        raise ValueError(f"w_out has F={hidden}, which does not divide evenly over {ranks} ranks.")
    if twice:
        raise ValueError("w_in is sharded along F on two mesh dimensions; one is supported.")
    if tokens_split:
        raise ValueError("Where the weights are sharded along F, topk_ids and x must be Replicate(), not Shard(0).")


def _gate_and_up(stacked: DTensor, dim: int) -> Tensor:
    """This rank's slice of F from the gate and the up part of ``[e, 2F, ...]``.

    ``Shard(1)`` gives the first ranks gates only, so this costs an all-gather. An interleaved gate needs none.
    """
    mesh = stacked.device_mesh
    gathered = [Replicate() if i == dim else placement for i, placement in enumerate(stacked.placements)]
    partial = [Partial() if i == dim else placement for i, placement in enumerate(stacked.placements)]
    whole: Tensor = stacked.redistribute(mesh, gathered).to_local(grad_placements=partial)
    return whole.unflatten(1, (2, mesh.size(dim), -1))[:, :, mesh.get_local_rank(dim)].flatten(1, 2)
