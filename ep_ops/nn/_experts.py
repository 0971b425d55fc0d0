"""The experts of one layer, as a module."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from ep_ops import _grad_into, _migrations
from ep_ops._arguments import is_dtensor
from ep_ops._distributed.planning import complete_plan
from ep_ops._experts import ActivationLike, Function, Parameters, Settings, resolve_activation
from ep_ops._grad_into import GradInto
from ep_ops._moe import run_layer
from ep_ops._ops.plan import count_once
from ep_ops._plan import Plan
from ep_ops._weights.fp8 import QuantizedTensor, frozen
from ep_ops._weights.operand import QAT, weight_operand
from ep_ops.fp8 import Recipe
from ep_ops.fp8._cache import WeightCache
from ep_ops.lowering.reference.casts import multiplied
from ep_ops.lowering.torch_private.compat import is_exporting, is_under_fsdp
from ep_ops.meta import checks, fp8_recipe, sizes
from ep_ops.meta.operands import FACTORS
from ep_ops.nn._init import init_experts_, pre_activation_width
from ep_ops.nn._layout import Layout
from ep_ops.nn._module import StatefulModule

_WEIGHTS_AND_BIASES = ("w_in", "w_out", "b_in", "b_out")
_FACTORS_OF = {"w_in": ("lora_a_in", "lora_b_in"), "w_out": ("lora_a_out", "lora_b_out")}


class Experts(StatefulModule):
    """:func:`ep_ops.fused_moe` as a module, with its ``activation``, ``fp8`` and ``recompute``.

    It holds ``w_in``, ``w_out`` and, with ``bias``, ``b_in`` and ``b_out``, in ``dtype`` on ``device``. E is
    ``num_experts``, D ``dim`` and F ``hidden_dim``. The buffers ``recv_counts`` and ``dropped`` sum each call's
    :class:`ep_ops.Plan`, recomputation aside, and are not in the ``state_dict``. :meth:`add_lora` adds one that is,
    ``lora_scale``.

    With ``main_grad``, backward adds the gradients of ``w_in`` and ``w_out`` to their attribute ``main_grad``, and
    leaves ``.grad`` alone. That is an fp32 tensor, which you zero between steps. You may put your own in its place.
    """

    recv_counts: Tensor
    dropped: Tensor
    b_in: nn.Parameter | None
    b_out: nn.Parameter | None
    lora_scale: Tensor
    _ep_ops_qat: QAT | None = None  # set by prepare_qat, as on another library's experts
    _BUFFER_DTYPES: ClassVar = {"recv_counts": torch.int64, "dropped": torch.int64, "lora_scale": torch.float64}

    def __init__(
        self,
        num_experts: int,
        dim: int,
        hidden_dim: int,
        *,
        activation: ActivationLike = "swiglu",
        bias: bool = False,
        fp8: str | Recipe | None = None,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        main_grad: bool = False,
    ) -> None:
        super().__init__()
        checks.integer("num_experts", num_experts, 1, sizes.MAX_EXPERTS)
        checks.integer("dim", dim, 0, sizes.MAX_ROWS)
        checks.integer("hidden_dim", hidden_dim, 0, sizes.MAX_ROWS)
        self.num_experts, self.dim, self.hidden_dim = num_experts, dim, hidden_dim
        self.activation, self.recompute = resolve_activation(activation), recompute
        self.fp8, self.main_grad = fp8_recipe.resolve(fp8), main_grad
        self._in_cache, self._out_cache = WeightCache(), WeightCache()
        self._layout = Layout()
        self._lora_scale: float | None = None  # the buffer's initial value, or None without LoRA
        wide = pre_activation_width(self.activation, hidden_dim)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.w_in, self.w_out = parameter(wide, dim), parameter(dim, hidden_dim)
        self.register_parameter("b_in", parameter(wide) if bias else None)
        self.register_parameter("b_out", parameter(dim) if bias else None)
        for name, shape in (("recv_counts", (num_experts, 1)), ("dropped", ())):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.int64, device=device), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise as ``nn.Linear`` does, alike under any sharding, and zero the counts."""
        for fan_in, weight, bias in ((self.dim, self.w_in, self.b_in), (self.hidden_dim, self.w_out, self.b_out)):
            for parameter in (weight, bias):
                if parameter is not None:
                    init_experts_(parameter, max(fan_in, 1) ** -0.5, self._layout.expert_of_slot())
        if self._lora_scale is not None:
            self._reset_factors()
        self.reset_counts()
        self._weights_changed()

    def add_lora(self, rank: int, alpha: float) -> None:
        """Freeze the parameters, and add :class:`ep_ops.LoRA` factors of ``rank``, named ``lora_a_in`` and so on.

        The buffer ``lora_scale`` holds ``alpha / rank``. Loading a ``state_dict`` replaces it, if that has a scale.
        Call this before ``fully_shard``.
        """
        checks.integer("rank", rank, 1, sizes.MAX_ROWS)
        if isinstance(alpha, bool) or not isinstance(alpha, (int, float)) or not math.isfinite(alpha):
            raise ValueError(f"alpha is {alpha!r}; it must be a finite number.")
        if self._lora_scale is not None:
            raise ValueError("These experts already have LoRA. Call merge_lora() first.")
        if is_under_fsdp(self):
            raise ValueError("FSDP would not manage parameters that come after it. Call add_lora before fully_shard.")
        factors = {}
        for name, (a, b) in _FACTORS_OF.items():
            weight = getattr(self, name)
            slots, out, width = weight.shape
            for factor, shape in ((a, (slots, rank, width)), (b, (slots, out, rank))):
                like = torch.empty(shape, dtype=weight.dtype, device="meta")
                factors[factor] = self._layout.placed(factor, like, weight)
        for parameter in self.parameters(recurse=False):
            parameter.requires_grad_(False)
            if self.main_grad:
                parameter.grad = vars(parameter)["main_grad"] = None
        for name, zeros in factors.items():
            self.register_parameter(name, nn.Parameter(zeros))
        self._lora_scale = alpha / rank
        self.register_buffer("lora_scale", torch.full((), alpha / rank, dtype=torch.float64, device=self.w_in.device))
        self._reset_factors()

    def _reset_factors(self) -> None:
        for a, b in _FACTORS_OF.values():
            first = getattr(self, a)
            init_experts_(first, max(first.shape[2], 1) ** -0.5, self._layout.expert_of_slot())
            nn.init.zeros_(getattr(self, b))

    def merge_lora(self) -> None:
        """Replace the weights by frozen, unquantized ones with the factors folded in. Raises under FSDP."""
        if self._lora_scale is None:
            raise ValueError("These experts have no LoRA to merge. Call add_lora first.")
        if is_under_fsdp(self):
            raise ValueError("FSDP manages these experts. Load their state_dict into a plain module, and merge that.")
        merged = {  # both before either is replaced, so that running out of memory changes nothing
            name: _merged_weight(name, getattr(self, name), getattr(self, a), getattr(self, b), float(self.lora_scale))
            for name, (a, b) in _FACTORS_OF.items()
        }
        for name, weight in merged.items():
            setattr(self, name, nn.Parameter(weight, requires_grad=False))
        for name in (*FACTORS, "lora_scale"):
            delattr(self, name)
        self._lora_scale = None
        self._weights_changed()

    def refresh_fp8_cache(self) -> None:
        """Quantize the weights once, for all passes until they change. Results are identical.

        It takes about 2 bytes a weight, or 2.25 in mxfp8. Raises without ``fp8``, under FSDP, or with F sharded.
        """
        recipe = fp8_recipe.resolve(self.fp8)
        if recipe is None:
            raise ValueError("refresh_fp8_cache() needs a recipe, but this module has fp8=None.")
        if is_under_fsdp(self):
            raise RuntimeError(
                "The FP8 cache does not work under fully_shard: it would hold on to the gathered weights that FSDP "
                "frees. Leave out refresh_fp8_cache(), and each forward pass quantizes them; or keep the experts out "
                "of FSDP."
            )
        self._in_cache.refresh("w_in", self.w_in, recipe)
        self._out_cache.refresh("w_out", self.w_out, recipe)

    def _weights_changed(self) -> None:
        """Bring the FP8 cache and ``main_grad`` up to date, if there are any."""
        self._in_cache.update("w_in", self.w_in)
        self._out_cache.update("w_out", self.w_out)
        self._make_main_grads()

    def _make_main_grads(self) -> None:
        for weight in (self.w_in, self.w_out) if self.main_grad and not is_under_fsdp(self) else ():
            buffer = getattr(weight, "main_grad", None)
            if buffer is not None and not buffer.is_meta and buffer.device != weight.device:
                vars(weight)["main_grad"] = buffer.to(weight.device)
            elif weight.requires_grad and (buffer is None or buffer.device != weight.device):
                vars(weight)["main_grad"] = torch.zeros_like(weight, dtype=torch.float32)

    @contextlib.contextmanager
    def _keeping_main_grads(self) -> Iterator[None]:
        """Around a conversion or a load, which may drop a weight's attributes, and converts its ``.grad`` in place."""
        kept = []
        for name in _FACTORS_OF if self.main_grad else ():
            weight = getattr(self, name)
            if (buffer := getattr(weight, "main_grad", None)) is not None:
                kept.append((name, buffer, is_grad := weight.grad is buffer))
                weight.grad = None if is_grad else weight.grad
        try:
            yield
        finally:
            for name, buffer, _ in kept:
                if is_dtensor(weight := getattr(self, name)) == is_dtensor(buffer):
                    vars(weight)["main_grad"] = buffer
            self._make_main_grads()
            for name, buffer, is_grad in kept:
                if is_grad and (weight := getattr(self, name)).requires_grad and weight.dtype == buffer.dtype:
                    weight.grad = weight.main_grad

    def _main_grads(self) -> GradInto | None:
        if is_under_fsdp(self):
            raise ValueError("FSDP reduces only .grad, so it would miss main_grad. Use its reduce_dtype instead.")
        buffers = getattr(self.w_in, "main_grad", None), getattr(self.w_out, "main_grad", None)
        if (buffers[0] is None and self.w_in.requires_grad) or (buffers[1] is None and self.w_out.requires_grad):
            raise ValueError("A weight of these experts has no main_grad. Give it zeros, and clear it with zero_().")
        return _grad_into.checked(buffers, self.w_in, self.w_out, ("w_in.main_grad", "w_out.main_grad"))

    def reset_counts(self) -> None:
        """Zero ``recv_counts`` and ``dropped``."""
        self._repair_buffers()
        self.recv_counts.zero_()
        self.dropped.zero_()

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        shared: Function | None = None,
        return_plan: bool = False,
    ) -> Tensor | tuple[Tensor, Plan]:
        """Returns ``y [T, D]`` for ``x [T, D]``, ``topk_ids [T, K]`` and ``topk_weights [T, K]``.

        ``shared`` is as in :func:`ep_ops.fused_moe`. ``return_plan`` gives ``(y, plan)``; with ``chunks``, all ranks
        must ask or none.
        """
        layout = self._layout
        plan = layout.make_plan(topk_ids, self.num_experts)
        names = _WEIGHTS_AND_BIASES if self._lora_scale is None else (*_WEIGHTS_AND_BIASES, *FACTORS)
        into = self._main_grads() if self.main_grad and torch.is_grad_enabled() and not is_exporting() else None
        given = Parameters(*[getattr(self, name) for name in names])
        parameters, into = layout.operands(given, into, plan)
        scale: Tensor | float = 1.0
        if (factor := parameters.lora_a_in) is not None:
            # A copy, because DDP writes to buffers before each forward pass, and backward keeps this tensor.
            scale = self.lora_scale.to(factor.device, torch.promote_types(factor.dtype, torch.float32), copy=True)
        recipe = fp8_recipe.resolve(self.fp8)
        cached = self._in_cache.get(given.w_in, recipe), self._out_cache.get(given.w_out, recipe)
        activation = resolve_activation(self.activation)
        settings = Settings(activation, recipe, self.recompute, scale, *cached, into, self._ep_ops_qat)
        try:
            with layout.replicated(self, plan):
                y, plans = run_layer(x, plan, topk_weights, parameters, settings, shared)
        except checks.BadId as error:
            raise layout.explained(error) from None
        if not is_exporting():
            if self.recv_counts.device != topk_ids.device:
                self._repair_buffers(topk_ids.device)
            for each in plans:
                count_once(self.recv_counts, each.recv_counts)
            if plans[0]._is_bounded:
                count_once(self.dropped, plans[0].dropped)
        layout.watch(y, x, topk_weights, *parameters)
        if not return_plan:
            return y
        return y, plans[0] if len(plans) == 1 else complete_plan(plan)

    def extra_repr(self) -> str:
        activation = getattr(self.activation, "name", self.activation)
        fp8 = "" if self.fp8 is None else f", fp8={getattr(self.fp8, 'name', self.fp8)!r}"
        return f"{self.num_experts}, dim={self.dim}, hidden_dim={self.hidden_dim}, activation={activation!r}{fp8}"

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _migrations.upgrade_experts(self)
        self._make_main_grads()

    def _initial_value(self, name: str) -> float:
        return self._lora_scale if name == "lora_scale" and self._lora_scale is not None else 0

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object, **named: object) -> None:
        _migrations.upgrade_state_dict(self, state_dict, prefix)
        with self._keeping_main_grads():
            super()._load_from_state_dict(state_dict, prefix, *args, **named)
        self._weights_changed()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._in_cache.clear()
        self._out_cache.clear()
        with self._keeping_main_grads():
            return super()._apply(fn, recurse)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def _merged_weight(name: str, weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """``weight + scale * b @ a``, unquantized. It is a new tensor, because another layer may share ``weight``."""
    local, a, b = (tensor.to_local() if is_dtensor(tensor) else tensor for tensor in (weight, a, b))
    if isinstance(local, QuantizedTensor):
        operand = frozen(local)
    else:
        _, operand, _ = weight_operand(name, local, "e, m, n", None)
    merged = torch.empty(local.shape, dtype=local.dtype, device=local.device)
    for expert in range(len(merged)):  # one at a time, because the sum is computed in a wider dtype
        wide = multiplied(operand, expert)
        merged[expert] = torch.addmm(wide, b[expert].to(wide), a[expert].to(wide), alpha=scale)
    if not is_dtensor(weight):
        return merged
    from ep_ops._distributed import dtensor

    return dtensor.wrap(merged, weight.device_mesh, weight.placements, weight.shape)
