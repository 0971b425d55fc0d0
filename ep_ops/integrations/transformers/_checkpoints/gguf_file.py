"""A GGUF file's weights, under the names and in the arrangement that transformers' models have."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.integrations.gguf.reader import GgufHeader, TensorInfo
from transformers.integrations.gguf.utils import add_gguf_load_ops, get_gguf_conversion_mapping, is_gguf_arch_supported

from ep_ops.integrations._require import require
from ep_ops.integrations.transformers._checkpoints import ggml
from ep_ops.integrations.transformers._checkpoints.experts import Source
from ep_ops.integrations.transformers._checkpoints.files import Weight

# llama.cpp changes values as it converts some models, so only these are read. True: it reorders the rows of q and k.
_ARCHITECTURES = {"qwen2moe": False, "qwen3moe": False, "qwen35moe": False, "minimax-m2": False, "gpt-oss": False}
_ARCHITECTURES |= {"olmoe": False, "granitemoe": True, "llama": True}
# What transformers leaves at its default when it makes a config from the file.
_SIZES = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "head_dim": "attention.key_length",
}
# The parameters whose names the gguf library does not know, or takes for others, by the end of the name.
_RENAMED = {
    r"(mlp|block_sparse_moe)\.(gate|router)\.(layer\.)?(?=weight|bias)": "ffn_gate_inp.",
    r"mlp\.e_score_correction_bias": "exp_probs_b.bias",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"mlp\.experts\.down_proj_bias": "ffn_down_exps.bias",
}
_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufFile:
    def __init__(self, path: str) -> None:
        require("gguf", (0, 17), "Reading a GGUF file")
        self.path, self.reader = path, _open(path)
        self.architecture = self._value("general.architecture")
        if self.architecture not in _ARCHITECTURES:
            raise NotImplementedError(
                f"{path} has the architecture {self.architecture!r}, but ep_ops reads {', '.join(_ARCHITECTURES)}."
            )
        self.tensors = {tensor.name: (path, tensor) for tensor in self.reader.tensors}
        for number in range(2, (self._value("split.count") or 1) + 1):
            other = re.sub(r"\d{5}(?=-of-\d{5}\.gguf$)", f"{number:05}", path)
            self.tensors |= {tensor.name: (other, tensor) for tensor in _open(other).tensors}

    def _value(self, key: str) -> Any:
        return self.reader.fields[key].contents() if key in self.reader.fields else None

    def complete(self, config: PreTrainedConfig) -> None:
        """Give ``config`` the sizes that the file states."""
        for attribute, key in _SIZES.items():
            if getattr(config, attribute, None) and (size := self._value(f"{self.architecture}.{key}")):
                setattr(config, attribute, size)
        if "output.weight" in self.tensors:  # transformers looks in the first of several files only
            config.tie_word_embeddings = False

    def source(self, target: str) -> Source:
        """Where the experts' parameter ``target`` lies."""
        kind = target.rpartition(".")[2].removesuffix("_proj")
        names = [f"{_block(target)}ffn_{each}_exps.weight" for each in (kind, *kind.split("_"))]
        return Source([[self._weight(name)] for name in (names[:1] if names[0] in self.tensors else names[1:])])

    def others(self, model: PreTrainedModel, dtype: torch.dtype) -> tuple[dict[str, Weight], list[WeightTransform]]:
        """All weights but the experts', and the conversions that lead them to the model's parameters."""
        if not is_gguf_arch_supported(self.architecture):
            return dict(self._by_parameter(model)), []
        mapping = get_gguf_conversion_mapping(self.architecture, model.config)
        weights = {name: self._weight(name) for name in self.tensors if "_exps." not in name}
        # It needs only the names. transformers' own reader knows neither every type, nor a model in several files.
        header = GgufHeader(self.path, self.architecture, tuple(TensorInfo(name, (), 0, 0, 0) for name in weights), 0)
        return weights, add_gguf_load_ops(mapping, {}, header, dtype)

    def _by_parameter(self, model: PreTrainedModel) -> Iterator[tuple[str, Weight]]:
        import gguf

        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        known = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
        for target, parameter in model.state_dict().items():
            inside = target.removeprefix(f"{model.base_model_prefix}.")
            name = known.get_name(target, (".weight", ".bias")) or known.get_name(
                f"model.{inside}", (".weight", ".bias")
            )
            for pattern, stored in _RENAMED.items():
                if found := re.search(pattern, target):
                    name = _block(target) + stored + target[found.end() :]
            if name not in self.tensors and target.endswith("post_attention_layernorm.weight"):
                name = f"{_block(target)}post_attention_norm.weight"
            names = [name]
            if target.endswith("gate_up_proj_bias"):
                names = [f"{_block(target)}ffn_{half}_exps.bias" for half in ("gate", "up")]
            if all(each in self.tensors for each in names) and not target.endswith("_proj"):
                whole = functools.partial(self._arranged, names, parameter.shape, model.config)
                yield target, Weight(target, lambda *_, like=parameter: like[None], whole, None, False)

    def _arranged(self, names: list[str], shape: torch.Size, config: PreTrainedConfig, _: torch.dtype) -> Tensor:
        values = torch.stack([self._values(name) for name in names], -1).flatten(-2)  # gate and up are interleaved
        if _ARCHITECTURES[self.architecture] and re.search(r"attn_[qk]\.", names[0]):
            heads = config.num_attention_heads if "attn_q" in names[0] else config.num_key_value_heads
            values = values.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        return values[None] if len(shape) == values.dim() + 1 else values

    def _values(self, name: str) -> Tensor:
        import gguf

        _, tensor = self.tensors[name]
        raw = self._bytes(name, 0, tensor.n_bytes).view(*map(int, tensor.shape[:0:-1]), -1)
        if tensor.tensor_type.name in _PLAIN:
            return raw.view(_PLAIN[tensor.tensor_type.name])
        return torch.from_numpy(gguf.dequantize(raw.numpy(), tensor.tensor_type))

    def _bytes(self, name: str, start: int, count: int) -> Tensor:
        """Not through the reader's memory map, whose pages would count as ours for as long as it is open."""
        path, tensor = self.tensors[name]
        return torch.from_numpy(np.fromfile(path, np.uint8, count, offset=tensor.data_offset + start))

    def _weight(self, name: str) -> Weight:
        import gguf

        if name not in self.tensors:
            raise ValueError(f"{self.path} has no tensor {name}.")
        _, tensor = self.tensors[name]
        shape, kind = [int(size) for size in reversed(tensor.shape)], tensor.tensor_type.name
        if "_exps." not in name:
            like = torch.empty(1, *shape, device="meta")
            return Weight(name, lambda *_: like, lambda _: self._values(name).float(), None, False)
        if kind not in ggml.TYPES and kind not in _PLAIN:
            raise NotImplementedError(f"{name} is {kind}, but ep_ops reads experts in {', '.join(ggml.TYPES)}.")
        size, block_size = tensor.n_bytes // shape[0], gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]

        def read(expert: int, meta: bool) -> Tensor:
            raw = (
                torch.empty(size, dtype=torch.uint8, device="meta") if meta else self._bytes(name, expert * size, size)
            )
            if kind in _PLAIN:
                return raw.view(_PLAIN[kind]).view(1, *shape[1:])
            return ggml.decode(raw.view(shape[1], -1, block_size), kind)

        return Weight(name, read, lambda _: self._values(name), shape[0], kind not in _PLAIN, True)


def _open(path: str) -> Any:
    import gguf

    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError) as error:
        raise ValueError(f"Cannot read {path} ({error}). If it is truncated, download or copy it again.") from error


def _block(target: str) -> str:
    """The start of the names of the layer that holds the parameter ``target``."""
    found = re.search(r"layers\.(\d+)\.", target)
    return f"blk.{found[1]}." if found else ""
