"""``save_pretrained`` for a model with packed experts. It replaces transformers' method; see ``_patches.py``."""

import copy
import inspect
import json
import os
import pathlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils.hub import convert_file_size_to_int

from ep_ops._arguments import is_dtensor
from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations._fallbacks import warn
from ep_ops.integrations.transformers._checkpoints import compressed
from ep_ops.integrations.transformers._checkpoints.experts import JOINING, parameters_of
from ep_ops.integrations.transformers._checkpoints.floats import GptOss
from ep_ops.integrations.transformers._checkpoints.stacked import Stacked
from ep_ops.integrations.transformers._selection import FP8_ACTIVATIONS

Tensors = Iterator[tuple[str, Tensor]]
Encoder = Callable[[str, PackedTensor], Tensors]
_SHARD_SIZE = "2GB"  # a shard is rearranged in memory before it is written
_GPT_OSS_PLAIN = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def save_pretrained(original: Callable[..., None], model: PreTrainedModel, /, *args: object, **named: object) -> None:
    packed = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if _is_packed(weight)}
    options = inspect.signature(original).bind(model, *args, **named).arguments if packed else {}
    if not packed or getattr(model, "_hf_peft_config_loaded", False):
        return original(model, *args, **named)
    if options.get("distributed_checkpoint") or getattr(model, "hf_quantizer", None) is not None:
        other = "distributed_checkpoint=True" if options.get("distributed_checkpoint") else "a second quantizer"
        raise NotImplementedError(f"save_pretrained cannot save packed experts with {other}.")
    if stray := packed.keys() - parameters_of(model, False).keys() or [
        name for name in packed if ".base_layer." in name
    ]:
        raise ValueError(f"{min(stray)} is packed, but is no weight of the model's own experts. Merge adapters first.")
    folder, state = pathlib.Path(options["save_directory"]), dict(options.get("state_dict") or model.state_dict())
    packed = {name: state.pop(name) for name in packed if _is_packed(state.get(name))}
    is_original = options.get("save_original_format", True)
    quantization, encode = _layout(model, packed, is_original)
    is_writer = model.should_save_on_this_rank(options.get("is_main_process", True))
    tensors = _tensors(model, state, packed, encode, is_original, is_writer)
    if is_writer:
        _write(model, folder, tensors, quantization, options)
    else:
        list(tensors)  # this rank only takes part in the gathers
    if is_writer and options.get("push_to_hub"):
        hub = options.get("kwargs", {})
        model.push_to_hub(hub.pop("repo_id", folder.name), token=options.get("token"), **hub)
    model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))


def _local(weight: Any) -> Any:
    return weight.to_local() if is_dtensor(weight) else weight


def _is_packed(weight: Tensor | None) -> bool:
    return isinstance(_local(weight), PackedTensor)


def _layout(model: PreTrainedModel, packed: dict[str, Tensor], is_original: bool) -> tuple[dict[str, Any], Encoder]:
    """The ``quantization_config`` and the encoder of the most widely read layout that can hold these weights."""
    weights, targets = {name: _local(weight) for name, weight in packed.items()}, parameters_of(model, False)
    for name, weight in weights.items():
        if weight.transposed != targets[name][0].is_transposed:
            raise ValueError(f"The blocks of {name} run along its output features, which no checkpoint can store.")
    fp8_activations = any(getattr(module, FP8_ACTIVATIONS, False) for module, _ in targets.values())
    if model.config.model_type == "gpt_oss" and {q.format for q in weights.values()} == {"mxfp4"}:
        plain = sorted({name.rpartition(".")[0] for name in targets.keys() - weights.keys()})
        return {"quant_method": "mxfp4", "modules_to_not_convert": _GPT_OSS_PLAIN + plain}, GptOss.encode
    names = {target: _matrix_names(model, target) for target in targets} if is_original else {}
    plain = [name.removesuffix(".weight") for target in names.keys() - weights.keys() for name in names[target]]
    config = compressed.describe(list(weights.values()), sorted(plain), fp8_activations)
    if config is None or not names or not all(names.values()):
        if is_original:
            cause = (
                "has no one scheme for these formats" if config is None else "cannot hold this model's stacked experts"
            )
            warn(f"compressed-tensors {cause}, so they are saved in a layout that only ep_ops loads.")
        return Stacked.describe(weights, fp8_activations), Stacked.encode
    if config["format"].startswith("nvfp4"):
        warn("load this nvfp4 checkpoint with experts_implementation='ep_ops'. transformers 5.27 alone misreads it.")

    def encode(target: str, weight: PackedTensor) -> Tensors:
        halves = len(names[target]) // len(weight)
        rows = weight.qdata.shape[1] // halves
        for index, name in enumerate(names[target]):
            expert, half = divmod(index, halves)
            yield from compressed.encode(name, weight, expert, slice(half * rows, (half + 1) * rows), config)

    return config, encode


