"""Mixture-of-Experts ops for PyTorch, built for ``torch.compile``."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ep_ops import _migrations, _ops  # noqa: F401  (they register every op, which a program needs to load)
from ep_ops._backend import backend
from ep_ops._distributed.buffers import buffer_usage, free_buffers, limit_buffers
from ep_ops._distributed.shuffle import all_to_all_2d, all_to_all_2d_inverse
from ep_ops._explain import explain
from ep_ops._grouped import grouped_mm, pad_groups, unpad_groups
from ep_ops._moe import fused_moe
from ep_ops._plan import Plan
from ep_ops._planning import make_plan
from ep_ops._tokens import combine, dispatch
from ep_ops.meta.activation import Activation
from ep_ops.meta.operands import LoRA

if TYPE_CHECKING:
    from ep_ops import fp8, integrations, nn, optim, parallel, quant, testing

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "LoRA",
    "Plan",
    "all_to_all_2d",
    "all_to_all_2d_inverse",
    "backend",
    "buffer_usage",
    "combine",
    "dispatch",
    "explain",
    "fp8",
    "free_buffers",
    "fused_moe",
    "grouped_mm",
    "integrations",
    "limit_buffers",
    "make_plan",
    "nn",
    "optim",
    "pad_groups",
    "parallel",
    "quant",
    "testing",
    "unpad_groups",
]


def __getattr__(name: str) -> ModuleType:
    # Subpackages load on first use: some import DTensor, the compiler or an optional dependency.
    if name in __all__:
        return importlib.import_module(f"ep_ops.{name}")
    raise AttributeError(f"module 'ep_ops' has no attribute {name!r}")
