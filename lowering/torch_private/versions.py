"""The private names behind version counters, by which autograd notices a write, and behind a DTensor's local tensor."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def unwrapped(tensor: torch.Tensor) -> list[torch.Tensor]:
    """``tensor`` and, for a DTensor, then its local tensor."""
    local = getattr(tensor, "_local_tensor", None)
    return [tensor] if local is None else [tensor, local]


def replace_local(dtensor: Any, local: torch.Tensor) -> None:
    """Give ``dtensor`` another local tensor. Its aliases keep the old one."""
    dtensor._local_tensor = local


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def to_local(dtensor: Any) -> torch.Tensor:
    """``dtensor.to_local()``, for a tensor that backward may save.

    If it is written to before backward, the user gets autograd's usual error. With torch's own ``to_local``, the error
    would blame a custom Function that the user has never seen.
    """
    local: torch.Tensor = dtensor.to_local()
    if not torch.compiler.is_compiling() and local.grad_fn is not None and local._is_view():
        torch._C._autograd._set_creation_meta(local, torch._C._autograd.CreationMeta.DEFAULT)
    return local


def version(tensor: torch.Tensor) -> int:
    """The count of writes to ``tensor``. One that was made in inference mode keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def has_versions(dtensor: torch.Tensor) -> bool:
    """Whether a DTensor wraps a plain tensor with memory, and both count their writes."""
    local = unwrapped(dtensor)[-1]
    plain = type(local) in (torch.Tensor, torch.nn.Parameter)
    return plain and not (local.is_meta or local.is_inference() or dtensor.is_inference())


def version_counter(tensor: torch.Tensor, data: torch.Tensor | None = None) -> torch.Tensor:
    """A plain tensor with the version counter of ``tensor``, and the memory of ``data`` or none."""
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        alias = tensor.detach()
        alias.data = alias.new_empty(0) if data is None else data
    return alias


def share_version(value: Any) -> None:
    """Give a DTensor and its local tensor one version counter. A compiled backward pass checks only the latter."""
    if not torch.compiler.is_compiling() and hasattr(value, "_local_tensor") and has_versions(value):
        value._local_tensor = version_counter(value, value._local_tensor)


@contextlib.contextmanager
def counting_writes() -> Iterator[None]:
    """Have a write count, and a view share its base's counter. Inside ``__torch_dispatch__``, torch does neither."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False):
        yield
