"""``quantize_experts`` and ``prepare_qat``: pack a model's experts in place, or in each forward pass."""

from collections.abc import Iterable

from torch import nn

from ep_ops._weights.operand import QAT
from ep_ops.integrations.transformers import install
from ep_ops.lowering.torch_private.compat import is_under_fsdp
from ep_ops.nn import Experts
from ep_ops.quant._modules import reoriented, weight_names
from ep_ops.quant._quantize import checked_format, quantize


def quantize_experts(model: nn.Module, format: str, *, block: int | None = None, zero_point: bool = False) -> None:
    """:func:`quantize` the experts of ``model`` in place, one at a time, with ``format``, ``block`` and ``zero_point``.

    transformers' experts switch to ep_ops, and tied experts stay tied. It raises, and changes nothing, if a layer has
    an FP8 recipe, is under FSDP, is offloaded, has a width that the block does not divide, or shares a weight with
    another kind of module.
    """
    layers = _checked_layers(model, format, block, zero_point)
    owners: dict[int, list[tuple[nn.Module, str]]] = {}  # by the id of a weight, which layers may share
    for path, module in layers.items():
        _check_replaceable(path, module)
        for name in weight_names(module):
            owners.setdefault(id(getattr(module, name)), []).append((module, name))
    for path, parameter in model.named_parameters(remove_duplicate=False):
        holder, _, name = path.rpartition(".")
        if id(parameter) in owners and name not in weight_names(model.get_submodule(holder)):
            raise ValueError(
                f"{path} is tied to an expert weight, and only experts can use a packed one. Untie it first."
            )
    del parameter  # or the last plain weight would stay in memory while it is replaced
    _run_on_ep_ops(layers.values(), None)
    for same in owners.values():
        module, name = same[0]
        weight = reoriented(module, getattr(module, name).detach())
        packed = reoriented(module, quantize(weight, format, block=block, zero_point=zero_point))
        parameter = nn.Parameter(packed, requires_grad=False)
        for module, name in same:
            setattr(module, name, parameter)


def prepare_qat(model: nn.Module, format: str, *, block: int | None = None, zero_point: bool = False) -> None:
    """Make the experts of ``model`` multiply their packed values, for quantization-aware training.

    The weights stay as they are, and trainable. Each forward pass packs them as :func:`quantize` does with ``format``,
    ``block`` and ``zero_point``, and gradients pass straight through. :func:`quantize_experts` with the same arguments
    then leaves the outputs as they were. transformers' experts switch to ep_ops.
    """
    _run_on_ep_ops(_checked_layers(model, format, block, zero_point).values(), (format, block, bool(zero_point)))


def _checked_layers(model: nn.Module, format: str, block: int | None, zero_point: bool) -> dict[str, nn.Module]:
    """The experts of ``model`` by their paths, if all their weights can be packed so."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but it is a {type(model).__name__}. Use quantize for a tensor.")
    layers = {path: module for path, module in model.named_modules() if weight_names(module)}
    if not layers:
        raise ValueError("model has no ep_ops.nn.Experts, and no module of transformers' experts interface.")
    for path, module in layers.items():
        if getattr(module, "fp8", None) is not None:
            raise ValueError(
                f"{path or 'model'} has an FP8 recipe, but packed weights multiply plain activations. Set its fp8=None."
            )
        for name in weight_names(module):
            weight = reoriented(module, getattr(module, name))
            checked_format(f"{path}.{name}".lstrip("."), weight, format, block, zero_point)
    return {path or "model": module for path, module in layers.items()}


def _run_on_ep_ops(layers: Iterable[nn.Module], qat: QAT | None) -> None:
    for module in layers:
        vars(module)["_ep_ops_qat"] = qat
        if not isinstance(module, Experts):
            install()
            vars(module)["config"]._experts_implementation = "ep_ops"


def _check_replaceable(path: str, module: nn.Module) -> None:
    if is_under_fsdp(module):
        raise ValueError(f"FSDP manages {path}, so its weights cannot be replaced. Pack them before fully_shard.")
    if hasattr(module, "_hf_hook") and getattr(module._hf_hook, "offload", False):
        raise ValueError(f"{path} is offloaded, so its weights cannot be replaced. Load it on the CPU, and pack there.")
