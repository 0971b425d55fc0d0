"""A weight that changes the GEMMs that it is given to, in the way that torchao's do, and a trained norm."""

import torch


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is torch._grouped_mm else result


class Tagged(torch.Tensor):
    """Changes nothing."""


class Normalized(torch.nn.Module):
    """NaN on a row of zeros."""

    def __init__(self, width):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.linspace(1, 2, width))

    def forward(self, rows):
        return rows / rows.norm(dim=-1, keepdim=True) * self.gain


def wrap(module, name, kind):
    setattr(module, name, torch.nn.Parameter(getattr(module, name).detach().as_subclass(kind)))
