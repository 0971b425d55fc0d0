"""PEFT's LoRA on the experts (``target_parameters``), in low rank.

PEFT's wrapper adds the update to the whole weight for the length of each call. It has no hook for another way, so two
of its methods are wrapped. They run as PEFT wrote them unless the experts run on ep_ops.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from peft.tuners.lora import layer

from ep_ops._arguments import is_dtensor
from ep_ops.integrations._customized import warn
from ep_ops.integrations.transformers._experts import ADAPTERS, NAME
from ep_ops.integrations.transformers._parallel import EXCHANGE, has_interface_forward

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
    merging, update_layer = wrapper._activate_lora, wrapper.update_layer

    def activate(self: Any, adapters: list[str]) -> Any:
        return _lent(self, adapters) if self._ep_ops_takes_lora() else merging(self, adapters)

    @functools.wraps(update_layer)
    def update(self: Any, adapter: str, *args: Any, **options: Any) -> None:
        update_layer(self, adapter, *args, **options)
        _start_alike(self, adapter)

    wrapper._activate_lora, wrapper.update_layer, wrapper._ep_ops_takes_lora = activate, update, _takes_lora


def _takes_lora(wrapper: Any) -> bool:
    experts = wrapper.get_base_layer()
    if wrapper.parameter_name not in _WEIGHTS or not hasattr(experts, "is_transposed"):
        return False
    if hasattr(experts, EXCHANGE):
        return bool(getattr(experts, EXCHANGE).runs_ours())
    # Under transformers' own exchanges the experts are sharded, and it is not known how their gradients add up.
    return experts.config._experts_implementation == NAME and not experts._is_expert_parallel and _is_plain(experts)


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
            a = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
            b = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
            if not (experts.is_transposed or getattr(wrapper, "_did_swap_in_out_features", False)):
                a, b = b.mT, a.mT  # older releases take every weight for [e, in, out]
            if exchange is not None:
                a, b = exchange.own_experts(a), exchange.own_experts(b)
            lent.append((a, b, wrapper.scaling[name]))
    setattr(experts, ADAPTERS, {**(before or {}), wrapper.parameter_name: lent} if lent else before)
    try:
        yield
    finally:
        setattr(experts, ADAPTERS, before)


def _start_alike(wrapper: Any, adapter: str) -> None:
    """Each rank holds every expert's factors, and any may save them. So all must start from the same values."""
    exchange = getattr(wrapper.get_base_layer(), EXCHANGE, None)
    for factors in (wrapper.lora_A, wrapper.lora_B) if exchange is not None else ():
        weight = factors[adapter].weight
        if exchange is not None and not weight.is_meta and not is_dtensor(weight):
            dist.broadcast(weight.detach(), group=exchange.ep_mesh.get_group(), group_src=0)
