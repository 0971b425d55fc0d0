"""PEFT's LoRA on the experts (``target_parameters``), in low rank.

The functions that take an ``original`` replace methods of PEFT; see ``_patches.py``.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch.distributed as dist
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from ep_ops._arguments import is_dtensor
from ep_ops.integrations.transformers._experts import ADAPTERS, APPLIED, EXCHANGE, Adapter
from ep_ops.integrations.transformers._parallel import has_interface_forward
from ep_ops.integrations.transformers._selection import NAME, is_interface_experts

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def activate_lora(
    original: Callable[..., AbstractContextManager[None]], wrapper: ParamWrapper, active_adapters: list[str]
) -> AbstractContextManager[None]:
    return (_pass_factors if _takes_factors(wrapper) else original)(wrapper, active_adapters)


def update_layer(
    original: Callable[..., None], wrapper: ParamWrapper, adapter_name: str, *args: object, **options: object
) -> None:
    original(wrapper, adapter_name, *args, **options)
    if (exchange := getattr(wrapper.get_base_layer(), EXCHANGE, None)) is None:
        return
    # Each rank holds every expert's factors, and any rank may save them. So all must start from the same values.
    for weight in (wrapper.lora_A[adapter_name].weight, wrapper.lora_B[adapter_name].weight):
        if not weight.is_meta and not is_dtensor(weight):
            dist.broadcast(weight.detach(), group=exchange.ep_mesh.get_group(), group_src=0)


def runs_on_ep_ops(experts: nn.Module) -> bool:
    return is_interface_experts(experts) and (
        hasattr(experts, EXCHANGE) or experts.config._experts_implementation == NAME
    )


def _takes_factors(wrapper: ParamWrapper) -> bool:
    """Whether the experts under ``wrapper`` run on our GEMMs, and so need no full-size update."""
    experts = wrapper.get_base_layer()
    if wrapper.parameter_name not in _WEIGHTS or not runs_on_ep_ops(experts):
        return False
    if not experts._is_expert_parallel:
        # This asks the class, because a forward on the instance, such as accelerate's hook, still calls the class's.
        return has_interface_forward(type(experts))
    if hasattr(experts, EXCHANGE) and getattr(experts, EXCHANGE).runs_ours():
        return True
    raise NotImplementedError(
        f"{wrapper.parameter_name} is sharded by expert, so PEFT cannot add an adapter to it. Use both "
        "ep_implementation='ep_ops' and experts_implementation='ep_ops', on experts with transformers' own forward."
    )


@contextlib.contextmanager
def _pass_factors(wrapper: ParamWrapper, names: list[str]) -> Iterator[None]:
    """A context in which the experts have the factors of the adapters ``names``. Wrappers nest, one for each weight."""
    experts = wrapper.get_base_layer()
    adapters = [adapter_of(wrapper, name) for name in names if name in wrapper.lora_A]
    if (exchange := getattr(experts, EXCHANGE, None)) is not None:
        adapters = [Adapter(exchange.own_experts(a), exchange.own_experts(b), scale) for a, b, scale in adapters]
    outer = getattr(experts, ADAPTERS, None)
    setattr(experts, ADAPTERS, {**(outer or {}), wrapper.parameter_name: adapters} if adapters else outer)
    setattr(experts, APPLIED, False)
    try:
        yield
    finally:
        setattr(experts, ADAPTERS, outer)
    if adapters and not getattr(experts, APPLIED):
        raise RuntimeError(
            f"The forward of this {type(experts).__name__} was replaced by one that does not run ep_ops, so it left "
            f"out the adapter of {wrapper.parameter_name}. Use experts_implementation='eager' with that forward."
        )


def adapter_of(wrapper: ParamWrapper, name: str) -> Adapter:
    """The adapter ``name``, for the experts of all ranks."""
    if wrapper.lora_B[name].bias is not None:  # PEFT refuses it for the first adapter only
        raise ValueError(f"Adapter {name!r} has lora_bias=True, but experts take no such bias. Leave it out.")
    experts = wrapper.get_base_layer()
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if not (experts.is_transposed or getattr(wrapper, "_did_swap_in_out_features", False)):
        a, b = b.mT, a.mT  # earlier releases of PEFT assume that every weight is [e, in, out]
    return Adapter(a, b, wrapper.scaling[name])
