"""Muon for stacked and sharded weights. All arithmetic is torch's: this module only hands it whole matrices.

The only state is ``momentum_buffer``, which has its parameter's shape and placements. Ranks that shard the inside of
matrices share those out: each gathers the weight, gradient and momentum of a few at a time, steps them, and sends the
weight and momentum back.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import Optimizer, ParamsT

from ep_ops._arguments import is_dtensor
from ep_ops._weights import torchao
from ep_ops._weights.base import PartedTensor
from ep_ops.lowering.torch_private import compat, versions
from ep_ops.nn import Experts
from ep_ops.nn._module import live_modules
from ep_ops.optim._matrices import Split, gather_matrices, scatter_matrices, splits_of

# A rank gathers this many elements of a weight at a time, or one matrix if that is larger.
_GATHERED_ELEMENTS = 2**22


class _Matrix(NamedTuple):
    """Plain 2-D views: of a whole matrix, or of this rank's shard of one."""

    weight: Tensor
    grad: Tensor
    momentum: Tensor


class _Kind(NamedTuple):
    """Matrices of one kind are gathered together, so that 2-D parameters too keep every rank busy."""

    splits: tuple[Split, ...]
    shape: torch.Size
    dtypes: tuple[torch.dtype, torch.dtype]  # the weight's and the gradient's
    device: torch.device


class Muon(Optimizer):
    """``torch.optim.Muon`` for ``params`` of shape ``[M, N]`` or ``[E, M, N]``, plain or sharded.

    Each matrix gets the bits that torch gives it alone; gate and up count as one. ``lr``, ``weight_decay``,
    ``momentum``, ``nesterov``, ``ns_coefficients``, ``eps``, ``ns_steps`` and ``adjust_lr_fn`` are torch's.

    Raises:
        ValueError: for other shapes, biases of ``Experts``, quantized weights, or a ``momentum_buffer`` sharded
            unlike its parameter.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        checked = torch.optim.Muon(
            _placeholder(),
            lr=lr,  # type: ignore[arg-type]  # torch takes a tensor too
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        super().__init__(params, checked.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add ``param_group``, as in torch. One that is refused is not added."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        layers = [module for module in live_modules() if isinstance(module, Experts)]
        biases = {id(getattr(layer, name, None)) for layer in layers for name in ("b_in", "b_out")}
        for index, parameter in enumerate(group["params"]):
            _check_parameter(_name(group, index), parameter, id(parameter) in biases)
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what ``closure`` does, or None."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @compat.never_traced
    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:  # before the first write, so that a refused step changes nothing
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    _check_step(_name(group, index), parameter, self.state.get(parameter, {}).get("momentum_buffer"))
        muon = torch.optim.Muon(_placeholder())
        for group in self.param_groups:
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            alike: dict[_Kind, list[_Matrix]] = {}
            for weight in stepped:
                kind = _Kind(splits_of(weight), weight.shape[-2:], (weight.dtype, weight.grad.dtype), weight.device)
                alike.setdefault(kind, []).extend(self._matrices(weight, weight.grad))
            for kind, matrices in alike.items():
                if kind.splits:
                    _step_sharded(muon, group, matrices, kind)
                else:
                    _step_whole(muon, group, matrices)
            increment_version(stepped)  # a write to a DTensor's local tensor does not count for the DTensor

    def _matrices(self, parameter: Tensor, grad: Tensor) -> list[_Matrix]:
        state = self.state[parameter]
        # The gradient of a replicated weight, for one, may hold partial sums.
        if is_dtensor(grad) and is_dtensor(parameter) and grad.placements != parameter.placements:
            grad = grad.redistribute(placements=parameter.placements)
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        local = [versions.unwrapped(tensor)[-1].detach() for tensor in (parameter, grad, state["momentum_buffer"])]
        return [_Matrix(*local)] if parameter.dim() == 2 else list(map(_Matrix, *local))


def _placeholder() -> list[Tensor]:
    """torch's optimizer, which checks the options and does the arithmetic, refuses to be made without a parameter."""
    return [torch.empty(1, 1, device="meta")]


def _step_whole(muon: Optimizer, group: dict[str, object], matrices: Sequence[_Matrix]) -> None:
    for weight, grad, momentum in matrices:
        weight.grad_dtype = grad.dtype
        weight.grad = grad
        muon.param_groups = [muon.defaults | group | {"params": [weight]}]
        muon.state.clear()
        muon.state[weight] = {"momentum_buffer": momentum}
        # This bypasses the step's wrappers. With them, global optimizer hooks would count a step for each matrix.
        inspect.unwrap(type(muon).step)(muon)


def _step_sharded(muon: Optimizer, group: dict[str, object], shards: Sequence[_Matrix], kind: _Kind) -> None:
    splits = kind.splits
    count = math.prod(len(split.sizes) for split in splits) * max(_GATHERED_ELEMENTS // max(kind.shape.numel(), 1), 1)
    for start in range(0, len(shards), count):
        weights, grads, momenta = zip(*shards[start : start + count], strict=True)
        whole = _Matrix(*(gather_matrices(torch.stack(each), splits) for each in (weights, grads, momenta)))
        _step_whole(muon, group, list(map(_Matrix, *whole)))
        for targets, results in ((weights, whole.weight), (momenta, whole.momentum)):
            for target, result in zip(targets, scatter_matrices(results, splits, len(targets)), strict=True):
                target.copy_(result)


def _name(group: Mapping[str, Sequence[str]], index: int) -> str:
    return group["param_names"][index] if "param_names" in group else f"Parameter {index} of its group"


def _check_parameter(name: str, parameter: Tensor, is_bias: bool) -> None:
    if is_bias:
        raise ValueError(f"{name} holds a bias vector for each expert. Give it to another optimizer, such as AdamW.")
    if parameter.dim() not in (2, 3):
        raise ValueError(
            f"{name} has shape {tuple(parameter.shape)}, but Muon takes matrices [M, N] and stacks of them [E, M, N]. "
            "Give it to another optimizer, such as AdamW."
        )
    local = versions.unwrapped(parameter)[-1]
    packed = isinstance(local, PartedTensor) or type(local).__name__ in torchao.READERS
    if packed or not local.is_floating_point() or local.dtype.itemsize == 1:
        raise ValueError(
            f"{name} is stored as {type(local).__name__ if packed else local.dtype}, which Muon cannot update. Pass "
            "only floating-point parameters of 16 bits or more: over quantized experts, the factors of add_lora()."
        )
    splits_of(parameter, name)


def _check_step(name: str, parameter: Tensor, momentum: Tensor | None) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        raise RuntimeError(f"{name} has a sparse gradient, which Muon does not support.")
    if momentum is not None and _layout(momentum) != _layout(parameter):
        raise ValueError(
            f"{name} has the shape, mesh and placements {_layout(parameter)}, but its momentum_buffer has "
            f"{_layout(momentum)}. Load sharded state with torch.distributed.checkpoint, which reshards it."
        )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), getattr(tensor, "device_mesh", None), getattr(tensor, "placements", None)
