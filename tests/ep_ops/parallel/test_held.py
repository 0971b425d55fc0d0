"""A move of experts leaves right what a user holds: state dicts, deep copies and optimizers."""

import copy
import gc

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.optim.swa_utils import AveragedModel
from torch.utils._pytree import tree_map_only

import ep_ops
from ep_ops.parallel import ExpertParallel, ExpertPlacement, place_experts, rebalance
from tests.ep_ops.parallel.test_balance import ADAMW, SHUFFLES, UNEVEN, D, Pair, saved
from tests.ep_ops.parallel.test_compositions import seeded, whole
from tests.support import wrappers
from tests.support.oracle import assert_near
from tests.support.ranks import run_ranks

FIRST, SECOND, IN_ORDER = map(ExpertPlacement, SHUFFLES)
INPUTS = torch.ones(4, D), torch.arange(4)[:, None], torch.ones(4, 1)


def values(held):
    return tree_map_only(torch.Tensor, lambda tensor: whole(tensor).double().tolist(), held)


def addresses(pair):
    state = [value for entries in pair.optimizer.state.values() for value in entries.values()]
    return [each.to_local().data_ptr() for each in (*pair.model.parameters(), *state) if isinstance(each, DTensor)]


def sharded(experts, mesh):
    return parallelize_module(experts, mesh, ExpertParallel())


def _state_dicts(mesh, fsdp=None):
    pair = Pair(SHUFFLES[0], mesh, fsdp=fsdp)
    for placement, given in ((FIRST, ()), (SECOND, ()), (IN_ORDER, ()), (FIRST, pair.optimizer)):
        pair.step()
        held = [pair.model.state_dict(), pair.optimizer.state_dict(), get_state_dict(pair.model, pair.optimizer)]
        want, places = values(held), addresses(pair)
        with torch.inference_mode(placement == FIRST):
            place_experts(pair.model, placement, given)
        assert values(held) == want
        assert addresses(pair) == places  # which a CUDA graph holds
    pair.step()


def _loaded_dicts(mesh):
    source, pair = Pair(SHUFFLES[0], mesh), Pair(SHUFFLES[0], mesh)
    source.step()
    held = copy.deepcopy([source.model.state_dict(), source.optimizer.state_dict()])
    pair.model.load_state_dict(held[0], assign=True)
    pair.optimizer = ADAMW(pair.model.parameters())
    pair.optimizer.load_state_dict(held[1])
    want = values(held)
    place_experts(pair.model, FIRST, pair.optimizer)
    assert values(held) == want
    assert_near(saved(pair.model, pair.optimizer), saved(source.model, source.optimizer))

    packed = seeded(ep_ops.nn.Experts, 4, 32, 32)
    ep_ops.quant.quantize_experts(packed, "int4")
    want, held = packed.w_in.dequantize(), sharded(packed, mesh).state_dict()
    place_experts(packed, FIRST)
    assert torch.equal(held["w_in"].full_tensor().dequantize(), want)


def _lost_writes(mesh, folder):
    pair = Pair(SHUFFLES[0], mesh)
    compiled = torch.compile(pair.model, backend="eager")
    dcp.save({name: 2 * value for name, value in pair.model.state_dict().items()}, checkpoint_id=folder)
    place_experts(pair.model, FIRST)
    want = compiled(*INPUTS)
    for write, use in (
        (lambda state: dcp.load(state, checkpoint_id=folder), lambda: pair.model(*INPUTS)),
        (lambda state: state["w_in"].mul_(2), lambda: compiled(*INPUTS)),
        (lambda state: torch._foreach_mul_(list(state.values()), 2), pair.model.state_dict),
    ):
        write(pair.model.state_dict())
        with pytest.raises(RuntimeError, match=r"entries are copies. Pass the dict to load_state_dict\(\)"):
            use()
        assert torch.equal(compiled(*INPUTS), want)

    state = pair.model.state_dict()
    dcp.load(state, checkpoint_id=folder)
    pair.model.load_state_dict(state)
    del state
    assert_near(whole(pair.model.state_dict()["w_in"]), 2 * pair.single.w_in)


def _state(rank, folder):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "ep"))
    _state_dicts(mesh["ep"])
    _state_dicts(mesh["ep"], mesh["dp"])
    _loaded_dicts(mesh["ep"])
    _lost_writes(mesh["ep"], folder)


