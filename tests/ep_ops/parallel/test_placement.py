"""Placements as values: their rules, the solver, and the picture."""

import itertools
import json
import random
import statistics

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import ep_ops
from bench import balance, record_routing
from ep_ops.parallel import ExpertLoad, ExpertPlacement, _solver
from tests.support.oracle import assert_near, fused, make_case


@pytest.mark.parametrize("texts", [[0, 1, 2], [0], [1], [2]])
def test_a_real_models_busiest_rank_comes_down_on_text_that_the_fit_has_not_seen(texts):
    ids = record_routing.load()[texts]
    in_order, moved, replicated = (statistics.median(balance.imbalances(ids, slots)) for slots in (None, 4, 5))
    assert in_order > 1.5 and moved <= 1.15 and replicated <= 1.15


@hypothesis.settings(deadline=None, derandomize=True, database=None)
@hypothesis.given(st.lists(st.integers(0, 1000), min_size=1, max_size=20), st.integers(1, 6), st.integers(0, 4))
def test_any_load_gives_a_valid_placement(load, ranks, spare):
    slots = -(-len(load) // ranks) + spare
    placement = ExpertPlacement.balanced(load, ranks, slots)
    assert (placement.num_experts, placement.num_slots) == (len(load), ranks * slots)
    assert ExpertPlacement(json.loads(json.dumps(placement.slots))) == placement
    assert (placement.imbalance(load) - 1) * sum(load) / ranks <= max(load) + 1e-6
    ids = torch.arange(len(load)).repeat(ranks, 1)
    assert torch.equal(torch.tensor(placement.slots).flatten()[placement.assign(ids)], ids)


def test_the_solver_comes_close_to_the_best_packing():
    for load in (torch.rand(20, 8) ** 2).tolist():
        halves = [sum(half) for half in itertools.combinations(load, 4)]
        best = min(max(half, sum(load) - half) for half in halves) * 2 / sum(load)
        assert ExpertPlacement.balanced(load, 2).imbalance(load) <= 1.05 * best


@pytest.mark.parametrize("slots", [40, 42, 80])
@pytest.mark.parametrize("draw", [random.Random.random, lambda generator: generator.lognormvariate(0, 1)])
def test_thousands_of_experts_are_levelled_with_little_work(monkeypatch, slots, draw):
    generator, swaps, weighed = random.Random(0), _solver._swaps, []
    load = [draw(generator) for _ in range(2560)]
    monkeypatch.setattr(_solver, "_swaps", lambda *args: (weighed.append(swap) or swap for swap in swaps(*args)))
    assert ExpertPlacement.balanced(load, 64, slots).imbalance(load) < 1.0001
    assert len(weighed) < 6 * 64 * 40 * 40  # what six swaps cost if each weighs every pair of experts


def test_the_search_for_swaps_stops_at_its_budget(monkeypatch):
    generator, relieve, searched = random.Random(0), _solver._relieve_busiest, []
    load = [generator.random() for _ in range(2560)]
    monkeypatch.setattr(_solver, "_SEARCH", 0)
    monkeypatch.setattr(_solver, "_relieve_busiest", lambda *args: searched.append(relieve(*args)) or searched[-1])
    assert ExpertPlacement.balanced(load, 128).imbalance(load) < 1.001
    assert sum(searched) <= 17 * 128 and searched[-1] > 0


@hypothesis.settings(deadline=None, derandomize=True, database=None)
@hypothesis.given(st.lists(st.integers(0, 1000), min_size=6, max_size=24), st.integers(2, 6))
def test_no_swap_is_left_that_would_relieve_the_busiest_rank(load, ranks):
    load = load[: len(load) // ranks * ranks]
    held = [[load[expert] for expert in experts] for experts in ExpertPlacement.balanced(load, ranks).slots]
    busiest = max(held, key=sum)
    for other in held:
        assert not any(0 < given - taken < sum(busiest) - sum(other) for given in busiest for taken in other)


def test_replicas_share_an_expert_that_no_rank_could_carry():
    load = [90] + [1] * 7
    assert ExpertPlacement.balanced(load, 4).imbalance(load) > 3.7
    placement = ExpertPlacement.balanced(load, 4, 3)
    assert all(0 in experts for experts in placement.slots) and placement.imbalance(load) < 1.02
    assert (placement.assign(torch.zeros(12, 1, dtype=torch.uint8)) // 3).flatten().bincount().tolist() == [3] * 4


def test_a_slot_stays_empty_where_a_replica_would_do_harm():
    assert ExpertPlacement.balanced([8, 6, 2, 0], 2, 3).imbalance([8, 6, 2, 0]) == 1


def test_ranks_keep_what_they_already_hold():
    assert _solver.closest([[3, 4, 2], [0, 1, 5]], [[0, 1, 2], [3, 4, 5]]) == [[0, 1, 5], [3, 4, 2]]
    assert _solver.closest([[-1], [1], [0]], [[0], [-1], [1]]) == [[0], [-1], [1]]
    old = ExpertPlacement.in_order(2560, 64, 42).slots
    assert tuple(_solver.closest(old[::-1], old)) == old


def test_assigned_ids_serve_the_functions():
    case, placement = make_case(E=3), ExpertPlacement([[2, 0], [-1, 0], [1, 2]])
    slots = torch.tensor(placement.slots).flatten()

    def layer(ids, x, weights, w_in, w_out, activation):
        return fused(placement.assign(ids), x, weights, w_in[slots], w_out[slots], activation=activation)

    assert_near(case.run(layer), case.expected())
    for bad in (3, 6, -2):
        with pytest.raises(ValueError, match="neither -1 nor in"):
            ep_ops.make_plan(placement.assign(torch.tensor([[bad]])), placement.num_slots)


def test_the_picture():
    load = ExpertLoad(torch.tensor([[20, 10], [10, 0]]), ExpertPlacement([[0, 1], [0, 2]]))
    assert str(load).splitlines() == [
        "40 routes; the busiest rank has 1.50 times the mean",
        "  rank     routes / mean                                  experts",
        "     0         30   1.50  ##############################  0 1",
        "     1         10   0.50  ##########                      0 2",
        "expert     routes / mean                                  ranks",
        "     0         30   2.25  ##############################  0 1",
        "     1         10   0.75  ##########                      0",
        "     2          0   0.00                                  1",
    ]


def test_load_is_measured_without_ranks_too():
    model = torch.nn.Sequential(ep_ops.nn.MoE(8, 4, 5, 2))
    assert str(ep_ops.parallel.measure_load(model)["0.experts"]).startswith("0 routes")
    _, routing = model[0](torch.randn(7, 8), return_routing=True)
    load = ep_ops.parallel.measure_load(model)["0.experts"]
    assert torch.equal(load.by_expert, routing.topk_ids.flatten().bincount(minlength=5))
    with pytest.raises(ValueError, match="Apply ExpertParallel first"):
        ep_ops.parallel.rebalance(model)
    with pytest.raises(ValueError, match="a Linear, holds no"):
        ep_ops.parallel.measure_load(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ExpertPlacement([0, 1]), "a list of expert ids for each rank"),
        (lambda: ExpertPlacement([[0, 1], [2]]), r"\[2, 1\] slots"),
        (lambda: ExpertPlacement([[0, 0], [1, 2]]), r"slots\[0\] is \[0, 0\]"),
        (lambda: ExpertPlacement([[0, -2]]), r"slots\[0\] is \[0, -2\]"),
        (lambda: ExpertPlacement([[0, 1], [3, -1]]), "lacks expert 2"),
        (lambda: ExpertPlacement([[-1]]), "lacks expert 0"),
        (lambda: ExpertPlacement.in_order(5, 2, 2), "5 experts on 2 ranks need 3"),
        (lambda: ExpertPlacement.balanced([1, float("nan")], 2), r"load\[1\] is nan"),
        (lambda: ExpertPlacement.balanced([[1, 2]], 2), r"load must have shape \[E\]"),
        (lambda: ExpertPlacement.balanced([1, 2], 0), "ranks is 0"),
        (lambda: ExpertPlacement([[0]]).imbalance([1, 2]), "load has 2 experts"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
