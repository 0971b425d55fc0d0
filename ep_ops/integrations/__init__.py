"""ep_ops inside other libraries. Each integration loads on first use, and needs its library only then."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ep_ops.integrations import torchtitan, transformers

__all__ = ["torchtitan", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
