"""Checks that an optional package is installed, so that the error names it and not one of its inner modules."""

import importlib.metadata
import importlib.util
import re


def require(package: str, oldest: tuple[int, int], use: str | None = None) -> tuple[int, ...]:
    """The ``(major, minor)`` release of ``package``, which must be installed and no older than ``oldest``."""
    wanted, use = f"{package.replace('_', '-')}>={oldest[0]}.{oldest[1]}", use or f"ep_ops.integrations.{package}"
    needs, remedy = f"{use} needs {wanted}", f"Run: pip install '{wanted}'"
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
