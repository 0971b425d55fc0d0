"""The router on one rank, against a per-token loop in fp64."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ep_ops
from ep_ops.nn import MoE, Router
from tests.support.oracle import GPT_OSS, activate, assert_near, per_token

D, E, K = 10, 8, 3
GROUPED = {"score": "sigmoid", "selection_bias": True, "expert_groups": 4, "top_groups": 2, "scale": 2.5}
VARIANTS = [
    {},
    {"renormalize": False, "logit_bias": True, "z_loss": 0.1},
    {"score": "sigmoid", "renormalize": False, "per_sequence": True},
    {"expert_groups": 2, "top_groups": 1, "group_score": "max", "expert_capacity_factor": 0.9},
    {"selection_bias": True, "expert_capacity_factor": 0.7, "drop_by": "score"},
    {**GROUPED, "per_sequence": True, "z_loss": 0.1, "balance_loss": 0.5},
]


def make_router(**options):
    router = Router(D, E, K, **options)
    for vector in (router.bias, router.selection_bias):
        if vector is not None:
            vector.detach().normal_(std=0.1)
    return router


def by_loop(router, x, mask):
    """``(ids, weights, aux_loss)`` of an fp64 ``router`` for ``x [B, S, D]``."""
    size, routes, sequences, squares = E // router.expert_groups, [], {}, []
    ids, weights = torch.full((*mask.shape, K), -1), x.new_zeros(*mask.shape, K)
    for b, s in mask.nonzero().tolist():
        logits = router.weight @ x[b, s] + (0 if router.bias is None else router.bias)
        scores = logits.softmax(0) if router.score == "softmax" else logits.sigmoid()
        keys = (scores + (0 if router.selection_bias is None else router.selection_bias)).tolist()
        top = 1 if router.group_score == "max" else 2
        merit = [sum(sorted(keys[start : start + size])[-top:]) for start in range(0, E, size)]
        groups = sorted(range(len(merit)), key=lambda g: -merit[g])[: router.top_groups]
        chosen = sorted((e for e in range(E) if e // size in groups), key=lambda e: -keys[e])[:K]
        ids[b, s] = torch.tensor(chosen)
        weights[b, s] = router.scale * scores[chosen] / (scores[chosen].sum() if router.renormalize else 1)
        routes += [(scores[e].item(), b, s, slot) for slot, e in enumerate(chosen)]
        sequences.setdefault(b if router.per_sequence else 0, []).append((scores / scores.sum(), chosen))
        squares.append(logits.exp().sum().log() ** 2)
    balance = [
        E * sum(shares[e] for shares, _ in tokens for _, chosen in tokens for e in chosen) / (K * len(tokens) ** 2)
        for tokens in sequences.values()
    ]
    if router.expert_capacity_factor:
        room = [math.ceil(router.expert_capacity_factor * len(routes) / E)] * E
        for _, *route in sorted(routes, reverse=True) if router.drop_by == "score" else routes:
            room[ids[tuple(route)]] -= 1
            if room[ids[tuple(route)]] < 0:
                ids[tuple(route)], weights[tuple(route)] = -1, 0
        assert min(room) < 0
    return ids, weights, router.balance_loss * sum(balance) / len(balance) + router.z_loss * sum(squares) / len(squares)


def with_gradients(router, x, weights, loss):
    objective = (weights * torch.arange(weights.numel()).view(weights.shape).cos()).sum() + 10 * loss
    grads = torch.autograd.grad(objective, [x, *router.parameters()])
    return {"weights": weights, "loss": loss, **dict(enumerate(grads))}


def padded_batch():
    """Three sequences of lengths 7, 0 and 4, whose padding is NaN."""
    mask = torch.arange(7) < torch.tensor([[7], [0], [4]])
    return torch.randn(3, 7, D).masked_fill(~mask[..., None], torch.nan).requires_grad_(), mask


def check_against_loop(router, run, x, mask):
    wide, wide_x = copy.deepcopy(router).double(), x.detach().double().requires_grad_()
    ids, weights, loss = by_loop(wide, wide_x, torch.ones(x.shape[:2], dtype=torch.bool) if mask is None else mask)
    routing = run(x, mask=mask)
    assert torch.equal(routing.topk_ids, ids)
    assert routing.aux_loss == routing.balance_loss + routing.z_loss
    got = with_gradients(router, x, routing.topk_weights, routing.aux_loss)
    assert_near(got, with_gradients(wide, wide_x, weights, loss))


@pytest.mark.parametrize("options", VARIANTS)
def test_choices_weights_losses_and_gradients(options):
    router = make_router(**options)
    check_against_loop(router, router, torch.randn(3, 7, D, requires_grad=True), None)
    check_against_loop(router, router, *padded_batch())


def test_every_option_compiles_whole_and_reads_nothing_on_the_host():
    router = make_router(**VARIANTS[-1], expert_capacity_factor=0.7, drop_by="score", logit_bias=True)
    compiled = torch.compile(router, fullgraph=True, dynamic=True, backend="aot_eager")
    check_against_loop(router, compiled, *padded_batch())
    with torch.compiler.set_stance("fail_on_recompile"):
        check_against_loop(router, compiled, torch.randn(5, 6, D, requires_grad=True), torch.rand(5, 6) < 0.8)
    x, mask = padded_batch()
    ep_ops.testing.assert_no_host_read(lambda x, mask: router(x, mask=mask)[:3], x, mask)


@pytest.mark.parametrize("shape", [(D,), (0, D), (2, 0, D), (0, 3, D), (2, 1, 3, D)])
@pytest.mark.parametrize("options", VARIANTS[3:])
def test_any_leading_dimensions(shape, options):
    moe = MoE(D, 6, E, K, shared_hidden_dim=4, **options | ({"per_sequence": False} if len(shape) == 1 else {}))
    y, routing = moe(torch.randn(shape), return_routing=True)
    (y.sum() + routing.aux_loss).backward()
    assert y.shape == shape and routing.topk_ids.shape == (*shape[:-1], K)
    assert routing.aux_loss.isfinite() and moe.router.weight.grad.isfinite().all()


@pytest.mark.parametrize("options", VARIANTS)
def test_scores_that_are_not_finite_give_distinct_valid_ids(options):
    router, x = make_router(**options), torch.randn(1, 5, D)
    x[0, :3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    routing = router(x)
    for ids in routing.chosen_ids[0].tolist():
        assert len(set(ids)) == K and set(ids) <= set(range(E))
        assert len({e * router.expert_groups // E for e in ids}) <= router.top_groups
    assert routing.topk_weights[0, 3:].isfinite().all()
    assert routing.aux_loss.isnan()  # the fault stays visible


def test_scores_that_underflow_or_saturate_keep_their_order_and_weights():
    for score, logits in (("softmax", [-300, -200, 0, -250]), ("sigmoid", [40, 50, 60, 30]), ("sigmoid", [-200] * 4)):
        router = Router(1, 4, 2, score=score)
        router.weight.detach()[:, 0] = torch.tensor(logits)
        routing = router(torch.ones(1))
        assert routing.topk_ids.tolist() == ([0, 1] if logits[0] == logits[1] else [2, 1])
        assert routing.topk_weights.sum() == 1


def test_routing_is_fp32_under_autocast_and_in_a_bf16_model():
    router, x = make_router(**GROUPED), torch.randn(50, D).bfloat16()
    bias = router.selection_bias.clone()
    router.bfloat16()
    assert torch.equal(router.selection_bias, bias)
    with torch.autocast("cpu"):
        got = router(x)
    torch.testing.assert_close(got, router.float()(x.float()), rtol=0, atol=0)


def test_replay_takes_the_ids_and_this_calls_scores():
    router, x = make_router(**GROUPED, expert_capacity_factor=1.0), torch.randn(9, D)
    first = router(x)
    torch.testing.assert_close(router(x, replay=first.chosen_ids.to(torch.uint8)), first)

    router = make_router()
    replay = torch.tensor([[7, 0, 3], [2, -1, 2], [-1, -1, -1]])
    routing = router(x[:3], replay=replay)
    scores = (x[:3] @ router.weight.T).softmax(1).gather(1, replay % E) * (replay >= 0)
    want = scores / scores.sum(1, keepdim=True).clamp(min=1e-9)
    assert torch.equal(routing.topk_ids, replay)
    assert_near(routing.topk_weights, want)
    assert_near(*[torch.autograd.grad(w[:, 0].sum(), router.weight)[0] for w in (routing.topk_weights, want)])


def test_the_bias_update_evens_out_the_load_and_counts_training_tokens_only():
    router = Router(D, E, 2, score="sigmoid", selection_bias=True, balance_loss=0)
    x, peaks = torch.randn(400, D) + 1, []
    for step in range(60):
        load = router(x).topk_ids.flatten().bincount(minlength=E)
        router.eval()(x[:50])
        router.train()(x, mask=torch.zeros(400, dtype=torch.int64))
        assert torch.equal(router.counts, load)
        router.update_bias(0.01)
        assert step > 0 or torch.equal(router.selection_bias, 0.01 * (100 - load).sign())
        peaks.append(load.max() / 100)
    assert peaks[0] > 2 and peaks[-1] < 1.25
    assert set(router.state_dict()) == {"weight", "selection_bias"}


def test_a_router_made_on_meta_starts_clean_and_pickles():
    router = Router(D, E, K, selection_bias=True, device="meta")
    assert router(torch.empty(4, D, device="meta")).topk_ids.shape == (4, K)
    router = pickle.loads(pickle.dumps(router.to_empty(device="cpu")))
    assert not router.counts.any() and not router.selection_bias.any()


def save_nothing():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE)


@pytest.mark.long
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.versions)])
def test_tied_scores_under_a_checkpoint_keep_the_forward_routing(compiled):
    moe = MoE(D, 6, E, K, selection_bias=True)
    moe.router.weight.detach()[1:] = moe.router.weight[1]  # seven experts tie for every token
    x = torch.randn(12, D, requires_grad=True)

    def step(x):
        y, routing = checkpoint(moe, x, return_routing=True, use_reentrant=False)
        return y.square().sum() + routing.aux_loss, routing.topk_ids

    loss, ids = (torch.compile(step, fullgraph=True) if compiled else step)(x)
    got = torch.autograd.grad(loss, [x, *moe.parameters()])
    assert {tuple(row) for row in ids.tolist()} == {(0, 1, 2), (1, 2, 3)}
    assert moe.router.counts.sum() == moe.experts.recv_counts.sum() == 12 * K
    y, routing = moe(x, replay=ids, return_routing=True)
    want = torch.autograd.grad(y.square().sum() + routing.aux_loss, [x, *moe.parameters()])
    assert_near(dict(enumerate(got)), dict(enumerate(want)))


@pytest.mark.versions
@pytest.mark.parametrize("options", [{}, {"context_fn": save_nothing}])
def test_a_compiled_checkpoint_never_chooses_again(options):
    router = make_router(**GROUPED, expert_capacity_factor=1.0, drop_by="score")
    graphs = ep_ops.testing.capture(
        lambda x: checkpoint(router, x, use_reentrant=False, **options).topk_weights,
        torch.randn(5, D, requires_grad=True),
        stage="aot",
    )
    assert graphs.forward.count("ep_ops.stable_topk") == 3
    assert "log_sigmoid_forward" in graphs.backward and "ep_ops.stable_topk" not in graphs.backward


@pytest.mark.parametrize(
    ("activation", "bias", "gate"), [("swiglu", False, False), (GPT_OSS, True, True), ("relu2", False, True)]
)
def test_moe_adds_its_shared_expert_and_gives_padding_zeros(activation, bias, gate):
    moe = MoE(D, 6, E, K, activation=activation, bias=bias, shared_hidden_dim=5, shared_gate=gate, dtype=torch.float64)
    x, mask = padded_batch()
    x = x.double()
    ids, weights, _ = by_loop(moe.router, x, mask)
    want = per_token(ids[mask], x[mask], weights[mask], *moe.experts.parameters(), activation=activation)
    shared = moe.shared
    for row, token in enumerate(x[mask]):
        extra = shared.w_out @ activate(shared.w_in @ token + (shared.b_in if bias else 0), activation)
        want[row] += (extra + (shared.b_out if bias else 0)) * ((shared.w_gate @ token).sigmoid() if gate else 1)
    y = moe(x, mask=mask)
    assert not y[~mask].any()
    assert_near(*[with_gradients(moe, x, value, value.square().mean()) for value in (y[mask], want)])


def test_moe_passes_fp8_on():
    moe, x = MoE(32, 32, 4, 2, fp8="rowwise"), torch.randn(6, 32)
    before = moe(x)
    moe.refresh_fp8_cache()
    assert moe.experts._in_cache.fresh and torch.equal(moe(x), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "tanh"}, "score is 'tanh'; use one of"),
        ({"scale": 0}, "scale is 0; it must be finite and positive"),
        ({"z_loss": -1.0}, "z_loss is -1.0"),
        ({"balance_loss": None}, "balance_loss must be a number"),
        ({"expert_capacity_factor": math.nan}, "expert_capacity_factor is nan"),
        ({"drop_by": "chance"}, "drop_by is 'chance'"),
        ({"drop_by": "score"}, "no route is dropped without expert_capacity_factor"),
        ({"expert_groups": 3, "top_groups": 1}, "expert_groups is 3, which does not divide num_experts=8"),
        ({"expert_groups": 4}, "needs top_groups"),
        ({"expert_groups": 4, "top_groups": 1}, "top_k is 3, but top_groups=1 leaves 2 experts"),
        ({"expert_groups": 8, "top_groups": 4}, "needs two experts in a group"),
        ({"group": "world"}, "group must be a process group"),
        ({"shared_gate": True}, "needs a shared expert"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MoE(D, 6, E, K, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(4, 3)}, "x has 3 features"),
        ({"x": torch.zeros(4, D, dtype=torch.int64)}, "x has dtype torch.int64"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, r"mask has shape \(3,\), but x of shape \(4, 10\) needs \(4,\)"),
        ({"mask": torch.zeros(4)}, "mask has dtype torch.float32"),
        ({"replay": torch.zeros(4, 2, dtype=torch.int64)}, r"needs \(4, 3\)"),
        ({"replay": torch.zeros(4, K, dtype=torch.bool)}, "replay has dtype torch.bool"),
        ({"replay": torch.full((4, K), E)}, r"replay\[0, 0\] is 8"),
    ],
)
def test_bad_arguments_are_refused_and_count_nothing(arguments, message):
    router = Router(D, E, K, selection_bias=True)
    with pytest.raises(ValueError, match=message):
        router(**{"x": torch.zeros(4, D), **arguments})
    assert not router.counts.any()


def test_updating_a_bias_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="selection_bias=True"):
        Router(D, E, K).update_bias()


def test_a_layer_computes_its_losses_only_for_a_caller_or_a_hook_that_can_read_them():
    moe, x, seen = ep_ops.nn.MoE(8, 4, 4, 2, z_loss=0.1), torch.randn(2, 3, 8), []
    want, routing = moe(x, return_routing=True)
    with mock.patch.object(ep_ops.nn.Router, "_losses", side_effect=AssertionError):
        assert torch.equal(moe(x), want)
        without = moe.router(x, losses=False)
    assert without.aux_loss == 0 and torch.equal(without.topk_weights, routing.topk_weights)
    with moe.router.register_forward_hook(lambda _, inputs, result: seen.append(result)):
        moe(x)
    forward = moe.router.forward
    moe.router.forward = lambda *args, **options: seen.append(forward(*args, **options)) or seen[-1]
    moe(x)
    torch.testing.assert_close(seen, [routing, routing], rtol=0, atol=0)
