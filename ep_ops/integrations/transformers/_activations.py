"""Tells which :class:`Activation`, if any, an experts module computes.

A gate is known by the function that implements it, never by the attributes beside it: two classes with a ``limit``
clamp in different places. So a subclass's own gate, or a later release's new one, is called as it is.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from ep_ops.integrations._customized import has_hooks
from ep_ops.meta.activation import Activation

# The gated Activation's name, alpha and approximation. Types are matched exactly: a subclass may compute anything.
_SILU, _TANH_GELU = ("swiglu", 1.0, "none"), ("geglu", 1.0, "tanh")
_FUNCTIONS = (
    (activations.SiLUActivation, _SILU),
    (nn.SiLU, _SILU),
    (activations.QuickGELUActivation, ("swiglu", 1.702, "none")),
    (activations.GELUActivation, ("geglu", 1.0, "none")),
    (activations.GELUTanh, _TANH_GELU),
    (activations.NewGELUActivation, _TANH_GELU),
)


def known_activation(experts: Any) -> Activation | None:
    """The fusable form of the module's activation, or None."""
    if not experts.has_gate:
        return _ungated(experts.act_fn)
    gate = None if "_apply_gate" in experts.__dict__ else getattr(experts._apply_gate, "__func__", None)
    # functools.wraps gives a patch the name and the module of the function that it wraps.
    if gate is None or hasattr(gate, "__wrapped__") or not gate.__module__.startswith("transformers."):
        return None
    describe = _GATES.get(gate.__qualname__.removesuffix("._apply_gate"))
    return None if describe is None else describe(experts)


def _function(act_fn: object) -> tuple[str, float, str] | None:
    if act_fn is F.silu:
        return _SILU
    if not _is_unchanged(act_fn):
        return None
    for kind, function in _FUNCTIONS:
        if type(act_fn) is kind:
            return function
    return None


def _is_unchanged(act_fn: object) -> bool:
    """Whether calling the module runs its class's forward and nothing else."""
    return isinstance(act_fn, nn.Module) and "forward" not in act_fn.__dict__ and not has_hooks(act_fn)


def _is_fusable(limit: float | Tensor | None) -> bool:
    """A tensor may be learned, and the kernels take constants."""
    return limit is None or (not isinstance(limit, Tensor) and limit > 0)


def _ungated(act_fn: object) -> Activation | None:
    if type(act_fn) is activations.ReLUSquaredActivation and _is_unchanged(act_fn):
        return Activation("relu2")
    function = _function(act_fn)
    return Activation("gelu", approximate=function[2]) if function is not None and function[0] == "geglu" else None


def _gated(act_fn: object, limit: float | None = None) -> Activation | None:
    function = _function(act_fn)
    if function is None or not _is_fusable(limit):
        return None
    return Activation(function[0], alpha=function[1], limit=limit, approximate=function[2])


def _shifted(alpha: float | Tensor, limit: float | None, *, interleaved: bool = False) -> Activation | None:
    """GPT-OSS's gate: clamped, with a factor in the sigmoid and 1 added to ``up``."""
    if isinstance(alpha, Tensor) or not _is_fusable(limit):
        return None
    return Activation("swiglu", alpha=alpha, limit=limit, up_bias=1.0, interleaved=interleaved)


def _plain(experts: Any) -> Activation | None:
    return _gated(experts.act_fn)


def _plain_without_limit(experts: Any) -> Activation | None:
    """With a limit these clamp after the function, which no :class:`Activation` does."""
    return _gated(experts.act_fn) if experts.limit is None else None


def _clamped_swiglu(experts: Any) -> Activation | None:
    return _gated(F.silu, experts.swiglu_limit)


def _quantized(experts: Any) -> Activation | None:
    """One class stands in for every model's FP8 experts, and picks its gate by its attributes."""
    if experts.gate_softcap is not None:
        return None
    if experts.swiglu_alpha is not None:
        return _shifted(experts.swiglu_alpha, experts.limit)
    return _plain_without_limit(experts) if experts.limit_after_act else _gated(experts.act_fn, experts.limit)


_GATES: dict[str, Callable[[Any], Activation | None]] = {
    "_default_apply_gate": _plain,
    "BailingHybridExperts": _plain_without_limit,
    "BeamExperts": _plain,
    "DeepseekV4Experts": lambda experts: _gated(experts.act_fn, experts.limit),
    "FP8Experts": _quantized,
    "Glm5NextTextExperts": _clamped_swiglu,
    "GptOssExperts": lambda experts: _shifted(experts.alpha, experts.limit, interleaved=True),
    "HYV4Experts": _clamped_swiglu,
    "HYV4VLExperts": _clamped_swiglu,
    "MiniMaxM3VLExperts": lambda experts: _shifted(experts.swiglu_alpha, experts.swiglu_limit),
    "OpenAIPrivacyFilterExperts": lambda experts: _shifted(experts.alpha, experts.limit),
    "Step3p7Experts": _plain_without_limit,
}
