"""``EpOpsConfig``: what ``from_pretrained`` does with the experts as it loads them."""

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from ep_ops.integrations.transformers._selection import NAME
from ep_ops.meta import packing


class EpOpsConfig(QuantizationConfigMixin):
    """A ``quantization_config`` for ``from_pretrained``. It implies ``experts_implementation="ep_ops"``.

    Args:
        format, block, zero_point: pack each expert as it is read, as :func:`ep_ops.quant.quantize` does. Experts that
            the checkpoint stores in another format are rounded again. With no ``format``, they stay as they are stored.
        experts_device: where the packed experts go, whatever ``device_map`` says. With ``"cpu"`` they stay in host
            memory, and the tokens of a model on a GPU travel to them.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        block: int | None = None,
        zero_point: bool = False,
        experts_device: str | None = None,
    ) -> None:
        if format is not None:
            packing.named(format)
        elif block is not None or zero_point:
            raise ValueError("block and zero_point say how to pack the experts, so they need a format.")
        if experts_device is not None and torch.device(experts_device).type != "cpu":
            raise ValueError(f"experts_device is {experts_device!r}; use 'cpu', or leave the experts to device_map.")
        self.format, self.block, self.zero_point = format, block, zero_point
        self.quant_method, self.experts_device = NAME, experts_device and "cpu"
