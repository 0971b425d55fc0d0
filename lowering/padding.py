"""What a user's function sees in place of padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering.torch_private import compat


def fill_padding(rows: Tensor, real: Tensor) -> Tensor:
    """``rows [R, n]`` for a user's function: those that are not ``real [R]`` repeat the first that is, detached.

    A function such as ``h / h.norm() * gain`` is NaN on a row of zeros. That row's result is never read, but backward
    multiplies the NaN by a zero gradient, and adds the product to the gradient of ``gain``.
    """
    (height, width), traced = rows.shape, torch.compiler.is_compiling()
    if not traced and real.is_cpu and compat.is_unobserved([real]) and real.all():
        return rows
    first = F.pad(real.int(), (0, 1), value=1).argmax()  # R if there is none
    copies = rows.detach().index_select(0, first.clamp(max=height - 1).expand(height if traced else min(height, 1)))
    ordinary = torch.linspace(0.25, 0.75, width, device=rows.device).to(rows.dtype)  # for when no row is real
    return torch.where(real[:, None], rows, torch.where(first < height, copies, ordinary))
