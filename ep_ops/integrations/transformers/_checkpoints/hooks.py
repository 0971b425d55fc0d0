"""Decides whether ``from_pretrained`` gets our loader, and with which layout.

The functions that take an ``original`` replace functions of transformers; see ``_patches.py``.
"""

import contextvars
import json
import pathlib
import struct
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import cached_file

from ep_ops.integrations._fallbacks import warn
from ep_ops.integrations.transformers._checkpoints import floats, integers
from ep_ops.integrations.transformers._checkpoints.compressed import CompressedTensors
from ep_ops.integrations.transformers._checkpoints.files import Config, Layout, read_weights
from ep_ops.integrations.transformers._checkpoints.load import Loader, configs_of
from ep_ops.integrations.transformers._checkpoints.stacked import VERSION_KEY, Stacked
from ep_ops.integrations.transformers._config import EpOpsConfig
from ep_ops.integrations.transformers._selection import APART, NAME, asks_for_ep_ops

LAYOUTS: dict[str, type[Layout]] = {  # by quant_method
    "compressed-tensors": CompressedTensors,
    "fp8": floats.BlockFp8,
    "mxfp8": floats.BlockFp8,
    "mxfp4": floats.GptOss,
    "modelopt": floats.ModelOpt,
    "gptq": integers.Gptq,
    "awq": integers.Awq,
}


# transformers' own dequantization misreads short FP8 blocks and stacked experts, and does not know ModelOpt's names.
_DEQUANTIZED_HERE = (floats.BlockFp8, floats.ModelOpt)
_DOWNLOAD_OPTIONS = ("cache_dir", "proxies", "local_files_only", "token", "revision", "subfolder")
_source: contextvars.ContextVar[tuple[object, dict[str, object]]] = contextvars.ContextVar("source", default=(None, {}))


def from_pretrained(original: Callable[..., object], kind: type, /, *args: object, **options: object) -> object:
    name = args[0] if args else options.get("pretrained_model_name_or_path")
    token = _source.set((name, {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}))
    try:
        return original(kind, *args, **options)
    finally:
        _source.reset(token)


def get_hf_quantizer(
    original: Callable[..., object],
    config: PreTrainedConfig,
    given: Any,
    device_map: object,
    *args: object,
    gguf_file: str | None = None,
) -> object:
    """Our loader, if the model asks for ep_ops and has experts that are quantized or are to be packed."""
    stored = _stored_config(config)
    is_ours = isinstance(given, EpOpsConfig) or VERSION_KEY in stored
    exchange = getattr(getattr(config, "distributed_config", None), "ep_implementation", None)
    asks = asks_for_ep_ops(config) or (exchange == NAME and config._experts_implementation in (None, "auto"))
    if not is_ours and not (asks and _has_experts(config)):
        return original(config, given, device_map, *args, gguf_file=gguf_file)
    if is_ours and not asks_for_ep_ops(config) and config._experts_implementation not in (None, "auto"):
        raise ValueError(
            f"experts_implementation is {config._experts_implementation!r}, but only {NAME!r} runs packed experts."
        )
    stored = {} if gguf_file else stored or _modelopt_config()
    method = stored.get("quant_method")
    kind = Stacked if VERSION_KEY in stored else LAYOUTS.get(str(getattr(method, "value", method)).lower())
    if stored and kind is None and (is_ours or method not in AUTO_QUANTIZER_MAPPING):
        raise NotImplementedError(f"The checkpoint has quant_method {method!r}, but ep_ops reads {', '.join(LAYOUTS)}.")
    dequantizes = bool(getattr(given, "dequantize", False))
    if not is_ours and ((kind is None and not gguf_file) or (dequantizes and kind not in _DEQUANTIZED_HERE)):
        return original(config, given, device_map, *args, gguf_file=gguf_file)
    if given is not None and not isinstance(given, EpOpsConfig) and not dequantizes:
        warn(f"the {type(given).__name__} has no effect, because the checkpoint's own config says how to read it.")

    if not asks_for_ep_ops(config):
        config._experts_implementation = NAME
    layout = None if kind is None else kind({**stored, APART: getattr(config.get_text_config(), APART, False)})
    options = given if isinstance(given, EpOpsConfig) else EpOpsConfig()
    return Loader(options, config, layout, dequantizes), config, device_map


def _has_experts(config: PreTrainedConfig) -> bool:
    """No model exists yet, and each family has its own name for the number of experts."""
    return any(
        "expert" in key and key[0] != "_" and value for c in configs_of(config) for key, value in vars(c).items()
    )


def _stored_config(config: PreTrainedConfig) -> Config:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True)))
    stored: Any = next(filter(None, found), {})
    return stored if isinstance(stored, dict) else stored.to_dict()


def _modelopt_config() -> Config:
    """Some of ModelOpt's checkpoints say that they are quantized only in a file of their own."""
    name, options = _source.get()
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = name and cached_file(name, "hf_quant_config.json", **options, **optional)
    try:
        return json.loads(pathlib.Path(str(path)).read_bytes()) | {"quant_method": "modelopt"} if path else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}).") from error


def get_config_dict(original: Callable[..., object], /, *args: object, **options: object) -> object:
    try:
        return original(*args, **options)
    except (ValueError, IndexError, TypeError, struct.error) as error:
        if options.get("gguf_file") is None or options.get("experts_implementation") != NAME:
            raise
        raise ValueError(
            f"transformers cannot make a config of {options['gguf_file']} ({error}). If the file is truncated, "
            "download or copy it again. Otherwise pass the original model's config as config=."
        ) from error


def load_pretrained_model(original: Callable[..., Any], /, *args: Any, **options: Any) -> object:
    if len(args) < 4:  # load_adapter passes everything by keyword
        return original(*args, **options)
    model, _, files, settings = args[:4]
    if isinstance(loader := settings.hf_quantizer, Loader):
        # Given the files, transformers would read offloaded layers from them, without their scales.
        return loader.load_others(model, lambda weights: original(model, weights, None, settings), settings.device_map)
    if loader is None and asks_for_ep_ops(model.config) and str((files or [""])[0]).endswith(".safetensors"):
        read_weights(map(str, files), None)  # it raises for scales that no config explains, which would be dropped
    return original(*args, **options)