def _matrix_names(model: PreTrainedModel, target: str) -> list[str]:
    """The names of an experts' parameter in the model's own checkpoints, by expert and then gate before up.

    It is empty unless those store each matrix by itself. To find out, transformers converts a tensor of indices.
    """
    experts, halves = len(model.get_parameter(target)), 2 if target.endswith("gate_up_proj") else 1
    for converter in getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model):
        is_unusual = {type(each).__name__ for each in getattr(converter, "operations", ())} - JOINING
        if is_unusual and any(re.search(pattern, target) for pattern in converter.target_patterns):
            return []
    stored = revert_weight_conversion(model, {target: torch.arange(experts * halves).view(experts, halves, 1)})
    by_index = {int(index): name for name, index in stored.items() if index.shape == (1, 1)}
    return [by_index[index] for index in range(len(by_index))] if len(by_index) == experts * halves else []


def _tensors(
    model: PreTrainedModel,
    state: dict[str, Tensor],
    packed: dict[str, Tensor],
    encode: Encoder,
    is_original: bool,
    is_writer: bool,
) -> Tensors:
    """What the files hold. Every rank must run through it, since it gathers one sharded weight after another."""
    plain = {}
    for name, value in state.items():
        value = value.full_tensor().cpu() if is_dtensor(value) else value
        if is_writer and name not in (model._keys_to_ignore_on_save or ()):
            plain[name] = value
    plain = remove_tied_weights_from_state_dict(plain, model)
    plain = {name: load_offloaded_parameter(model, name) if each.is_meta else each for name, each in plain.items()}
    yield from (revert_weight_conversion(model, plain) if is_original else plain).items()
    del plain
    for name, value in packed.items():
        weight: Any = value.full_tensor() if is_dtensor(value) else value
        yield from encode(name, weight.cpu()) if is_writer else ()


def _write(
    model: PreTrainedModel, folder: pathlib.Path, tensors: Tensors, quantization: object, options: dict[str, Any]
) -> None:
    """Write all files beside the folder's old ones, and only then swap them in."""
    stem, staging = _stem(options.get("variant")), folder / ".saving"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        config = copy.deepcopy(model.config)
        config.dtype, config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
        config.quantization_config = quantization
        if model.is_remote_code():
            custom_object_save(model, staging, config=config)
        config.save_pretrained(staging)
        if model.can_generate():
            model.generation_config.save_pretrained(staging)
        limit = convert_file_size_to_int(options.get("max_shard_size", _SHARD_SIZE))
        entry = _write_shards(staging, options.get("variant"), _shards(tensors, limit))
        for path in staging.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging)
        raise
    # A loader starts from the config and the entry. They go first and come back last, so it never finds a mixture.
    old = re.compile(rf"{re.escape(stem)}(-\d+-of-\d+)?\.safetensors")
    for name in ("config.json", _index_name(options.get("variant")), *filter(old.fullmatch, os.listdir(folder))):
        (folder / name).unlink(missing_ok=True)
    for path in sorted(staging.iterdir(), key=lambda path: (path.name == "config.json", path.name == entry)):
        path.replace(folder / path.name)
    staging.rmdir()


def _stem(variant: str | None) -> str:
    return f"model.{variant}" if variant else "model"


def _index_name(variant: str | None) -> str:
    return f"model.safetensors.index.{variant}.json" if variant else "model.safetensors.index.json"


def _shards(tensors: Tensors, limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard


def _write_shards(folder: pathlib.Path, variant: str | None, shards: Iterable[dict[str, Tensor]]) -> str:
    """Returns the name of the only file of weights, or else of the index."""
    stem = _stem(variant)
    contents: list[dict[str, int]] = []
    for shard in shards:
        save_file(shard, folder / str(len(contents)), {"format": "pt"})
        contents.append({name: tensor.nbytes for name, tensor in shard.items()})
    if len(contents) == 1:
        return (folder / "0").rename(folder / f"{stem}.safetensors").name
    files = [f"{stem}-{number + 1:05}-of-{len(contents):05}.safetensors" for number in range(len(contents))]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    weight_map = {name: file for file, names in zip(files, contents, strict=True) for name in names}
    index = {"metadata": {"total_size": sum(sum(each.values()) for each in contents)}, "weight_map": weight_map}
    (folder / _index_name(variant)).write_text(json.dumps(index, indent=2, sort_keys=True))
    return _index_name(variant)
