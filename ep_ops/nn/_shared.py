"""The expert that every token goes through."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep_ops._experts import Function
from ep_ops._weights import writes
from ep_ops.lowering.torch_private.compat import is_under_fsdp
from ep_ops.meta.activation import Activation, apply
from ep_ops.nn._init import pre_activation_width
from ep_ops.nn._module import StatefulModule
from ep_ops.nn._tokens import local_replica


class SharedExpert(StatefulModule):
    """``w_in [2F, D]`` and ``w_out [D, F]``, as one of the routed experts; ``w_gate [1, D]`` scales its result."""

    w_gate: nn.Parameter | None
    b_in: nn.Parameter | None
    b_out: nn.Parameter | None

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        activation: Activation | Function,
        bias: bool,
        gate: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.dim, self.hidden_dim, self.activation = dim, hidden_dim, activation
        wide = pre_activation_width(activation, hidden_dim)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.w_in, self.w_out = parameter(wide, dim), parameter(dim, hidden_dim)
        self.register_parameter("b_in", parameter(wide) if bias else None)
        self.register_parameter("b_out", parameter(dim) if bias else None)
        self.register_parameter("w_gate", parameter(1, dim) if gate else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise as ``nn.Linear`` does."""
        for name, parameter in self.named_parameters(recurse=False):
            bound = max(self.hidden_dim if name.endswith("_out") else self.dim, 1) ** -0.5
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, over: tuple[str, ...] = ()) -> Tensor:
        """``[T, D] -> [T, D]``, for this rank's tokens. The process groups ``over`` hold the others."""

        def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            name = "A parameter of the shared expert"
            bias = None if bias is None else local_replica(name, bias, over)
            return writes.watch_dtensors(F.linear(rows, local_replica(name, weight, over), bias), weight)

        pre = linear(x, self.w_in, self.b_in)
        hidden = apply(self.activation, pre) if isinstance(self.activation, Activation) else self.activation(pre)
        y = linear(hidden, self.w_out, self.b_out)
        return y if self.w_gate is None else y * linear(x, self.w_gate).sigmoid()

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """Hides an activation that the routed experts' FSDP unit manages. The next unit would shard it again."""
        children = super().named_children()
        return ((name, child) for name, child in children if is_under_fsdp(self) or not is_under_fsdp(child))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, hidden_dim={self.hidden_dim}, gate={self.w_gate is not None}"
