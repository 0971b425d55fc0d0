"""The command line. Its flags are public; its Python names are not."""

import errno
from collections.abc import Iterator

import torch

SMALLER = "Lower --batch, --seq-len, --layers, --dim, --hidden-dim or --experts."
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class JobError(Exception):
    """A failure that is no bug of the program. It is reported in one line, without a traceback."""

    status = 1


class UsageError(JobError):
    """A mistake in the flags, or in a file that they name."""

    status = 2


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """``error``, then what led to it. torch's compiler and its file writer raise their own errors over the system's."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def as_job_error(error: Exception) -> JobError | None:
    """``error`` as one line, if the user or the machine caused it. None for a bug, which needs its traceback."""
    if isinstance(error, JobError):
        return error
    for cause in causes(error):
        if isinstance(cause, (MemoryError, torch.OutOfMemoryError)):
            where = "this machine" if isinstance(cause, MemoryError) else "the GPU"
            return JobError(f"{where} is out of memory. {SMALLER}")
        if isinstance(cause, OSError) and (cause is error or cause.errno in _DISK_ERRORS):
            return JobError(f"{cause}.")
    return None
