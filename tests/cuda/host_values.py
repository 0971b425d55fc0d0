"""Gives tensors on the mock's GPU their values, by repeating each ATen op on the CPU, for code that branches on them.

The values are the CPU's, and prove nothing about a GPU's. A device assertion raises at once, as it does on a CPU.
"""

import ctypes

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ep_ops._ops import library
from tests.cuda import mock


def on_host(value):
    """A CPU tensor over the same bytes."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    if value.numel() == 0:
        return torch.empty_like(value, device="cpu")
    memory = (ctypes.c_char * storage.nbytes()).from_address(mock.library().mockHostAddress(storage.data_ptr()))
    alias = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=value.dtype).set_(alias, value.storage_offset(), value.shape, value.stride())


class HostValues(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in library._kernels:
            with self:
                return library._kernels[op](*args, **kwargs)
        result = op(*args, **kwargs)
        on_gpu = any(getattr(each, "is_cuda", False) for each in pytree.tree_leaves((args, result)))
        if on_gpu and op.namespace == "aten" and not op.is_view and "empty" not in op.name():
            host_args, host_kwargs = pytree.tree_map(on_host, (args, kwargs))
            values = op(*host_args, **host_kwargs)
            for out, value in zip(pytree.tree_leaves(result), pytree.tree_leaves(values), strict=True):
                if isinstance(out, torch.Tensor) and not op._schema.is_mutable:
                    on_host(out).copy_(value)
        return result
