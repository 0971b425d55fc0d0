"""Gives tensors on the mock's GPU their values, by repeating each ATen op on the CPU, for code that branches on them.

The values are the CPU's, and prove nothing about a GPU's. A device assertion raises at once, as it does on a CPU.
"""

import ctypes

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ep_ops._ops import library
from tests.cuda import mock

_PLAIN = (torch.Tensor, torch.nn.Parameter)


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
        if DTensor in types:  # it comes back with its local tensors
            return NotImplemented
        kwargs = kwargs or {}
        with self:  # an op that is made of others, as those of ep_ops are
            result = library._kernels.get(op, op.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs)
        on_gpu = any(type(each) in _PLAIN and each.is_cuda for each in pytree.tree_leaves((args, result)))
        if on_gpu and op.namespace == "aten" and not op.is_view and "empty" not in op.name():
            host_args, host_kwargs = pytree.tree_map(on_host, (args, kwargs))
            values = op(*host_args, **host_kwargs)
            for out, value in zip(pytree.tree_leaves(result), pytree.tree_leaves(values), strict=True):
                if isinstance(out, torch.Tensor) and not op._schema.is_mutable:
                    on_host(out).copy_(value)
        return result
