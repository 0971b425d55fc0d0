"""ep_ops inside other libraries. Each integration loads on first use, and needs its library only then."""

import importlib
import importlib.metadata
import importlib.util
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ep_ops.integrations import torchtitan, transformers

__all__ = ["torchtitan", "transformers"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def require(package: str, oldest: tuple[int, int]) -> tuple[int, ...]:
    """The ``(major, minor)`` release of ``package``, which must be installed and no older than ``oldest``."""
    wanted = f"{package}>={oldest[0]}.{oldest[1]}"
    needs, remedy = f"ep_ops.integrations.{package} needs {wanted}", f"Run: pip install '{wanted}'"
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"{needs}, which is not installed. {remedy}", name=package)
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        version = importlib.import_module(package).__version__
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if release < oldest:
        raise ImportError(f"{needs}, but {version} is installed. {remedy}", name=package)
    return release
