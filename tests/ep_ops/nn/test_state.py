"""Counters and the selection bias are right however a module is built, loaded, cast or moved, in any grad mode."""

import copy
import pickle

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops.parallel import ExpertParallel, ExpertPlacement, local_state_names, measure_load, place_experts
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("poisoned_memory")

E, D, T = 4, 8, 7
BIAS = torch.tensor([0.5, 0.75, -0.5, -1.0])  # exact in bf16, where a step of 0.001 on it is lost
X = torch.linspace(-1, 2, T * D).view(T, D)


def make(**options):
    torch.manual_seed(0)
    return ep_ops.nn.MoE(D, 4, E, 2, selection_bias=True, **options)


def weights(dtype=torch.float32):
    state = make().state_dict() | {"router.selection_bias": BIAS.clone()}
    return {name: value.to(dtype) for name, value in state.items()}


def loaded(moe, dtype=torch.float32, **options):
    moe.load_state_dict(weights(dtype), **options)
    return moe


def empty(**options):
    with pytest.importorskip("accelerate").init_empty_weights(**options):
        return make()


def set_tensors(moe, dtype=None):
    for name, value in weights().items():
        pytest.importorskip("accelerate.utils").set_module_tensor_to_device(moe, name, "cpu", value, dtype)
    return moe


def emptied_one_by_one(moe):
    for module in moe.modules():
        module.to_empty(device="cpu", recurse=False)
    return moe


def reset(moe):
    for module in moe.children():
        module.reset_parameters()
    moe.router.selection_bias += BIAS
    return moe


def used(moe):
    moe(X)
    return moe


def inferring(function, *args):
    with torch.inference_mode():
        return function(*args)


def assert_counts_and_balances(moe, call=None, ranks=1):
    _, routing = (moe if call is None else call)(X.to(moe.router.weight.dtype), return_routing=True)
    counts = routing.topk_ids.flatten().bincount(minlength=E)
    assert moe.router.counts.dtype == moe.experts.recv_counts.dtype == moe.experts.dropped.dtype == torch.int64
    assert torch.equal(moe.router.counts, counts) and moe.experts.dropped == 0
    assert torch.equal(measure_load(moe)["experts"].by_expert, ranks * counts)
    routing.aux_loss.backward()
    moe.router.update_bias(1e-3)
    assert torch.equal(moe.router.selection_bias, BIAS + 1e-3 * (2 * T / E - counts).sign())
    assert not moe.to("cpu").router.counts.any()


