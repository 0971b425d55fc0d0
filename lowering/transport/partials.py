"""What an exchange takes home, before it is written: a transport has it written straight into its own buffer."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Partials(NamedTuple):
    like: Tensor  # has their width, dtype and device
    write: Callable[[Tensor], object]  # fills a contiguous [n, D] with the first n of them


def copied(partials: Tensor) -> Partials:
    """Partial sums ``[N, D]`` that already exist."""
    return Partials(partials, lambda out: out.copy_(partials[: out.shape[0]]))
