"""However an optimizer is wrapped or copied, its state moves with its experts exactly once."""

import collections
import copy
import functools
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from ep_ops.parallel import ExpertPlacement, place_experts, rebalance
from tests.ep_ops.parallel.test_balance import ADAMW, SHUFFLES, UNEVEN, Pair, checkpoint_of, restored, saved
from tests.support import wrappers
from tests.support.ranks import run_ranks


def wrapped_pair(wrapper, slots, mesh):
    """A pair with both optimizers wrapped, and the inner optimizer of the sharded one."""
    pair = Pair(slots, mesh)
    inner = pair.optimizer
    pair.optimizer, pair.single_optimizer = wrapper(inner), wrapper(pair.single_optimizer)
    return pair, inner


def train_wrapped(wrapper, placements, mesh):
    pair, inner = wrapped_pair(wrapper, placements[0], mesh)
    outer = pair.optimizer
    pair.step()
    for turn, given in enumerate([outer, outer, inner, [outer, inner, outer], ()]):
        place_experts(pair.model, ExpertPlacement(placements[turn % len(placements)]), given)
        pair.step()
    pair.optimizer.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
    place_experts(pair.model, ExpertPlacement(placements[0]), outer)
    pair.step()
    return pair


def _wrapped(rank, wrapper):
    train_wrapped(wrapper, SHUFFLES, init_device_mesh("cpu", (2,)))


@pytest.mark.long
@pytest.mark.parametrize(
    "wrapper",
    [
        wrappers.ForwardingAll,
        wrappers.Proxy,
        wrappers.SlottedProxy,
        wrappers.Container,
        wrappers.Lookahead,
        pytest.param(wrappers.SharingLookahead, marks=pytest.mark.versions),
        wrappers.SeparateLookahead,
    ],
)
def test_a_wrapped_optimizer_trains_as_in_one_process(wrapper):
    run_ranks(2, _wrapped, wrapper)


def _shared_state(rank):
    mesh, same = init_device_mesh("cpu", (2,)), functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    for passed in (True, False):
        pair, inner = wrapped_pair(wrappers.SharingLookahead, SHUFFLES[0], mesh)
        pair.step()
        want = copy.deepcopy(saved(pair.model, pair.optimizer))
        place_experts(pair.model, ExpertPlacement(SHUFFLES[0]), inner if passed else ())
        same(saved(pair.model, pair.optimizer), want)
        same(saved(pair.model, copy.deepcopy(pair.optimizer)), want)

        for slots in (SHUFFLES[1], [[0, 1], [2, 3]]):  # a wrapper that nothing has seen loads the state
            state = copy.deepcopy(inner.state_dict())
            pair.optimizer = wrappers.SharingLookahead(inner)
            pair.optimizer.load_state_dict(state)
            same(saved(pair.model, inner), want)
            place_experts(pair.model, ExpertPlacement(slots), inner)
            same(saved(pair.model, pair.optimizer), want)

        place_experts(pair.model, ExpertPlacement(SHUFFLES[0]), inner)
        pair.optimizer = wrappers.SharingLookahead(inner)
        place_experts(pair.model, ExpertPlacement(SHUFFLES[0]), pair.optimizer)
        same(saved(pair.model, pair.optimizer), want)
        pair.step()


@pytest.mark.versions
def test_a_wrapper_that_shares_the_state_saves_and_loads_it_in_logical_order():
    run_ranks(2, _shared_state)


class WholeCopy(wrappers.SharingLookahead):
    def __getstate__(self):
        return super().__getstate__() | {"inner": self.inner}


def _unknown_wrappers(rank):
    mesh, same = init_device_mesh("cpu", (2,)), functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    pair, _ = wrapped_pair(wrappers.SharingLookahead, SHUFFLES[0], mesh)
    pair.step()
    state, want = copy.deepcopy(pair.optimizer.state_dict()), saved(pair.model, pair.optimizer)
    inner = ADAMW(pair.model.parameters())  # as after a restart: neither of the two has ever stepped
    pair.optimizer = wrappers.SharingLookahead(inner)
    pair.optimizer.load_state_dict(state)
    for slots in SHUFFLES[:2]:
        place_experts(pair.model, ExpertPlacement(slots), inner)
        live = inner.state[pair.model.w_in]["exp_avg"].full_tensor()  # it was passed, so it has caught up at once
        same(live, want["0.exp_avg"][pair.model._layout.expert_of_slot()])
        for optimizer in (inner, pair.optimizer):
            same(saved(pair.model, optimizer), want)
    pair.step()

    pair, _ = wrapped_pair(WholeCopy, SHUFFLES[0], mesh)
    place_experts(pair.model, ExpertPlacement(SHUFFLES[0]), pair.optimizer)
    pair.model, pair.optimizer = copy.deepcopy((pair.model, pair.optimizer))
    pair.step()
    assert pair.optimizer.state is pair.optimizer.inner.state


def test_wrappers_that_share_a_state_before_its_first_step():
    run_ranks(2, _unknown_wrappers)