@pytest.mark.versions
def test_a_state_dict_keeps_its_values_and_loses_no_write(tmp_path):
    run_ranks(2, _state, tmp_path)


def _averages(mesh):
    for placements, early in ((SHUFFLES, False), (UNEVEN, False), (SHUFFLES, True)):
        pair = Pair(placements[0], mesh)
        got, want = AveragedModel(pair.model), AveragedModel(pair.single)
        if early:  # copied before it is sharded, as FSDP needs
            pair.model = copy.deepcopy(pair.single)
            got = AveragedModel(pair.model)
            for experts in (pair.model, got.module):
                sharded(experts, mesh)
            pair.optimizer = ADAMW(pair.model.parameters())
        for slots in placements:
            place_experts(pair.model, ExpertPlacement(slots))
            pair.step()
            got.update_parameters(pair.model)
            want.update_parameters(pair.single)
            assert_near(
                {name: whole(value) for name, value in got.module.state_dict().items()}, dict(want.module.state_dict())
            )
        inputs = INPUTS[0], INPUTS[1] % 3, INPUTS[2]
        assert_near(got(*inputs), want(*inputs))


def _which_copies_move(rank, mesh):
    def placements(*layers):
        return [layer._layout.placement for layer in layers]

    teacher = sharded(ep_ops.nn.Experts(4, D, 6), mesh)
    student = copy.deepcopy(teacher)
    place_experts(student, FIRST)
    assert placements(teacher, student) == [FIRST, FIRST]
    student(INPUTS[0], torch.tensor([[3], [0], [3], [0]]), INPUTS[2])
    rebalance(nn.ModuleList([teacher, student]))
    assert placements(teacher) == placements(student) != [FIRST]
    third = copy.deepcopy(teacher)
    with pytest.raises(ValueError, match="several deep copies, of which some are to be placed differently"):
        place_experts(nn.ModuleList([teacher, student]), {"0": FIRST, "1": SECOND})
    assert placements(third) == placements(teacher) == placements(student)

    first = ep_ops.nn.Experts(4, D, 6)
    layers = nn.ModuleList(sharded(each, mesh) for each in [first, copy.deepcopy(first)])  # as many models are built
    place_experts(layers, {"0": FIRST})
    assert placements(*layers) == [FIRST, IN_ORDER]
    place_experts(layers[1], SECOND)
    assert placements(*layers) == [FIRST, SECOND]

    gc.freeze()  # the collection then takes no time
    extra = [copy.deepcopy(first)] if rank else []
    with pytest.raises(ValueError, match="different numbers of deep copies"):
        place_experts(layers, IN_ORDER)
    extra.append(extra)
    del extra  # now only garbage holds it
    place_experts(layers, IN_ORDER)

    outside = sharded(ep_ops.nn.Experts(4, D, 6), mesh)
    for tie in (
        lambda: setattr(outside, "w_in", first.w_in),
        lambda: outside.load_state_dict(first.state_dict(), assign=True),
    ):
        tie()
        with pytest.raises(ValueError, match="w_in of the layer is also another layer's"):
            place_experts(first, FIRST)


def _optimizers(mesh):
    pair = Pair(SHUFFLES[0], mesh)
    pair.optimizer, pair.single_optimizer = map(wrappers.Lookahead, (pair.optimizer, pair.single_optimizer))
    pair.step()
    place_experts(pair.model, FIRST)
    for optimizer in (pair.optimizer, pair.single_optimizer):  # outside a step, as timm's sync_lookahead does
        for parameter in wrappers.parameters(optimizer):
            wrappers.pull_back(parameter, optimizer.state[parameter]["slow"])
    pair.check()
    pair.optimizer.handles = [pair.optimizer.state[pair.model.w_in]["slow"]]
    with pytest.raises(ValueError, match=r"Lookahead\.handles holds a tensor"):
        place_experts(pair.model, SECOND, pair.optimizer)


def _copies(rank):
    mesh = init_device_mesh("cpu", (2,))
    _averages(mesh)
    _optimizers(mesh)
    _which_copies_move(rank, mesh)


@pytest.mark.versions
def test_deep_copies_and_optimizers_move_without_being_passed():
    run_ranks(2, _copies)
