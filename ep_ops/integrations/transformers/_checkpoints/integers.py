"""The layouts of GPTQ and AWQ checkpoints. Both store a matrix transposed, as unsigned codes in 32-bit words."""

import torch
from torch import Tensor

from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations.transformers._checkpoints.files import Config, Layout, Parts, even_blocks
from ep_ops.lowering.reference.packing import to_bytes, to_codes
from ep_ops.meta.formats import Block
from ep_ops.meta.packing import INT4, INT8

_ELEMENTS = {4: INT4, 8: INT8}


def flip_(data: Tensor, bits: int) -> Tensor:
    """Turns bytes of codes that count from the lowest level into two's complement, or back, in place."""
    return data.view(torch.uint8).bitwise_xor_(0x88 if bits == 4 else 0x80)


def integers(data: Tensor, bits: int, scale: Tensor, zero_point: Tensor | None, blocks: list[Block]) -> PackedTensor:
    """A matrix whose ``data`` are in two's complement, and whose scales are for one of ``blocks``."""
    shape = len(data), data.shape[1] * 8 // bits
    scale = even_blocks(scale, shape, blocks, by_row=True)
    zero_point = None if zero_point is None else even_blocks(zero_point, shape, blocks, by_row=True)
    return PackedTensor(data[None], scale, f"int{bits}", zero_point=zero_point)


class Gptq(Layout):
    """A word holds adjacent input features."""

    CODES = (".qweight",)
    OTHERS: tuple[str, ...] = (".scales", ".qzeros", ".g_idx")  # type: ignore[misc]

    def __init__(self, config: Config) -> None:
        self.bits, self.is_symmetric = config.get("bits"), config.get("sym", True)
        self.format = config.get("checkpoint_format") or config.get("format") or "gptq"
        overrides = [config, *(config.get("dynamic") or {}).values()]
        self.blocks = [(1, each["group_size"]) for each in overrides if "group_size" in each]
        self.has_overrides = any("sym" in each for each in overrides[1:])
        _check("GPTQ", "format", self.format, ("gptq", "gptq_v2"))
        _check("GPTQ", "pack_dtype", config.get("pack_dtype", "int32"), ("int32",))
        for each in overrides:
            _check("GPTQ", "bits", each.get("bits", self.bits), (4, 8))

    def decode(self, parts: Parts) -> PackedTensor:
        words, scale, zeros = parts.need(".qweight"), parts.need(".scales"), parts.need(".qzeros")
        bits = 32 * zeros.shape[1] // words.shape[1]  # the config may give some layers their own
        if self.format == "gptq":  # the first version stores each zero point less one
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        zero_point: Tensor | None = _signed(zeros, bits).T
        if self.is_symmetric and not self.has_overrides:
            if zero_point is not None and not zeros.is_meta and zero_point.any():
                raise ValueError(f"The config has sym=True and format {self.format!r}, but its zero points differ.")
            zero_point = None
        groups = parts.get(".g_idx")
        if groups is not None and not groups.is_meta and (groups.diff() < 0).any():
            raise NotImplementedError(
                "Its g_idx scatters each group over the input features, as desc_act=True does. ep_ops needs adjacent "
                "ones: quantize with desc_act=False, or with static_groups=True."
            )
        return integers(flip_(words.T.contiguous(), bits), bits, scale.T, zero_point, self.blocks)


class Awq(Layout):
    """A word holds eight output features: the even ones, and then the odd ones."""

    CODES = (".qweight",)
    OTHERS = (".scales", ".qzeros")

    def __init__(self, config: Config) -> None:
        self.blocks = [(1, config.get("group_size", 128))]
        _check("AWQ", "version", str(config.get("version") or config.get("format") or "gemm").lower(), ("gemm",))
        _check("AWQ", "bits", config.get("bits", 4), (4,))

    def decode(self, parts: Parts) -> PackedTensor:
        def in_order(words: Tensor) -> Tensor:
            return _signed(words, 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)

        data = to_bytes(in_order(parts.need(".qweight")).view(torch.uint8), INT4)
        return integers(data, 4, parts.need(".scales").T, in_order(parts.need(".qzeros")), self.blocks)


def _signed(words: Tensor, bits: int) -> Tensor:
    """The levels of the unsigned codes along each row of ``words``, in int8."""
    return (to_codes(words.view(torch.uint8), _ELEMENTS[bits]) - 2 ** (bits - 1)).view(torch.int8)


def _check(method: str, option: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise NotImplementedError(
            f"The {method} checkpoint has {option}={value!r}, but ep_ops reads {' and '.join(map(repr, supported))}."
        )