def _never_seen(rank):
    mesh, same = init_device_mesh("cpu", (2,)), functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    stock = torch.optim.Optimizer.state_dict, torch.optim.Optimizer.load_state_dict
    pair = Pair(SHUFFLES[0], mesh)
    pair.step()
    place_experts(pair.model, pair.model._layout.placement, pair.optimizer)
    copy.deepcopy((pair.model, pair.optimizer))
    assert (torch.optim.Optimizer.state_dict, torch.optim.Optimizer.load_state_dict) == stock  # nothing has moved

    for placements in (SHUFFLES, UNEVEN):
        pair = Pair(placements[0], mesh)
        pair.step()
        want, sharers = saved(pair.model, pair.optimizer), (copy.copy, wrappers.SharingLookahead)
        early = [share(pair.optimizer) for share in sharers]
        place_experts(pair.model, ExpertPlacement(placements[0]))
        for optimizer in (*early, *(share(pair.optimizer) for share in sharers)):
            same(saved(pair.model, optimizer), want)
        slow = wrappers.SeparateLookahead(ADAMW(pair.model.parameters()))  # its state is made from moved weights
        with torch.inference_mode():
            state = slow.state_dict()
        same(state["state"][0]["slow"].full_tensor(), want["w_in"])

    # It catches up when it is saved. That leaves an earlier state_dict as it was, and the state fit for a step.
    pair = Pair(SHUFFLES[0], mesh)
    pair.step()
    pair.model, pair.optimizer = copy.deepcopy((pair.model, pair.optimizer))
    held = pair.optimizer.state_dict()["state"][0]
    want = held["exp_avg"].full_tensor()
    place_experts(pair.model, ExpertPlacement(SHUFFLES[0]))
    with torch.inference_mode():
        pair.optimizer.state_dict()
    pair.step()
    same(held["exp_avg"].full_tensor(), want)

    other = pair.single_optimizer
    other.load_state_dict(state_dict=other.state_dict())
    assert other.state.default_factory is dict and not other._optimizer_state_dict_post_hooks

    # A copy that is neither stepped nor passed lags behind its experts, which return to their original order.
    pair = Pair(SHUFFLES[0], mesh)
    pair.step()
    place_experts(pair.model, ExpertPlacement(SHUFFLES[0]))
    model, optimizer = copy.deepcopy((pair.model, pair.optimizer))
    place_experts(model, ExpertPlacement(SHUFFLES[2]))
    return pickle.dumps((model, optimizer)), saved(pair.model, pair.optimizer)


def _lagging_pickle(rank, results):
    init_device_mesh("cpu", (2,))
    pickled, want = results[rank]
    torch.testing.assert_close(saved(*pickle.loads(pickled)), want, rtol=0, atol=0)


@pytest.mark.versions
def test_an_optimizer_that_has_neither_stepped_nor_been_passed_saves_in_logical_order():
    run_ranks(2, _lagging_pickle, run_ranks(2, _never_seen))


def _left_alone(rank):
    pair = Pair(SHUFFLES[0], init_device_mesh("cpu", (2,)))
    pair.step()
    optimizer, attributes = pair.optimizer, set(vars(pair.optimizer))
    assert b"ep_ops.parallel" not in pickle.dumps(optimizer)
    with mock.patch.multiple("gc", get_objects=None, get_referrers=None, collect=None):
        place_experts(pair.model, ExpertPlacement(SHUFFLES[0]))
        pair.step()
    assert set(vars(optimizer)) == attributes and set(optimizer.state) == set(pair.model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    pair.step()
    del optimizer.step

    state = optimizer.state_dict()
    for each in (copy.copy(optimizer), optimizer):
        each.state = collections.defaultdict(dict, each.state)
        for use in (each.step, each.state_dict):
            with pytest.raises(ValueError, match="The state of AdamW was replaced after its experts had moved"):
                use()
    optimizer.load_state_dict(state)
    pair.step()
    for each in (optimizer, pair.single_optimizer):
        each.state = collections.defaultdict(dict)
    place_experts(pair.model, ExpertPlacement(SHUFFLES[1]))
    pair.step()

    plain = ADAMW(pair.model.parameters())
    plain.state = {}
    with pytest.raises(TypeError, match="The state of AdamW is a dict"):
        place_experts(pair.model, ExpertPlacement(SHUFFLES[0]), plain)


@pytest.mark.long
@pytest.mark.versions
def test_a_move_replaces_no_method_and_refuses_state_of_unknown_order():
    run_ranks(2, _left_alone)


def _master_weights(rank):
    for stepped in (True, False):
        pair = Pair(SHUFFLES[0], init_device_mesh("cpu", (2,)))
        stale = wrappers.MasterWeights(ADAMW, pair.model.parameters())
        if stepped:
            pair.backward()
            stale.step()
            wrappers.MasterWeights(ADAMW, pair.single.parameters()).step()
        for slots in SHUFFLES[:2]:
            place_experts(pair.model, ExpertPlacement(slots))
        with pytest.raises(ValueError, match="AdamW trains a copy of the experts' w_in from before they moved"):
            stale.inner.step()
        pair.optimizer = wrappers.MasterWeights(ADAMW, pair.model.parameters())  # the manual's remedy
        pair.backward()
        pair.optimizer.step()
        wrappers.MasterWeights(ADAMW, pair.single.parameters()).step()
        pair.backward()


def test_master_weights_that_were_not_passed_cannot_overwrite_a_move():
    run_ranks(2, _master_weights)


def _accelerate(rank, folder):
    from accelerate import Accelerator

    mesh, prepare = init_device_mesh("cpu", (2,)), Accelerator(cpu=True).prepare_optimizer
    pair = train_wrapped(prepare, UNEVEN, mesh)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (pair.optimizer, pair.single_optimizer)]
    for hot in (1, 2):
        with torch.no_grad():
            pair.model(torch.randn(500, 8), torch.full((500, 1), hot), torch.ones(500, 1))
        before = rebalance(pair.model, pair.optimizer)[""].placement
        assert pair.model._layout.placement != before
        pair.step()
        for scheduler in schedulers:
            scheduler.step()

    dcp.save(checkpoint_of(pair), checkpoint_id=folder)
    other, _ = wrapped_pair(prepare, UNEVEN[0], mesh)
    place_experts(other.model, ExpertPlacement(UNEVEN[1]), other.optimizer)
    torch.testing.assert_close(restored(other, folder), saved(pair.model, pair.optimizer), rtol=0, atol=0)
    other.single, other.single_optimizer = pair.single, pair.single_optimizer
    other.step()


