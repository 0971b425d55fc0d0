"""The quantizer that ``from_pretrained`` gets. transformers loads all but the experts, and we then read those."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.integrations.accelerate import get_device
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging

from ep_ops._arguments import is_dtensor
from ep_ops._weights.base import parts_of
from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations._fallbacks import warn
from ep_ops.integrations.transformers._checkpoints import gguf_file
from ep_ops.integrations.transformers._checkpoints.experts import Reader, Source, find_sources, parameters_of
from ep_ops.integrations.transformers._checkpoints.files import Layout, Weight, read_weights
from ep_ops.integrations.transformers._config import EpOpsConfig
from ep_ops.integrations.transformers._selection import APART, FP8_ACTIVATIONS
from ep_ops.quant._modules import reoriented
from ep_ops.quant._quantize import checked_format, quantize


class Loader(HfQuantizer):
    """Its methods stand in the order in which they are called. The loaded model keeps no trace of it."""

    is_trainable = True
    quantization_config: EpOpsConfig

    def __init__(
        self, options: EpOpsConfig, config: PreTrainedConfig, layout: Layout | None, dequantizes: bool
    ) -> None:
        super().__init__(options)
        self._config, self._layout, self._dequantizes = config, layout, dequantizes
        self._gguf: gguf_file.GgufFile | None = None
        self._weights: dict[str, Weight] = {}  # those that transformers loads
        self._readers: dict[str, Reader] = {}  # by parameter, for the others
        self._packed_later: list[str] = []

    def read_header(self, path: str) -> None:
        self._gguf = gguf_file.GgufFile(path)
        self._gguf.complete(self._config)

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        self._dtype = dtype or torch.get_default_dtype()
        return self._dtype

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        self._files = options["checkpoint_files"]
        if not self._files or not parameters_of(model):
            missing = "from_pretrained got no files" if not self._files else f"{type(model).__name__} has no experts"
            raise ValueError(f"ep_ops packs the experts of a checkpoint as it reads them, but {missing}.")

    def get_state_dict(self, path: str, model: PreTrainedModel) -> None:
        """For a GGUF file. :meth:`load_others` gives the weights."""

    def update_weight_conversions(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        """Find the experts' weights, and put in meta tensors of their formats, which the model is then sharded with."""
        targets = parameters_of(model)
        if self._gguf is not None:
            self._weights, conversions = self._gguf.others(model, self._dtype)
            sources = {target: self._gguf.source(target) for target in targets}
        else:
            self._weights = read_weights(map(str, self._files), self._layout)
            sources = find_sources(model, self._weights, conversions)
        for target, (module, name) in targets.items():
            if (reader := self._reader(target, module, getattr(module, name), sources.get(target))) is None:
                continue
            self._readers[target], like = reader, reader.empty(len(getattr(module, name)), "meta")
            setattr(module, name, nn.Parameter(like, requires_grad=not isinstance(like, PackedTensor)))
            for weight in reader.source.weights():
                self._weights.pop(weight.name, None)
        if self.quantization_config.experts_device and not all(isinstance(p, PackedTensor) for p in _experts(model)):
            raise ValueError("experts_device is for packed experts, and some of these are not. Give a format too.")
        return conversions

    def _reader(self, target: str, module: nn.Module, like: Tensor, source: Source | None) -> Reader | None:
        """None leaves the parameter to transformers."""
        options, is_quantized = self.quantization_config, source and any(w.is_quantized for w in source.weights())
        if options.format is not None:
            checked_format(target, reoriented(module, like), options.format, options.block, options.zero_point)
        if self._dequantizes or not (is_quantized or options.format or self._gguf):
            return None
        if source is not None and source.obstacle() is None:
            return Reader(module, like, source, lambda matrices: self._prepared(matrices, module, like.dtype))
        if source is not None and is_quantized:
            raise NotImplementedError(f"{target} needs transformers' {source.obstacle()}, which would unpack it.")
        self._packed_later.append(target)
        return None

    def _prepared(self, matrices: list[Tensor], module: nn.Module, dtype: torch.dtype) -> list[Tensor]:
        """Gate and up are packed as one matrix, in the model's dtype, so the result is that of ``quantize_experts``."""
        options, first = self.quantization_config, matrices[0]
        if options.format is None or (
            isinstance(first, PackedTensor)
            and first.format == options.format
            and options.block in (None, first.block)
            and (first.zero_point is not None or not options.zero_point)
        ):
            return matrices
        plain = [each.dequantize(dtype) if isinstance(each, PackedTensor) else each.to(dtype) for each in matrices]
        joined = torch.stack(plain, 1 if module.is_concatenated else 2).flatten(1, 2)
        return [quantize(joined, options.format, block=options.block, zero_point=options.zero_point)]

    def param_element_size(self, model: PreTrainedModel, name: str, parameter: Tensor) -> float:
        return 0 if self.quantization_config.experts_device and name in self._readers else bytes_a_value(parameter)

    def get_new_dtype(self, converter: Any, weight: object, dtype: torch.dtype | None) -> torch.dtype | None:
        if not isinstance(weight, Weight):  # it belongs to an adapter, which is loaded after the model
            return dtype
        weight.dtype = dtype if dtype is not None and dtype.is_floating_point else weight.dtype
        # transformers' conversions of a GGUF file work on fp32 values, and end with a cast.
        return None if self._gguf is not None and hasattr(converter, "operations") else dtype

    def load_others(self, model: PreTrainedModel, load: Callable[[object], Any], device_map: Any) -> object:
        """Have transformers ``load`` all else. Empty tensors stand for the experts, so accelerate moves none."""
        kept = parameters_of(model)  # a stage of a pipeline has dropped the others' layers
        self._readers = {target: reader for target, reader in self._readers.items() if target in kept}
        self._packed_later = [target for target in self._packed_later if target in kept]
        self._device_map, self._placeholders = device_map, {name: model.get_parameter(name) for name in self._readers}
        self._devices = {target: self._device(target) for target in self._readers}
        info, offloaded = load(self._weights)
        for target in self._readers:
            _set(model, target, torch.empty(0, device=get_device(device_map, target, valid_torch_device=True)))
        info.missing_keys -= self._readers.keys()
        _check_loaded(model, info)
        return info, offloaded

    def _device(self, target: str) -> torch.device:
        device, places = get_device(self._device_map, target), set((self._device_map or {}).values())
        if device == "disk" or (device == "cpu" and places - {"cpu", "disk"}):
            raise ValueError(
                f"device_map offloads {target} to {device!r}, but packed experts cannot be offloaded. To keep them in "
                "host memory, give their layers a GPU and pass quantization_config=EpOpsConfig(experts_device='cpu')."
            )
        # With its index, because the threads that read have another current GPU.
        return torch.empty(0, device=self.quantization_config.experts_device or device).device

    def postprocess_model(self, model: PreTrainedModel, **_: object) -> None:
        experts = {target: own_experts(like) for target, like in self._placeholders.items()}

        def read(target: str) -> Tensor:
            local = self._readers[target].empty(len(experts[target]), self._devices[target])
            self._readers[target].fill(local, experts[target], lambda: bar.update(1))
            return local

        # A second thread copies while the first reads, or waits for fresh pages. More gain nothing.
        bar = logging.tqdm(total=sum(map(len, experts.values())), desc="Loading experts")
        with bar, ThreadPoolExecutor(2) as pool:
            loaded = dict(zip(experts, pool.map(read, experts), strict=True))
        for target, like in self._placeholders.items():
            _set(model, target, _placed_as(loaded[target], like), like.requires_grad)
            fp8_activations = self._layout is not None and self._layout.fp8_activations
            setattr(self._readers[target].module, FP8_ACTIVATIONS, fp8_activations)
        self._weights, self._readers = {}, {}  # which closes the files
        self._pack_the_rest(model)
        if self.quantization_config.experts_device is not None:
            _keep_on_host(model)
        self.remove_quantization_config(model)
        for module in model.modules():
            for config in configs_of(module.config) if isinstance(module, PreTrainedModel) else ():
                vars(config).pop("quantization_config", None)
                vars(config).pop(APART, None)

    def _pack_the_rest(self, model: PreTrainedModel) -> None:
        options = self.quantization_config
        if self._packed_later:
            warn(f"{self._packed_later[0]} cannot be read expert by expert, so it was packed only after loading.")
        for target in self._packed_later:
            module, _ = parameters_of(model)[target]
            weight = reoriented(module, model.get_parameter(target).detach())
            packed = quantize(weight, str(options.format), block=options.block, zero_point=options.zero_point)
            _set(model, target, reoriented(module, packed))

    def is_serializable(self) -> bool:
        return True


