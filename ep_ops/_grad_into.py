"""The buffers in which the weights' gradients accumulate: ``grad_into``, and a module's ``main_grad``."""

from typing import Any, NamedTuple

from torch import Tensor

from ep_ops._arguments import is_dtensor, needs_grad
from ep_ops._distributed.collectives import on_gradient
from ep_ops._ops.notes import note_buffer
from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.meta import checks
from ep_ops.meta.operands import Operand


class GradInto(NamedTuple):
    """By weight, this rank's part of its buffer. Backward adds ``scale`` times the gradient."""

    buffers: dict[str, Tensor]
    scale: float = 1.0

    def attached(self, name: str, weight: Operand) -> Operand:
        """``weight``, so that the GEMM which computes its gradient also adds it."""
        if name not in self.buffers:
            return weight
        return Operand(**{**weight._asdict(), "grad_into": self.buffers[name], "grad_scale": self.scale})

    def after_autograd(self, name: str, weight: Tensor) -> Tensor:
        """``weight``, for a gradient that ranks sum before it is added."""
        if name not in self.buffers:
            return weight
        note_buffer(self.buffers[name])
        return on_gradient(weight, _add, self.buffers[name], self.scale)


def checked(given: object, w_in: Tensor, w_out: Tensor, labels: tuple[str, str]) -> GradInto | None:
    """The buffers of those weights that will get a gradient. Errors call them by their ``labels``."""
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        raise TypeError(f"grad_into must be a pair of tensors, for w_in and w_out, but it is a {type(given).__name__}.")
    buffers = {}
    for name, weight, buffer, label in zip(("w_in", "w_out"), (w_in, w_out), given, labels, strict=True):
        checks.tensor(name, weight, "e, out, in")
        if buffer is None or not needs_grad(weight):
            continue
        if functorch.is_active() or compat.is_exporting():
            raise NotImplementedError(f"Neither torch.func nor torch.export can write to {label}. Leave it out.")
        if is_dtensor(buffer):
            if not is_dtensor(weight) or (buffer.device_mesh, buffer.placements) != (
                weight.device_mesh,
                weight.placements,
            ):
                raise ValueError(f"{label} is a DTensor placed as {buffer.placements}, but its weight is not.")
            buffer = buffer.to_local()
        checks.gradient_buffer(label, buffer, weight.to_local() if is_dtensor(weight) else weight)
        buffers[name] = buffer
    return GradInto(buffers) if buffers else None


def _add(grad: Any, buffer: Tensor, scale: float) -> None:
    buffer.add_(grad.to_local().detach(), alpha=scale)
