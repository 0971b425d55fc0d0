"""Merges PEFT's adapters into experts that are quantized or sharded, in place, and takes them out again.

The functions that take an ``original`` replace methods of PEFT; see ``_patches.py``.
"""

import functools
from collections.abc import Callable, Iterable

import torch
from peft.tuners.lora import LoraModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops._weights.base import parts_of
from ep_ops._weights.fp8 import frozen
from ep_ops._weights.operand import is_packed, packed_operand
from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations.transformers._checkpoints.load import own_experts
from ep_ops.integrations.transformers._experts import Adapter
from ep_ops.integrations.transformers._fp8 import quantized_weight
from ep_ops.integrations.transformers._peft import adapter_of, runs_on_ep_ops
from ep_ops.lowering.torch_private.compat import reparametrized
from ep_ops.quant._merge import merged_parts
from ep_ops.quant._modules import reoriented, weight_names

_UNMERGED = "_ep_ops_unmerged"  # of a merged wrapper: its weight's parts as they were, in host memory


def merge(
    original: Callable[..., None],
    wrapper: ParamWrapper,
    safe_merge: bool = False,
    adapter_names: list[str] | None = None,
) -> None:
    if not _is_ours(wrapper):
        return original(wrapper, safe_merge, adapter_names)
    if names := [name for name in check_adapters_to_merge(wrapper, adapter_names) if name in wrapper.lora_A]:
        changes = _changes(wrapper, names)
        if _UNMERGED not in vars(wrapper):
            vars(wrapper)[_UNMERGED] = [part.to("cpu", copy=True) for part in _stored(wrapper)]
        for part, value in changes:
            part.copy_(value)
        wrapper.merged_adapters += names


def unmerge(original: Callable[..., None], wrapper: ParamWrapper) -> None:
    if _UNMERGED not in vars(wrapper):
        return original(wrapper)
    for part, value in zip(_stored(wrapper), vars(wrapper).pop(_UNMERGED), strict=True):
        part.copy_(value)
    wrapper.merged_adapters.clear()


def check_merge_allowed(original: Callable[..., None], tuner: LoraModel) -> None:
    original(tuner)
    for wrapper in tuner.model.modules():
        if isinstance(wrapper, ParamWrapper) and _is_ours(wrapper):
            weight = _local(wrapper.get_param())
            names = [name for name in wrapper.active_adapters if name in wrapper.lora_A and not wrapper.merged]
            _adapters(wrapper, names)
            # Another library's scales stay as they are, so an update may be too large. A trial shows it.
            if names and not isinstance(weight, PackedTensor) and (is_packed(weight) or weight.dtype.itemsize == 1):
                _changes(wrapper, names)


def _is_ours(wrapper: ParamWrapper) -> bool:
    experts, weight = wrapper.get_base_layer(), wrapper.get_param()
    is_special = is_dtensor(weight) or is_packed(weight) or weight.dtype.itemsize == 1
    return is_special and runs_on_ep_ops(experts) and wrapper.parameter_name in weight_names(experts)


def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if is_dtensor(tensor) else tensor).detach()


def _adapters(wrapper: ParamWrapper, names: Iterable[str]) -> list[Adapter]:
    adapters = [adapter_of(wrapper, name) for name in names]
    if not all(factor.isfinite().all() for a, b, _ in adapters for factor in (a, b)):
        raise ValueError(f"An adapter of {wrapper.parameter_name} holds a NaN or an infinity, so it cannot be merged.")
    return adapters


def _stored(wrapper: ParamWrapper) -> list[Tensor]:
    """The plain tensors that hold this rank's part of the weight."""
    weight = _local(wrapper.get_param())
    return parts_of(weight) if is_packed(weight) else [weight]  # type: ignore[arg-type]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def _changes(wrapper: ParamWrapper, names: Iterable[str]) -> list[tuple[Tensor, Tensor]]:
    """Views of this rank's part of the weight, each with its value once the adapters ``names`` are merged."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    weight, own = _local(wrapper.get_param()), own_experts(wrapper.get_param())
    adapters = _adapters(wrapper, names)

    def update(index: int) -> Tensor:
        terms = [scale * b[own[index]].float() @ a[own[index]].float() for a, b, scale in adapters]
        return functools.reduce(torch.add, terms).to(weight.device)

    if weight.dtype.itemsize == 1:
        with reparametrized(experts, {key: _local(each) for key, each in experts.named_parameters(recurse=False)}):
            return merged_parts(name, frozen(quantized_weight(experts, name, torch.float32)), update, False)
    if (operand := packed_operand(name, weight, "e, m, n")) is not None:
        operand = operand.transposed() if experts.is_transposed else operand
        return merged_parts(name, operand, update, isinstance(weight, PackedTensor))
    return [(old, (old + update(index)).to(old.dtype)) for index, old in enumerate(reoriented(experts, weight))]
