"""Chooses each token's experts."""

import math
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ep_ops._arguments import Group, autocast_dtype, is_dtensor, process_group
from ep_ops._ops.plan import checked_replay, count_once
from ep_ops._weights import writes
from ep_ops.lowering.torch_private.compat import is_exporting
from ep_ops.lowering.torch_private.versions import to_local
from ep_ops.meta import checks, sizes
from ep_ops.nn import _routing
from ep_ops.nn._module import StatefulModule
from ep_ops.nn._routing import TokenGroups
from ep_ops.nn._tokens import flat, local_part, local_replica, reshaped, without_padding


class Routing(NamedTuple):
    """A router's result.

    Attributes:
        topk_ids, topk_weights: ``[..., K]``, best first. They are -1 and 0 for a padding token, and for a route over
            its expert's capacity. The weights are at least fp32.
        aux_loss: ``balance_loss + z_loss``, each a scalar that includes its factor. Add it to your loss.
        chosen_ids: ``[..., K]``, the ids before the capacity applies. Record these for ``replay``.
        logits: ``[..., E]``, at least fp32. For a DTensor they are this rank's part, as a plain tensor.
    """

    topk_ids: Tensor
    topk_weights: Tensor
    aux_loss: Tensor
    balance_loss: Tensor
    z_loss: Tensor
    chosen_ids: Tensor
    logits: Tensor