def _experts(model: nn.Module) -> Iterator[Tensor]:
    return (getattr(module, name) for module, name in parameters_of(model).values())


def _set(model: nn.Module, target: str, value: Tensor, trained: bool = False) -> None:
    path, _, name = target.rpartition(".")
    parameter = nn.Parameter(value, requires_grad=trained)
    vars(parameter)["_is_hf_initialized"] = True
    setattr(model.get_submodule(path), name, parameter)


def _placed_as(local: Tensor, like: Tensor) -> Tensor:
    if not is_dtensor(like):
        return local
    from ep_ops._distributed import dtensor

    return dtensor.wrap(local, like.device_mesh, like.placements, tuple(like.shape))


def _check_loaded(model: PreTrainedModel, info: Any) -> None:
    """transformers would only warn, and draw random values. That is right only for a head that is new."""
    model._adjust_missing_and_unexpected_keys(info)
    missing, tied = info.missing_keys, model.all_tied_weights_keys
    missing = missing - {name for pair in tied.items() if not missing.issuperset(pair) for name in pair}
    is_same_class = type(model).__name__ in classes if (classes := model.config.architectures) else model.can_generate()
    inside = "" if is_same_class or model.base_model is model else f"{model.base_model_prefix}."
    if lost := sorted(name for name in missing if name.startswith(inside)):
        raise ValueError(f"The checkpoint has nothing for {lost[0]}{f' and {len(lost) - 1} more' * (len(lost) > 1)}.")


