"""``quantize`` and ``mm`` on DTensors, by the rules of :mod:`ep_ops.meta.fp8_sharding`. Imported on first use."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor

from ep_ops import _dtensor
from ep_ops.fp8 import _functions
from ep_ops.meta import checks, fp8_sharding
from ep_ops.meta.fp8_recipe import Cast


def quantize(x: Any, cast: Cast) -> Tensor:
    """Each rank's part of what one process would compute."""
    mesh, local = x.device_mesh, x.to_local().detach()
    shape = local.shape
    for mesh_dim, placement in enumerate(x.placements):
        pieces = 1
        for other_dim, other in enumerate(x.placements):
            pieces *= mesh.size(other_dim) if other == placement else 1
        dim = fp8_sharding.shared_block_dim(placement, x.shape, (cast.rows, cast.columns), pieces)
        if dim is not None and local.numel() > 0:
            # The largest magnitude on any rank joins the block as one more element, and so sets its scale.
            largest = local.abs().amax(dim, keepdim=True).double().nan_to_num(torch.inf, torch.inf)
            largest = collectives.wait_tensor(collectives.all_reduce(largest, "max", (mesh, mesh_dim)))
            local = torch.cat([local, largest.to(local.dtype)], dim)
    data, scale = _functions.quantize_parts(local, cast)
    data = data[..., : shape[-2], : shape[-1]].contiguous()
    return _dtensor._wrap(_functions.wrap(data, scale.contiguous(), cast, x.dtype), mesh, x.placements, tuple(x.shape))


def mm(a: Any, b: Any, out_dtype: torch.dtype) -> Tensor:
    if not isinstance(a, DTensor) or not isinstance(b, DTensor) or a.device_mesh != b.device_mesh:
        raise ValueError("a and b must both be DTensors on one mesh, or both be plain QuantizedTensors.")
    checks.tensor("a", a, "M, K")
    checks.tensor("b", b, "K, N")
    checks.size("b", b.shape[0], "rows", a.shape[1], "the width of a is")
    placements = [fp8_sharding.product(left, right) for left, right in zip(a.placements, b.placements, strict=True)]
    out = _functions.mm(a.to_local(), b.to_local(), out_dtype=out_dtype)
    return _dtensor._wrap(out, a.device_mesh, placements, (a.shape[0], b.shape[1]))
