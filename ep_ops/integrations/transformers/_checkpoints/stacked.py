"""Our own layout, for what no other can hold: each part of a ``PackedTensor`` as it is, with all experts stacked.

Its config has no ``quant_method``. transformers then refuses the folder, unless ep_ops is registered. With a method
that it does not know, it would only warn, and give the experts random weights.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations.transformers._checkpoints.files import Config, Layout, Parts

VERSION_KEY, _VERSION = "ep_ops_version", 1
_OPTIONAL = ("zero_point", "expert_scale", "offset")


class Stacked(Layout):
    CODES = ("_qdata",)
    OTHERS = ("_scale", *(f"_{part}" for part in _OPTIONAL))
    is_out_in = True

    def __init__(self, config: Config) -> None:
        if config[VERSION_KEY] != _VERSION:
            raise ValueError(
                f"This checkpoint is stored in format {config[VERSION_KEY]}, but this ep_ops reads format {_VERSION}. "
                "Upgrade ep_ops."
            )
        self.weights, self.fp8_activations = config["weights"], config["fp8_activations"]

    def decode(self, parts: Parts) -> PackedTensor:
        if parts.name not in self.weights:
            raise ValueError("The quantization_config does not give its format.")
        format, names = self.weights[parts.name]["format"], self.weights[parts.name]["parts"]
        given = {name: parts.need(f"_{name}") for name in names}
        given = {name: part if part.dim() == 3 else part[None] for name, part in given.items()}
        return PackedTensor(given.pop("qdata"), given.pop("scale"), format, **given)  # type: ignore[arg-type]

    @staticmethod
    def describe(weights: dict[str, PackedTensor], fp8_activations: bool) -> dict[str, Any]:
        described = {name: {"format": q.format, "parts": q.__tensor_flatten__()[0]} for name, q in weights.items()}
        return {VERSION_KEY: _VERSION, "weights": described, "fp8_activations": fp8_activations}

    @staticmethod
    def encode(name: str, weight: PackedTensor) -> Iterator[tuple[str, Tensor]]:
        for part in weight.__tensor_flatten__()[0]:
            yield f"{name}_{part}", getattr(weight, part)
