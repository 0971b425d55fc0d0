"""A model that asks for ``experts_implementation="ep_ops"`` gets it for all its experts, or an error.

transformers accepts a registered name for any model, though only the modules of its experts interface read it. It has
no hook for a check, so three of its methods are wrapped.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer

NAME = "ep_ops"
# Of FP8 experts whose block does not divide F. It is an attribute of their config, so that every save keeps it.
APART = "gate_up_quantized_apart"
Choices = dict[int, str | None]  # by the id of a config, since configs compare by value


def is_interface_experts(module: nn.Module) -> bool:
    """The interface's decorator leaves no base class, but its constructor sets these."""
    return {"config", "has_gate", "is_transposed"} <= vars(module).keys()


@functools.cache
def check_selections() -> None:
    built, switched = PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation
    quantized = HfQuantizer.preprocess_model

    @functools.wraps(built)
    def post_init(model: PreTrainedModel) -> None:
        _check_as_configured(model)
        built(model)

    @functools.wraps(quantized)
    def preprocess_model(quantizer: HfQuantizer, model: PreTrainedModel, *args: Any, **options: Any) -> None:
        quantized(quantizer, model, *args, **options)
        _check_as_configured(model)  # a quantizer may have put in experts of its own

    @functools.wraps(switched)
    def set_experts_implementation(model: PreTrainedModel, experts_implementation: str | dict[str, str]) -> None:
        _switch(model, experts_implementation, switched)

    PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation = post_init, set_experts_implementation
    HfQuantizer.preprocess_model = preprocess_model


def _check_as_configured(model: PreTrainedModel) -> None:
    configs = [module.config for module in model.modules() if _config(module) is not None]
    _check(model, {id(config): config._experts_implementation for config in configs})


def _switch(model: PreTrainedModel, request: str | dict[str, str], switched: Callable[..., None]) -> None:
    choices: Choices = {id(model.config): request.get("") if isinstance(request, dict) else request}
    if isinstance(request, dict):
        choices |= {id(getattr(model.config, key, None)): request.get(key) for key in model.config.sub_configs}
    _check(model, choices)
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
    switched(model, request)
    # transformers passes over a model whose class is defined in another file than its experts, as a user's subclass is.
    for config, choice in changes:
        config._experts_implementation_internal = model.get_correct_experts_implementation(choice)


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
) -> Iterator[tuple[str, Any, str | None]]:
    """Each module with its path, and the choice for the nearest config, its own or above it, that has one."""
    if (config := _config(module)) is not None:
        choice = choices.get(id(config), choice)
    yield path, module, choice
    for name, child in module.named_children():
        yield from _modules(child, choices, f"{path}.{name}".lstrip("."), choice)


def _config(module: nn.Module) -> PreTrainedConfig | None:
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None