def _keep_on_host(model: PreTrainedModel) -> None:
    """Move the experts' other parameters beside their weights, and tell ``Trainer`` not to move the model."""
    places = dict(getattr(model, "hf_device_map", {"": model.device}))
    for target, (module, _) in parameters_of(model).items():
        module.cpu()
        places[target.rpartition(".")[0]] = torch.device("cpu")  # the string would make PEFT offload them
    if model.device.type != "cpu":
        model.hf_device_map = places


def get_memory_footprint(original: Callable[..., int], model: PreTrainedModel, *args: object, **options: object) -> int:
    saved = sum(each.numel() * (each.element_size() - bytes_a_value(each)) for each in model.parameters())
    return original(model, *args, **options) - round(saved)


def bytes_a_value(parameter: Tensor) -> float:
    local = parameter.to_local() if is_dtensor(parameter) else parameter
    if not isinstance(local, PackedTensor) or not local.numel():
        return parameter.element_size()
    return sum(part.nbytes for part in parts_of(local)) / local.numel()


def own_experts(parameter: Tensor) -> Sequence[int]:
    """The experts that this rank holds of a parameter ``[E, ...]``."""
    if not is_dtensor(parameter):
        return range(len(parameter))
    from torch.distributed.tensor import distribute_tensor

    ids = torch.arange(len(parameter), device=parameter.device_mesh.device_type)
    return distribute_tensor(ids, parameter.device_mesh, parameter.placements, src_data_rank=None).to_local().tolist()


def configs_of(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for part in (getattr(config, key, None) for key in config.sub_configs):
        yield from configs_of(part) if isinstance(part, PreTrainedConfig) else ()
