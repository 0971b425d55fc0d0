"""Where a module of experts keeps its weights, whether it is ours or transformers'."""

from torch import Tensor, nn

from ep_ops.nn import Experts


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """The two weights of a module of experts, or nothing for another module."""
    if isinstance(module, Experts):
        return "w_in", "w_out"
    if all(name in vars(module) for name in ("config", "has_gate", "is_transposed")):
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return ()


def reoriented(module: nn.Module, weight: Tensor) -> Tensor:
    """Convert between ``[e, out, in]`` and the order in which ``module`` stores its weights, either way."""
    return weight.mT if getattr(module, "is_transposed", False) else weight
