"""What torchtitan needs to run without a GPU. Nothing here touches its MoE layer or its training loop."""

import dataclasses
import types

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import scaled_dot_product_attention

from ep_ops.integrations._require import require

V04 = require("torchtitan", (0, 3)) >= (0, 4)
# torchtitan 0.3's default, spmd_types, hands FSDP plain tensors with a mesh's axes, which it takes from torch 2.14.
SPMD_BACKEND = "spmd_types" if torch.__version__ >= "2.14" else "partial_dtensor"


def install():
    """Only for a rank's own process, and before the trainer is imported: its modules copy the device's name."""
    from torchtitan.tools import utils

    # torchtitan assumes CUDA wherever it finds no accelerator.
    utils.device_type, utils.device_module = "cpu", _cpu_module()
    dist.all_to_all = uneven_all_to_all
    # Dividing by 1 makes FSDP ask for a pre-multiplied sum, which gloo lacks. A plain sum is the same number.
    divide_by = FSDPModule.set_gradient_divide_factor

    def divide_after_a_plain_sum(module, factor):
        module.set_force_sum_reduction_for_comms(True)
        divide_by(module, factor)

    FSDPModule.set_gradient_divide_factor = divide_after_a_plain_sum
    if not hasattr(dist, "set_timeout"):  # its name before torch 2.14
        dist.set_timeout = dist.distributed_c10d._set_pg_timeout


def _cpu_module():
    """``torch.cpu``, with the memory statistics that the trainer logs."""
    return types.SimpleNamespace(
        set_device=torch.cpu.set_device,
        device_count=torch.cpu.device_count,
        synchronize=torch.cpu.synchronize,
        current_device=lambda: 0,
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )


def uneven_all_to_all(outputs, inputs, group):
    """torchtitan's own dispatcher sends lists of uneven tensors, which gloo does not take."""
    arrived, sizes = torch.cat(outputs), [len(output) for output in outputs]
    dist.all_to_all_single(arrived, torch.cat(inputs), sizes, [len(part) for part in inputs], group=group)
    for output, part in zip(outputs, arrived.split(sizes), strict=True):
        output.copy_(part)


def attention_config():
    """Causal attention. torchtitan's language models offer FlexAttention and varlen, which train on GPUs only."""
    from torchtitan.models.common import attention

    if not V04:
        return attention.ScaledDotProductAttention.Config()

    class CausalAttention(attention.InnerAttention):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(attention.InnerAttention.Config):
            pass

        def __init__(self, config):
            super().__init__()

        def forward(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
            heads_first = (part.transpose(0, 1) for part in (q_THK, k_THK, v_THV))
            return scaled_dot_product_attention(*heads_first, is_causal=True, **options).transpose(0, 1)

    return CausalAttention.Config()