WAYS = {
    "meta, assign": lambda: loaded(make(device="meta"), assign=True),
    "meta, assign, to": lambda: loaded(make(device="meta"), assign=True).to("cpu"),
    "meta, assign bf16": lambda: loaded(make(device="meta"), torch.bfloat16, assign=True),
    "meta, type, to_empty": lambda: loaded(make(device="meta").type(torch.bfloat16).to_empty(device="cpu")),
    "meta, set_module_tensor": lambda: set_tensors(make(device="meta")),
    "meta, set_module_tensor, to": lambda: set_tensors(make(device="meta")).to("cpu"),
    "empty weights, to_empty, load": lambda: loaded(empty().to_empty(device="cpu")),
    "empty weights, to_empty, reset": lambda: reset(empty().to_empty(device="cpu")),
    "empty weights, set_module_tensor bf16": lambda: set_tensors(empty(), torch.bfloat16),
    "empty buffers, assign": lambda: loaded(empty(include_buffers=True), assign=True),
    "to_empty": lambda: loaded(make().to_empty(device="cpu")),
    "to_empty, recurse=False": lambda: loaded(emptied_one_by_one(make())),
    "used, to meta and back": lambda: loaded(used(make()).to("meta").to_empty(device="cpu")),
    "used, reset": lambda: reset(used(make())),
    "type": lambda: loaded(make()).type(torch.bfloat16),
    "half, double": lambda: loaded(make()).half().double(),
    "deepcopy": lambda: copy.deepcopy(loaded(make())),
    "pickle": lambda: pickle.loads(pickle.dumps(loaded(make()))),
    "built in inference mode": lambda: loaded(inferring(make), assign=True),
    "copied in inference mode": lambda: loaded(inferring(copy.deepcopy, make()), assign=True),
    "moved in inference mode": lambda: loaded(
        inferring(lambda moe: moe.to_empty(device="cpu"), make(device="meta")), assign=True
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_counts_start_at_zero_and_the_bias_moves(way):
    assert_counts_and_balances(WAYS[way]())


@pytest.mark.versions
def test_a_compiled_first_call_gives_the_counters_memory():
    moe = make(device="meta")
    for name, value in weights().items():  # as loaders do that bypass the module
        module, _, key = name.partition(".")
        owner = getattr(moe, module)
        table = owner._buffers if key == "selection_bias" else owner._parameters
        table[key] = value if key == "selection_bias" else torch.nn.Parameter(value)
    assert_counts_and_balances(moe, torch.compile(moe, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("include_buffers", [False, True])
def test_load_checkpoint_and_dispatch(tmp_path, include_buffers):
    torch.save(weights(), path := tmp_path / "weights.bin")
    moe = empty(include_buffers=include_buffers)
    load = pytest.importorskip("accelerate").load_checkpoint_and_dispatch
    assert_counts_and_balances(load(moe, str(path), device_map={"": "cpu"}, dtype=torch.bfloat16))


def test_an_offloaded_bias_refuses_to_update():
    router = make().router
    pytest.importorskip("accelerate").cpu_offload(router, torch.device("cpu"), offload_buffers=True)
    router(X)
    with pytest.raises(RuntimeError, match="selection_bias is on the meta device"):
        router.update_bias()


def test_counts_last_through_casts_loads_copies_and_grad_modes():
    moe = loaded(make())
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            ids = moe(X.repeat(43, 1), return_routing=True)[1].topk_ids
    want = 3 * ids.flatten().bincount(minlength=E)
    assert not torch.equal(want.bfloat16().long(), want)
    moe.router.selection_bias += 1e-3
    moe = copy.deepcopy(moe.type(torch.bfloat16).share_memory())
    assert torch.equal(moe.router.selection_bias, BIAS + 1e-3)
    loaded(moe, assign=True)
    assert torch.equal(moe.router.counts, want) and torch.equal(moe.experts.recv_counts[:, 0], want)


def test_a_module_from_inference_mode_runs_outside_it():
    moe = inferring(make)
    with torch.no_grad():
        moe(X)
    assert moe.router.counts.sum() == moe.experts.recv_counts.sum() == 2 * T


def _across_ranks(rank):
    torch.use_deterministic_algorithms(True)
    mesh = init_device_mesh("cpu", (2,))

    def shard(moe):
        return parallelize_module(moe, mesh, ExpertParallel())

    def assigned(moe):
        moe.load_state_dict(shard(loaded(make())).state_dict(), assign=True)
        return moe

    def copied(moe):
        moe.load_state_dict(shard(loaded(make())).state_dict())
        return moe

    with torch.device("meta"):
        on_meta = shard(make())
    for moe in (
        assigned(on_meta),
        assigned(inferring(shard, make())),
        assigned(inferring(copy.deepcopy, shard(make()))),
        copied(shard(make()).to_empty(device="cpu")),
        shard(loaded(make(device="meta"), assign=True)),
        shard(loaded(make())).type(torch.bfloat16),
    ):
        place_experts(moe, ExpertPlacement([[2, 1], [0, 3]]))
        assert_counts_and_balances(moe, ranks=2)

    moe = fully_shard(make(device="meta"), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    moe = reset(moe.to_empty(device="cpu"))
    moe(X).sum().backward()
    assert moe.router.counts.sum() == moe.experts.recv_counts.sum() == 2 * T
    moe.router.update_bias(1e-3)
    torch.testing.assert_close((moe.router.selection_bias - BIAS).abs(), torch.full((E,), 1e-3), atol=1e-6, rtol=0)

    plain, x = loaded(make()).router, X.view(1, T, D)
    routers = plain, fully_shard(copy.deepcopy(plain), mesh=mesh)
    for router in routers:  # a write to a view would take FSDP's hook out of the graph
        router(x).logits.mul_(2).sum().backward()
    torch.testing.assert_close(routers[1].weight.grad.full_tensor(), plain.weight.grad)

    moe = make()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(moe, local_state_names(moe))
    model = DistributedDataParallel(moe)
    for _ in range(2):
        model(X[: 1 + rank]).sum().backward()
    assert measure_load(moe)["experts"].by_expert.sum() == 2 * 2 * (1 + 2)


def test_across_ranks():
    run_ranks(2, _across_ranks)


@pytest.mark.parametrize("build", [lambda **o: ep_ops.nn.MoE(D, 4, E, **o), lambda **o: ep_ops.nn.Router(D, E, **o)])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_router_of_one_route_learns_by_default(build, score):
    def routed(**options):
        torch.manual_seed(0)
        module = pickle.loads(pickle.dumps(build(score=score, **options)))
        router = getattr(module, "router", module)
        return router.weight, router(X).topk_weights

    weight, got = routed(top_k=1)
    logits = X @ weight.T
    want = (logits.softmax(1) if score == "softmax" else logits.sigmoid()).amax(1, keepdim=True)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each.sum(), weight)] for each in (got, want)))
    for options in ({"top_k": 2}, {"top_k": 1, "renormalize": True}):
        torch.testing.assert_close(routed(**options)[1].sum(1), torch.ones(T))


def test_a_reentrant_checkpoint_differentiates_a_returned_loss_but_not_a_routing():
    moe, x = make(), X.clone().requires_grad_()
    want = torch.autograd.grad(moe(x, return_routing=True)[1].aux_loss, moe.router.weight)[0]
    _, routing = checkpoint(lambda x: moe(x, return_routing=True), x, use_reentrant=True)
    assert not routing.aux_loss.requires_grad

    def block(x):
        y, routing = moe(x, return_routing=True)
        return y, routing.aux_loss

    checkpoint(block, x, use_reentrant=True)[1].backward()
    assert torch.equal(moe.router.weight.grad, want)
