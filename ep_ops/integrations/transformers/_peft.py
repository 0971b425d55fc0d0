"""PEFT's LoRA on the experts (``target_parameters``), in low rank.

PEFT's wrapper adds the update to the whole weight for the length of each call. It has no hook for another way, so three
of PEFT's methods are wrapped. They run as PEFT wrote them unless the experts run on ep_ops.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from peft.tuners.lora import LoraModel, layer
from torch import nn

from ep_ops._arguments import is_dtensor
from ep_ops._weights.operand import is_packed
from ep_ops.integrations._customized import warn
from ep_ops.integrations.transformers._experts import ADAPTERS, APPLIED, EXCHANGE
from ep_ops.integrations.transformers._parallel import has_interface_forward
from ep_ops.integrations.transformers._selection import NAME, is_interface_experts

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


@functools.cache
def keep_lora_unmerged() -> None:
    wrapper = getattr(layer, "ParamWrapper", None)
    if not hasattr(wrapper, "_activate_lora"):
        warn(
            "this PEFT has no ParamWrapper._activate_lora, so it adds LoRA to the experts' whole weights in each call."
        )
        return
    assert wrapper is not None
    merging, update_layer, check_merge = wrapper._activate_lora, wrapper.update_layer, LoraModel._check_merge_allowed

    def activate(self: Any, adapters: list[str]) -> Any:
        return _lent(self, adapters) if self._ep_ops_takes_lora() else merging(self, adapters)

    @functools.wraps(update_layer)
    def update(self: Any, adapter: str, *args: Any, **options: Any) -> None:
        update_layer(self, adapter, *args, **options)
        _start_alike(self, adapter)

    @functools.wraps(check_merge)
    def check(self: LoraModel) -> None:
        check_merge(self)
        _check_mergeable(self.model)

    wrapper._activate_lora, wrapper.update_layer, wrapper._ep_ops_takes_lora = activate, update, _takes_lora
    LoraModel._check_merge_allowed = check


def _asks_for_ep_ops(experts: Any) -> bool:
    return is_interface_experts(experts) and (
        hasattr(experts, EXCHANGE) or experts.config._experts_implementation == NAME
    )


def _takes_lora(wrapper: Any) -> bool:
    experts = wrapper.get_base_layer()
    if wrapper.parameter_name not in _WEIGHTS or not _asks_for_ep_ops(experts):
        return False
    if not experts._is_expert_parallel:
        return _is_plain(experts)
    if hasattr(experts, EXCHANGE) and getattr(experts, EXCHANGE).runs_ours():
        return True
    raise NotImplementedError(
        f"{wrapper.parameter_name} is sharded by expert, so PEFT cannot add an adapter to it. Use both "
        "ep_implementation='ep_ops' and experts_implementation='ep_ops', on experts with transformers' own forward."
    )


def _check_mergeable(model: nn.Module) -> None:
    """PEFT merges and drops the adapters layer by layer, so a failure at the experts would lose the earlier ones."""
    for path, module in model.named_modules():
        if isinstance(module, layer.ParamWrapper) and _asks_for_ep_ops(module.get_base_layer()):
            weight = module.get_param()
            if is_dtensor(weight) or is_packed(weight) or weight.dtype.itemsize == 1:
                raise NotImplementedError(
                    f"{path}.{module.parameter_name} is {'sharded' if is_dtensor(weight) else 'quantized'}, so no "
                    "adapter can be merged into it. Save the adapter, and merge it in one process into a model with "
                    "dequantized weights."
                )


def _is_plain(experts: Any) -> bool:
    """Whether its class's forward is the interface's. One that a hook wraps, as accelerate's does, still ends there."""
    return has_interface_forward(type(experts))


@contextlib.contextmanager
def _lent(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """The experts have the factors for the length of the block. Wrappers nest, one for each weight."""
    experts, count, lent = wrapper.get_base_layer(), wrapper.num_experts, []
    exchange, before = getattr(experts, EXCHANGE, None), getattr(experts, ADAPTERS, None)
    for name in adapters:
        if name in wrapper.lora_A:
            if wrapper.lora_B[name].bias is not None:  # PEFT refuses it for the first adapter only
                raise ValueError(f"Adapter {name!r} has lora_bias=True, but experts take no such bias. Leave it out.")
            a = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
            b = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
            if not (experts.is_transposed or getattr(wrapper, "_did_swap_in_out_features", False)):
                a, b = b.mT, a.mT  # older releases take every weight for [e, in, out]
            if exchange is not None:
                a, b = exchange.own_experts(a), exchange.own_experts(b)
            lent.append((a, b, wrapper.scaling[name]))
    setattr(experts, ADAPTERS, {**(before or {}), wrapper.parameter_name: lent} if lent else before)
    setattr(experts, APPLIED, False)
    try:
        yield
    finally:
        setattr(experts, ADAPTERS, before)
    if lent and not getattr(experts, APPLIED):
        raise RuntimeError(
            f"The forward of this {type(experts).__name__} was replaced by one that does not run ep_ops, so it left "
            f"out the adapter of {wrapper.parameter_name}. Use experts_implementation='eager' with that forward."
        )


def _start_alike(wrapper: Any, adapter: str) -> None:
    """Each rank holds every expert's factors, and any may save them. So all must start from the same values."""
    exchange = getattr(wrapper.get_base_layer(), EXCHANGE, None)
    for factors in (wrapper.lora_A, wrapper.lora_B) if exchange is not None else ():
        weight = factors[adapter].weight
        if exchange is not None and not weight.is_meta and not is_dtensor(weight):
            dist.broadcast(weight.detach(), group=exchange.ep_mesh.get_group(), group_src=0)