def test_accelerates_optimizer_with_a_scheduler_and_a_checkpoint(tmp_path):
    run_ranks(2, _accelerate, tmp_path)


def _made_later(rank):
    pair = Pair(SHUFFLES[0], init_device_mesh("cpu", (2,)))
    for slots, passed in zip(SHUFFLES, (False, True), strict=False):
        place_experts(pair.model, ExpertPlacement(slots))
        pair.optimizer, pair.single_optimizer = (
            wrappers.SeparateLookahead(ADAMW(model.parameters())) for model in (pair.model, pair.single)
        )
        if passed:
            place_experts(pair.model, ExpertPlacement(SHUFFLES[0]), pair.optimizer)
        pair.step()


def test_state_that_is_made_from_moved_weights_is_not_moved_again():
    run_ranks(2, _made_later)


def _copied(rank):
    pair = Pair(SHUFFLES[0], init_device_mesh("cpu", (2,)))
    for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        for slots, given in zip(SHUFFLES, (True, False, False), strict=True):
            pair.step()
            place_experts(pair.model, ExpertPlacement(slots), pair.optimizer if given else ())
            want = saved(pair.model, pair.optimizer)
            torch.testing.assert_close(saved(pair.model, duplicate(pair.optimizer)), want, rtol=0, atol=0)
            pair.model, pair.optimizer = duplicate((pair.model, pair.optimizer))
            pair.check()
    pair.optimizer = copy.copy(pair.optimizer)
    place_experts(pair.model, ExpertPlacement(SHUFFLES[0]))
    pair.step()
    torch.save(pair.model, file := io.BytesIO())
    return file.getvalue(), pair.single


def _unpickled(rank, results):
    file, single = results[rank]
    pair = Pair(SHUFFLES[0], init_device_mesh("cpu", (2,)))
    pair.model, pair.single = torch.load(io.BytesIO(file), weights_only=False), copy.deepcopy(single)
    pair.optimizer, pair.single_optimizer = ADAMW(pair.model.parameters()), ADAMW(pair.single.parameters())
    pair.step()


def test_copies_and_pickles_know_where_their_state_is():
    run_ranks(2, _unpickled, run_ranks(2, _copied))


def _refused(rank):
    mesh = init_device_mesh("cpu", (2,))
    pair, placement = Pair(SHUFFLES[0], mesh), ExpertPlacement(SHUFFLES[0])
    masters = [p.detach().double().requires_grad_() for p in pair.model.parameters()]
    for optimizer, message in (
        (wrappers.ListLookahead(pair.optimizer), r"ListLookahead.slow holds a tensor of shape \(4, 12, 8\)"),
        (wrappers.Proxy(ADAMW(masters)), r"AdamW.param_groups holds a tensor of shape \(4, 12, 8\)"),
        (ADAMW(DTensor.to_local(master).detach() for master in masters), r"a tensor of shape \(2, 12, 8\)"),
        (pair.model, "wrappers that keep them in attributes, but one is a Experts"),
        ([None], "but one is a NoneType"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            place_experts(pair.model, placement, optimizer)
    assert pair.model._layout.is_logical
    unsharded = ADAMW(pair.single.parameters())  # experts of the same shape, outside the model
    place_experts(pair.model, pair.model._layout.placement, unsharded)
    other = Pair(SHUFFLES[0], mesh)  # as another pipeline stage's, which is no copy
    other.step()
    place_experts(pair.model, placement, [pair.optimizer, other.optimizer])
    pair.step()
    other.step()


def test_copies_of_the_weights_that_cannot_follow_are_refused():
    run_ranks(2, _refused)