class Router(StatefulModule):
    """Chooses ``top_k`` of ``num_experts`` from ``dim`` features, in at least fp32.

    Ties go to the lower id; NaN ranks last.

    Args:
        score: ``"softmax"`` or ``"sigmoid"``.
        renormalize: a token's weights sum to 1. The default is ``top_k > 1``, because a single weight would be a
            constant, through which the router cannot learn.
        scale: then multiplies them.
        logit_bias: adds a learnt ``bias``.
        selection_bias: adds an fp32 buffer to the scores for choosing only. Training then sums routes in
            ``counts [E]``.
        expert_groups, top_groups: a token chooses within its best groups of consecutive experts. Give both.
        group_score: ranks a group by ``"top2"``, its two best scores' sum, or ``"max"``.
        expert_capacity_factor: an expert takes ``ceil(factor * routes / E)`` of this rank's routes at most. The rest
            become -1, without renormalising.
        drop_by: ``"position"`` drops the last tokens; ``"score"`` the lowest scores, which is not causal.
        balance_loss: the factor of ``E * sum(route_fraction * mean_probability)``, which is 1 at even load.
        per_sequence: balance each sequence of ``x [..., S, D]`` separately.
        z_loss: the factor of the mean ``logsumexp(logits) ** 2``.
        group: data-parallel ranks whose tokens the losses cover. All make every call. A DTensor needs none.
        device, dtype: of the parameters.
    """

    bias: nn.Parameter | None
    selection_bias: Tensor | None
    counts: Tensor | None
    _replicas: tuple[str | None, int]  # the group's name and size: a process group cannot be copied or pickled
    # The bias stays fp32, because bf16 would round away a step of 0.001 from a bias of 0.5.
    _BUFFER_DTYPES: ClassVar = {"selection_bias": torch.float32, "counts": torch.int64}

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool | None = None,
        scale: float = 1.0,
        logit_bias: bool = False,
        selection_bias: bool = False,
        expert_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        expert_capacity_factor: float | None = None,
        drop_by: str = "position",
        balance_loss: float = 0.01,
        per_sequence: bool = False,
        z_loss: float = 0.0,
        group: Group | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.integer("dim", dim, 0, sizes.MAX_ROWS)
        checks.integer("num_experts", num_experts, 1, sizes.MAX_EXPERTS)
        checks.integer("top_k", top_k, 1, min(num_experts, sizes.MAX_TOP_K))
        self.dim, self.num_experts, self.top_k = dim, num_experts, top_k
        self.score = _one_of("score", score, "softmax", "sigmoid")
        self.renormalize = top_k > 1 if renormalize is None else renormalize
        self.scale = _factor("scale", scale, positive=True)
        self.group_score = _one_of("group_score", group_score, "top2", "max")
        self.expert_groups, self.top_groups = expert_groups, self._checked_top_groups(expert_groups, top_groups)
        if expert_capacity_factor is not None:
            _factor("expert_capacity_factor", expert_capacity_factor, positive=True)
        self.expert_capacity_factor = expert_capacity_factor
        self.drop_by = _one_of("drop_by", drop_by, "position", "score")
        if drop_by == "score" and expert_capacity_factor is None:
            raise ValueError("drop_by is 'score', but no route is dropped without expert_capacity_factor. Give both.")
        self.balance_loss, self.z_loss = _factor("balance_loss", balance_loss), _factor("z_loss", z_loss)
        self.per_sequence = per_sequence
        self._replicas = (None, 1) if group is None else (process_group(group).group_name, group.size())

        def vector(dtype: torch.dtype | None) -> Tensor:
            return torch.empty(num_experts, device=device, dtype=dtype)

        self.weight = nn.Parameter(torch.empty(num_experts, dim, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(vector(dtype)) if logit_bias else None)
        self.register_buffer("selection_bias", vector(torch.float32) if selection_bias else None)
        self.register_buffer("counts", vector(torch.int64) if selection_bias else None, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise as ``nn.Linear`` does, with zero biases and counts."""
        bound = max(self.dim, 1) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        self._repair_buffers()
        for vector in (self.bias, self.selection_bias, self.counts):
            if vector is not None:
                nn.init.zeros_(vector)

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, replay: Tensor | None = None, losses: bool = True
    ) -> Routing:
        """Returns the :class:`Routing` of ``x [..., D]``.

        Args:
            mask: ``[...]``, 0 for padding, which gets no route, counts towards nothing and may hold NaN.
            replay: ``[..., K]``, ids to use instead, or -1. Weights still come from this call's scores.
            losses: with False they are not computed, and are zero. All ranks of a ``group`` must agree on this.
        """
        if not isinstance(x, Tensor) or x.dim() == 0:
            raise TypeError(f"x must be a tensor of shape [..., {self.dim}], but it is {x!r}.")
        checks.float_dtype("x", x.dtype)
        checks.size("x", x.shape[-1], "features", self.dim, "the router's dim is")
        if self.per_sequence and x.dim() == 1:
            raise ValueError("per_sequence needs x of shape [..., S, D], but x has one dimension.")
        if not is_dtensor(x):
            return self._route(x, x, mask, replay, TokenGroups(*self._replicas), losses)
        from ep_ops._distributed import dtensor

        over = dtensor.token_groups(x)
        shards = [placement for placement in x.placements if not placement.is_replicate()]
        sequence = tuple(name for name, shard in zip(over, shards, strict=True) if shard.is_shard(x.dim() - 2))
        batch = tuple(name for name in over if name not in sequence)
        routing = self._route(x, to_local(x), mask, replay, TokenGroups(*self._replicas, sequence, batch), losses)
        writes.watch_dtensors(routing.logits, x)
        # The logits stay plain: torch cannot compile a DTensor result that wants a gradient and then gets none.
        per_token = ("topk_ids", "topk_weights", "chosen_ids")
        placed = {name: dtensor.like_tokens(getattr(routing, name), x) for name in per_token}
        return Routing(**{**routing._asdict(), **placed})

    @torch.no_grad()
    def update_bias(self, rate: float = 1e-3, *, group: Group | None = None) -> None:
        """Move each ``selection_bias`` by ``rate`` towards even load, and zero ``counts``.

        Call it after the optimizer's step. Raises without that buffer. ``group`` is as in
        :func:`ep_ops.parallel.measure_load`.
        """
        if self.selection_bias is None or self.counts is None:
            raise ValueError("This router has no selection bias to update. Make it with selection_bias=True.")
        _factor("rate", rate)
        self._repair_buffers()
        if self.selection_bias.is_meta and not self.counts.is_meta:
            raise RuntimeError("selection_bias is on the meta device, so it cannot move. Do not offload buffers.")
        if group is not None or (dist.is_available() and dist.is_initialized()):
            dist.all_reduce(self.counts, group=None if group is None else process_group(group))
        self.selection_bias.add_((self.counts.sum() - self.counts * self.num_experts).sign(), alpha=rate)
        self.counts.zero_()

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_experts={self.num_experts}, top_k={self.top_k}, score={self.score!r}"

    def _route(
        self, x: Tensor, local: Tensor, mask: Tensor | None, replay: Tensor | None, groups: TokenGroups, losses: bool
    ) -> Routing:
        """Route ``local``, which is this rank's part of ``x``."""
        leading, tokens = local.shape[:-1], math.prod(local.shape[:-1])
        mask = None if mask is None else local_part("mask", mask, x).reshape(tokens).bool()
        logits = self._logits(without_padding(flat(local), mask), groups)
        if self.counts is not None and self.counts.device != logits.device and not is_exporting():
            self._repair_buffers(logits.device)
        counts, selection_bias = self.counts, self.selection_bias
        # Logarithms of the scores, up to a constant for each token: renormalising these cannot divide 0 by 0.
        log_scores = logits if self.score == "softmax" else F.logsigmoid(logits)

        if replay is None:
            # Where only the order matters, logits are better keys than scores, which underflow and saturate.
            by_order = selection_bias is None and self.top_groups == self.expert_groups
            keys = logits if by_order else self._scores(logits.detach())
            keys = keys if selection_bias is None else keys + selection_bias
            chosen = _routing.choose(keys, self.top_k, self.expert_groups, self.top_groups, self.group_score)
        else:
            replay = local_part("replay", replay, x, self.top_k).reshape(tokens, self.top_k)
            chosen = checked_replay(replay, self.num_experts)
        index = chosen if replay is None else chosen.clamp(min=0)
        if mask is not None:
            chosen = torch.where(mask[:, None], chosen, -1)

        if self.renormalize:
            picked = log_scores.gather(1, index)
            picked = picked if replay is None else picked.masked_fill(chosen < 0, torch.finfo(picked.dtype).min)
            weights = picked.softmax(1)
        else:
            weights = self._scores(logits).gather(1, index)
        weights = weights if self.scale == 1.0 else weights * self.scale
        ids = chosen
        if self.expert_capacity_factor is not None:
            priority = self._scores(logits.detach()).gather(1, index) if self.drop_by == "score" else None
            over = _routing.over_capacity(chosen, priority, self.num_experts, self.expert_capacity_factor)
            ids = chosen.masked_fill(over, -1)
        if mask is not None or replay is not None or self.expert_capacity_factor is not None:
            weights = weights.masked_fill(ids < 0, 0)
        if counts is not None and self.training and not is_exporting():
            count_once(counts, _routing.count_routes(chosen.view(1, tokens * self.top_k), self.num_experts)[0])

        if len(leading) != 1:
            ids, weights, chosen, logits, log_scores = (
                reshaped(value, (*leading, value.shape[1])) for value in (ids, weights, chosen, logits, log_scores)
            )
        if not losses:
            zero = logits.new_zeros(())
            return Routing(ids, weights, zero, zero, zero, chosen, logits)
        balance, z = self._losses(logits, log_scores, chosen, mask, groups)
        return Routing(ids, weights, balance + z, balance, z, chosen, logits)

    def _logits(self, x: Tensor, groups: TokenGroups) -> Tensor:
        dtype, over = torch.promote_types(x.dtype, torch.float32), groups.sequence + groups.batch
        stored, bias = self.weight, self.bias
        operands = [x, local_replica("The router's weight", stored, over)]
        operands += [] if bias is None else [local_replica("The router's bias", bias, over)]
        operands = [each if each.dtype == dtype else each.to(dtype) for each in operands]
        if autocast_dtype(x) is None:
            return writes.watch_dtensors(F.linear(*operands), stored)
        with torch.autocast(x.device.type, enabled=False):
            return writes.watch_dtensors(F.linear(*operands), stored)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()

    def _losses(
        self, logits: Tensor, log_scores: Tensor, chosen: Tensor, mask: Tensor | None, groups: TokenGroups
    ) -> tuple[Tensor, Tensor]:
        real = logits.new_ones(logits.shape[:-1]) if mask is None else mask.view(logits.shape[:-1]).to(logits.dtype)
        balance, z = logits.new_zeros(()), logits.new_zeros(())
        if self.balance_loss:
            probabilities = log_scores.softmax(-1)
            balance = self.balance_loss * _routing.balance_loss(probabilities, chosen, real, self.per_sequence, groups)
        if self.z_loss:
            z = self.z_loss * _routing.z_loss(logits, real, groups)
        return balance, z

    def _checked_top_groups(self, groups: int, top_groups: int | None) -> int:
        checks.integer("expert_groups", groups, 1, self.num_experts)
        if self.num_experts % groups != 0:
            raise ValueError(f"expert_groups is {groups}, which does not divide num_experts={self.num_experts}.")
        if top_groups is None and groups > 1:
            raise ValueError(f"expert_groups={groups} needs top_groups, the number of groups that a token may use.")
        top_groups, size = 1 if top_groups is None else top_groups, self.num_experts // groups
        checks.integer("top_groups", top_groups, 1, groups)
        if top_groups * size < self.top_k:
            raise ValueError(f"top_k is {self.top_k}, but top_groups={top_groups} leaves {top_groups * size} experts.")
        if size == 1 and top_groups < groups and self.group_score == "top2":
            raise ValueError("group_score='top2' needs two experts in a group, but there is one. Use 'max'.")
        return top_groups


def _one_of(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {choices}.")
    return value


def _factor(name: str, value: float, *, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, but it is {value!r}.")
    if not 0 <= value < math.inf or (positive and value == 0):
        raise ValueError(f"{name} is {value}; it must be finite and {'positive' if positive else 'at least 0'}.")
    return value
