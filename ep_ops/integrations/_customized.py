"""Finds a weight whose class a fused op would bypass, and warns of a fallback."""

import warnings

import torch
from torch import Tensor, nn

from ep_ops._arguments import is_dtensor


def intercepting_class(weight: Tensor) -> str | None:
    """The name of the weight's class, if it may replace torch's GEMMs, as torchao's do. Our ops would bypass that."""
    kind = type(weight.to_local() if is_dtensor(weight) else weight)
    return None if kind is Tensor or kind is nn.Parameter else _name_if_intercepting(kind)


@torch.compiler.assume_constant_result
def _name_if_intercepting(kind: type) -> str | None:
    foreign = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("torch", "ep_ops")]
    handlers = {"__torch_function__", "__torch_dispatch__"}
    return kind.__name__ if any(handlers & vars(base).keys() for base in foreign) else None


@torch.compiler.assume_constant_result
def warn(message: str) -> None:
    """Dynamo cannot trace a warning, so a compiled caller gives it once, while it is traced."""
    warnings.warn(f"ep_ops: {message}", stacklevel=2)
