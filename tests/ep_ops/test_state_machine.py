"""Drawn sequences of what a training loop does to a layer leave it equal to a plain model in one process.

``STATE_MACHINE_EXAMPLES=1000`` draws that many sequences, where the default is a quick run.
"""

import contextlib
import os

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from ep_ops.fp8._cache import WeightCache
from ep_ops.parallel._optimizers import StateMoves
from tests.support import twins
from tests.support.driven import DrivenRanks
from tests.support.ranks import RankFailure

SETTINGS = hypothesis.settings(
    max_examples=int(os.environ.get("STATE_MACHINE_EXAMPLES", "20")),
    stateful_step_count=15,
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)


def one_of(*choices):
    return st.sampled_from(choices)


@st.composite
def placements(draw, experts, ranks, slots):
    """Any valid one: each expert has a slot, and each other slot is empty or holds a replica."""
    shuffled = draw(st.permutations([*range(experts), *[-1] * (ranks * slots - experts)]))
    table = [shuffled[rank * slots : (rank + 1) * slots] for rank in range(ranks)]
    for held in table:
        for slot in (slot for slot, expert in enumerate(held) if expert < 0):
            held[slot] = draw(one_of(*sorted(set(range(experts)) - set(held)), -1))
    return table


class Training(RuleBasedStateMachine):
    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks

    @initialize(
        data=st.data(),
        fp8=one_of("rowwise", None),
        optimizer=one_of(*twins.OPTIMIZERS),
        wrapper=one_of(*twins.WRAPPERS),
    )
    def build(self, data, fp8, optimizer, wrapper):
        sizes = [(4, None), (3, None), (4, 4), (3, 4)] if self.ranks.world == 1 else [(4, 2), (4, 3), (3, 2)]
        self.experts, self.slots = data.draw(one_of(*sizes), label="experts, and slots on each rank")
        self.fp8 = fp8
        self.ranks.make(twins.Twins, self.experts, self.slots, fp8, optimizer, wrapper)
        # Most sequences start with the things that can go stale: optimizer state, and an FP8 cache.
        if data.draw(one_of(True, True, False), label="step first"):
            self.step()
        if fp8 and data.draw(one_of(True, True, False), label="refresh first"):
            self.refresh_cache(False)

    @rule()
    def step(self):
        self.ranks.call("step")

    @rule()
    def accumulate(self):
        self.ranks.call("backward")

    @rule(mode=one_of(*twins.MODES), training=st.booleans())
    def forward(self, mode, training):
        self.ranks.call("forward", mode, training)

    @rule()
    def update_bias(self):
        self.ranks.call("update_bias")

    @rule(how=one_of("copy", "assign", "dcp"))
    def load(self, how):
        self.ranks.call("load", how)

    @rule(fresh=st.booleans())
    def load_optimizer(self, fresh):
        self.ranks.call("load_optimizer", fresh)

    @rule(data=st.data())
    def cast(self, data):
        self.ranks.call("cast", data.draw(one_of("float32", "bfloat16", *([] if self.fp8 else ["float64"]))))

    @precondition(lambda self: self.fp8)
    @rule(after_each_step=st.booleans())
    def refresh_cache(self, after_each_step):
        self.ranks.call("refresh_cache", after_each_step)

    @precondition(lambda self: self.slots)
    @rule(data=st.data(), passing=one_of("outer", "inner", "both", "neither"))
    def place_experts(self, data, passing):
        self.ranks.call("place", data.draw(placements(self.experts, self.ranks.world, self.slots)), passing)

    @precondition(lambda self: self.slots)
    @rule(passing=one_of("outer", "neither"))
    def rebalance(self, passing):
        self.ranks.call("place", None, passing)

    @rule(seed=one_of(None, 1, 2))
    def reset(self, seed):
        self.ranks.call("reset", seed)

    @invariant()
    def equals_the_plain_model(self):
        self.ranks.call("check")


def run(world, prepare=None, **settings):
    with contextlib.closing(DrivenRanks(world, prepare)) as ranks:
        run_machine(lambda: Training(ranks), settings=hypothesis.settings(SETTINGS, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2])
def test_any_sequence_follows_a_plain_model(world):
    run(world)


def _never_outdate_the_cache():
    WeightCache.get = lambda self, weight, recipe: self.copies


def _never_move_optimizer_state():
    StateMoves.plan = lambda self, clones, copy=False: []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "fault", "symptom"),
    [(1, _never_outdate_the_cache, "the output"), (2, _never_move_optimizer_state, "state")],
)
def test_the_machine_finds_a_planted_fault(world, fault, symptom):
    with pytest.raises(RankFailure, match=symptom):
        run(world, fault, max_examples=300, phases=[hypothesis.Phase.generate])
