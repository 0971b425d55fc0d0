"""However an optimizer is wrapped or copied, its state moves with its experts exactly once."""

import copy
import functools
import io
import pickle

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
        place_experts(pair.model, ExpertPlacement(SHUFFLES[0]), pair.optimizer)  # the manual's remedy
        same(saved(pair.model, pair.optimizer), want)
        pair.step()


@pytest.mark.versions
def test_a_wrapper_that_shares_the_state_saves_and_loads_it_in_logical_order():
    run_ranks(2, _shared_state)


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
