"""Huge pages for large results. Filling fresh 4 KiB pages spends two thirds of its time in page faults."""

import ctypes
import functools
import mmap
import sys
from typing import Any

from torch import Tensor

_HUGE = 2**21
_WORTHWHILE = 2**23  # the allocator mostly serves smaller blocks from memory that it has already touched


def in_huge_pages(fresh: Tensor) -> Tensor:
    """``fresh``, contiguous and about to be written in full. This is advice, which the kernel is free to ignore."""
    if sys.platform == "linux" and type(fresh) is Tensor and fresh.nbytes >= _WORTHWHILE:
        start = fresh.data_ptr() + -fresh.data_ptr() % _HUGE
        size = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE * _HUGE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return fresh


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
