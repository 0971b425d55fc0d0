"""What the public functions ask of their arguments, and do to them, before any op."""

from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Group = dist.ProcessGroup | DeviceMesh
MaybeTensor = TypeVar("MaybeTensor", Tensor, None, Tensor | None)
_CAST = (torch.float32, torch.bfloat16, torch.float16)


def autocast_dtype(operand: object) -> torch.dtype | None:
    """The dtype that autocast gives ``operand``, if it applies. ``register_autocast`` would cast scales too."""
    if not isinstance(operand, Tensor) or operand.dtype not in _CAST:
        return None
    device = "cpu" if operand.is_cpu else operand.device.type  # the second takes several times as long
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def autocast(operand: MaybeTensor) -> MaybeTensor:
    return operand if operand is None or (dtype := autocast_dtype(operand)) is None else operand.to(dtype)


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Tells a DTensor without importing its package, which is slow to load."""
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "device_mesh")


def process_group(group: Group | None) -> dist.ProcessGroup:
    """The process group behind a ``group`` argument."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a {group.ndim}-D DeviceMesh. Pass the experts' dimension, as in mesh['ep'].")
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or a 1-D DeviceMesh, but it is a {type(group).__name__}.")
    return group


def needs_grad(*tensors: Tensor | None) -> bool:
    # A list, because a generator costs a call for each tensor, which a one-token layer feels.
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors if tensor is not None])  # noqa: C419
