"""A model that asks for ``experts_implementation="ep_ops"`` gets it for all its experts, or an error.

The functions that take an ``original`` replace methods of transformers; see ``_patches.py``.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.gguf import read_gguf_metadata
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_gguf import GgufHfQuantizer

from ep_ops._weights.packed import PackedTensor

NAME = "ep_ops"
# Says how to read the scales of FP8 experts whose block does not divide F. It is in their config, which is saved.
APART = "gate_up_quantized_apart"
# An attribute of packed experts: their checkpoint casts activations to FP8, so they do too where the GPU has FP8.
FP8_ACTIVATIONS = "_ep_ops_fp8_activations"
Choices = dict[int, str | None]  # by the id of a config, since configs compare by value


class InterfaceExperts(nn.Module):
    """For annotations only: what we read of a module of transformers' experts interface, which has no base class."""

    config: PreTrainedConfig
    num_experts: int  # on this rank
    down_proj: Tensor
    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_transposed: bool  # whether the weights are [e, in, out]
    _is_expert_parallel: bool
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]


def is_interface_experts(module: nn.Module) -> TypeGuard[InterfaceExperts]:
    """Tells such a module by the attributes that the interface's constructor sets."""
    return {"config", "has_gate", "is_transposed"} <= vars(module).keys()


def post_init(original: Callable[..., None], model: PreTrainedModel) -> None:
    _check_as_configured(model)
    original(model)


def preprocess_model(
    original: Callable[..., None], quantizer: HfQuantizer, model: PreTrainedModel, *args: object, **options: Any
) -> None:
    original(quantizer, model, *args, **options)
    if isinstance(quantizer, GgufHfQuantizer) and asks_for_ep_ops(model.config):
        _check_dense(options["checkpoint_files"][0], model)
    _check_as_configured(model)


def set_experts_implementation(
    original: Callable[..., None], model: PreTrainedModel, experts_implementation: str | dict[str, str]
) -> None:
    request = experts_implementation
    choices: Choices = {id(model.config): request.get("") if isinstance(request, dict) else request}
    if isinstance(request, dict):
        choices |= {id(getattr(model.config, key, None)): request.get(key) for key in model.config.sub_configs}
    _check(model, choices)
    for path, module, choice in _modules(model, choices):
        is_ours = getattr(module, "_ep_ops_qat", None) or isinstance(getattr(module, "down_proj", None), PackedTensor)
        if choice not in (None, NAME) and is_interface_experts(module) and is_ours:
            raise ValueError(
                f"{path} is packed, or prepared for that, so only {NAME!r} can run it, and not {choice!r}."
            )
    changes = [
        (module.config, choice)
        for _, module, choice in _modules(model, choices)
        if is_interface_experts(module) and choice is not None
        if (choice == NAME) != (module.config._experts_implementation == NAME)
    ]
    for config, choice in changes:
        if choice != NAME and getattr(config, APART, False):
            raise ValueError(
                f"experts_implementation={choice!r} would misread these FP8 experts, whose gate and up were quantized "
                f"apart in blocks that do not divide them. Keep {NAME!r}."
            )
    original(model, request)
    # transformers skips a model whose class is defined in another file than its experts, as a user's subclass is.
    for config, choice in changes:
        config._experts_implementation_internal = model.get_correct_experts_implementation(choice)


def _check_dense(path: str, model: PreTrainedModel) -> None:
    """GGUF calls Mixtral's architecture "llama", and transformers then builds a model without experts."""
    if not any(map(is_interface_experts, model.modules())) and any("_exps." in n for n in read_gguf_metadata(path)[1]):
        raise ValueError(
            f"{path} has experts, but {type(model).__name__} has none. Pass the model's config as config=."
        )


def _check_as_configured(model: PreTrainedModel) -> None:
    if asks_for_ep_ops(model.config):  # other models are not searched
        configs = [config for module in model.modules() if (config := _config(module)) is not None]
        _check(model, {id(config): config._experts_implementation for config in configs})


def asks_for_ep_ops(config: PreTrainedConfig | None) -> bool:
    parts = (getattr(config, key, None) for key in getattr(config, "sub_configs", ()))
    return getattr(config, "_experts_implementation", None) == NAME or any(map(asks_for_ep_ops, parts))


def _check(model: PreTrainedModel, choices: Choices) -> None:
    if NAME not in choices.values():
        return
    for path, module, choice in _modules(model, choices):
        # Nothing marks the experts that are outside the interface. These are the names that transformers' models use.
        named = path.rpartition(".")[2] == "experts" or type(module).__name__.endswith(("MoE", "Moe"))
        if choice == NAME and named and not any(is_interface_experts(part) for part in module.modules()):
            raise NotImplementedError(
                f"experts_implementation={NAME!r} cannot run {type(model).__name__}: its {path} is a "
                f"{type(module).__name__}, which does not use transformers' experts interface. Leave out "
                "experts_implementation to run the model's own code."
            )


def _modules(
    module: nn.Module, choices: Choices, path: str = "", choice: str | None = None
) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each module with its path and its choice, which is its own config's, or else the nearest ancestor's."""
    if (config := _config(module)) is not None:
        choice = choices.get(id(config), choice)
    yield path, module, choice
    for name, child in module.named_children():
        yield from _modules(child, choices, f"{path}.{name}".lstrip("."), choice)


def _config(module: nn.Module) -> PreTrainedConfig | None:
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None
