"""FP8 on the wire, on DTensors, and under the parallel styles."""

import copy
import dataclasses
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import ep_ops
from ep_ops import fp8
from tests.ep_ops.fp8.support import RECIPES, assert_sqnr, sqnr
from tests.support.gates import unfused
from tests.support.oracle import Case, fused, make_case
from tests.support.ranks import TRANSPORTS, run_ranks

R = Replicate()


def _compare(rank, case, split, name, layer=fused, least=100, plan=None, **options):
    """This rank's share of ``case`` against one process: the bytes that feed the first product are the same."""
    tokens, experts = slice(split) if rank == 0 else slice(split, None), slice(2 * rank, 2 * rank + 2)

    def mine(tensors):
        return {key: value[tokens if key in ("x", "y", "weights") else experts] for key, value in tensors.items()}

    local = Case(case.ids[tokens], mine(case.tensors), case.dy[tokens], case.activation)
    got = local.run(layer, experts=4, plan={"group": dist.group.WORLD, **(plan or {})}, fp8=name, **options)
    assert_sqnr(got, mine(case.run(fused, fp8=name, **options)), least)


def _layers(rank):
    case = make_case(T=21, D=72, bias=True)
    case.tensors["x"][2] = 0
    idle = dataclasses.replace(case, ids=case.ids.clamp(max=1))
    for name in RECIPES:
        for transport in TRANSPORTS:
            _compare(rank, case, 8, name, plan={"transport": transport})
        _compare(rank, case, 8, name, plan={"capacity_factor": 2.0, "max_tokens": 13}, shared=torch.sin)
        _compare(rank, case, 0, name)
        _compare(rank, idle, 8, name)
        own = dataclasses.replace(case, activation=lambda pre: pre[:, :20].tanh())
        _compare(rank, own, 8, name)
        # Here one process takes the weight gradient from the tokens themselves, and two from their FP8 values.
        _compare(rank, dataclasses.replace(case, activation=unfused(own.activation)), 8, name, least=25)

    # The shared expert trains although the tokens need no gradient.
    gain, t = torch.ones((), requires_grad=True), case.tensors
    plan = ep_ops.make_plan(case.ids, 4, group=dist.group.WORLD)
    y = ep_ops.fused_moe(t["x"], plan, t["weights"], t["w_in"][:2], t["w_out"][:2], fp8="mxfp8", shared=gain.mul)
    y.sum().backward()
    assert torch.allclose(gain.grad, t["x"].sum())

    for recipes, words in (((None, "mxfp8"), "None on rank 0, mxfp8"), (RECIPES, "rowwise .* on rank 0, blockwise")):
        with pytest.raises((ValueError, RuntimeError), match=f"fp8: {words}"):
            _compare(rank, case, 8, recipes[rank])


def test_two_ranks_equal_one():
    run_ranks(2, _layers)


def _compiled(rank):
    for plan, shared in (({}, None), ({"capacity_factor": 2.0, "max_tokens": 13}, torch.sin)):
        layer = torch.compile(fused, fullgraph=True)
        _compare(rank, make_case(T=21, D=72), 8, "mxfp8" if shared else "blockwise", layer, plan=plan, shared=shared)


@pytest.mark.long
@pytest.mark.versions
def test_two_ranks_compiled():
    run_ranks(2, _compiled)


def _bytes_sent(rank):
    case = make_case(T=32, D=1024, F=8, dtype=torch.bfloat16, holes=False)
    plan = ep_ops.make_plan(case.ids, 4, group=dist.group.WORLD, transport="collective")
    x, weights, w_in, w_out = case.tensors.values()
    slots = sum(len(set(ids)) for ids in (case.ids // 2).tolist())
    # The routing weights take 16 bytes, and a row is a multiple of 32.
    for name, per_token in {None: 2048 + 32, "rowwise": 1024 + 32, "blockwise": 1024 + 64, "mxfp8": 1024 + 64}.items():
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            ep_ops.fused_moe(x, plan, weights, w_in[:2], w_out[:2], fp8=name)
        sent = [call.args[1] for call in exchange.call_args_list[:-1]]  # the last brings the sums back
        assert sum(t.nbytes for t in sent if t.shape[0] == slots) == slots * per_token


def test_tokens_cross_at_about_half_the_bytes():
    run_ranks(2, _bytes_sent)


def _dtensors(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for shape in ((64, 128), (4, 64, 128)):
        x = torch.randn(shape)
        for block in ((32, 32), (1, -1), (-1, 1), (-1, -1)):
            want = fp8.quantize(x, block).dequantize()
            for placement in (R, *map(Shard, range(len(shape)))):
                q = fp8.quantize(distribute_tensor(x, mesh, [placement]), block)
                assert q.placements == (placement,) and torch.equal(q.full_tensor().dequantize(), want)
                again = DTensor.from_local(q.to_local(), mesh, [placement])
                assert again.shape == shape and torch.equal(again.full_tensor().dequantize(), want)
        whole = fp8.quantize(x + rank, (32, 32))
        for placement in (R, Shard(0), Shard(1)):
            spread = distribute_tensor(whole.clone(), mesh, [placement])
            assert torch.equal(spread.full_tensor().dequantize(), fp8.quantize(x, (32, 32)).dequantize())

    a, b = torch.randn(6, 128), torch.randn(128, 64)
    for blocks in (((1, 32), (32, 32)), ((1, -1), (-1, 1))):

        def product(a, b, blocks=blocks):
            return fp8.mm(fp8.quantize(a, blocks[0]), fp8.quantize(b, blocks[1]), out_dtype=torch.float32)

        rules = [(R, R, R), (Shard(0), R, Shard(0)), (R, Shard(1), Shard(1)), (Shard(1), Shard(0), Partial())]
        for left, right, result in rules:
            run = torch.compile(product, fullgraph=True, backend="aot_eager") if result.is_partial() else product
            got = run(distribute_tensor(a, mesh, [left]), distribute_tensor(b, mesh, [right]))
            assert got.placements == (result,) and sqnr(got.full_tensor(), product(a, b)) > 110
    with pytest.raises(ValueError, match="column-parallel"):
        product(distribute_tensor(a, mesh, [R]), distribute_tensor(b, mesh, [Shard(0)]))
    with pytest.raises(ValueError, match="2 shards of it would cut the blocks"):
        fp8.quantize(distribute_tensor(a, mesh, [Shard(1)]), (1, 128))
    with pytest.raises(ValueError, match="supports Replicate"):
        fp8.quantize(DTensor.from_local(a, mesh, [Partial()]), (1, 32))

    weight, offsets = torch.randn(2, 128, 64), torch.tensor([2, 6])
    for left, right in ((R, Shard(2)), (Shard(1), Shard(1))):
        operands = distribute_tensor(a, mesh, [left]), distribute_tensor(weight, mesh, [right])
        got = ep_ops.grouped_mm(*operands, offsets, fp8="mxfp8").full_tensor()
        assert sqnr(got, ep_ops.grouped_mm(a, weight, offsets, fp8="mxfp8")) > 110

    q = fp8.quantize(distribute_tensor(weight, mesh, [Shard(0)]), (32, 32))
    dcp.save({"weight": q}, checkpoint_id=folder)
    loaded = {"weight": fp8.quantize(torch.zeros(2, 128, 64), (32, 32))}
    dcp.load(loaded, checkpoint_id=folder)
    assert torch.equal(loaded["weight"].dequantize(), q.full_tensor().dequantize())


@pytest.mark.slow
def test_dtensors():
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(2, _dtensors, folder)


def _modules(rank):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole, case = ep_ops.nn.Experts(4, 24, 20, fp8="blockwise"), make_case(seed=rank)
    inputs = (case.tensors["x"], case.ids, case.tensors["weights"])
    want = whole(*inputs)

    experts = parallelize_module(copy.deepcopy(whole), mesh, ep_ops.parallel.ExpertParallel())
    optimizer = torch.optim.AdamW(experts.parameters(), lr=0.1, fused=True)
    fp8.cache_weights(experts, optimizer)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    y = compiled(*inputs)
    assert sqnr(y, want) > 100
    y.sum().backward()
    optimizer.step()
    assert experts._in_cache.get(experts.w_in, experts.fp8).data.shape[0] == 2
    cached = compiled(*inputs)
    assert sqnr(cached, want) < 10 and torch.equal(cached, experts.to("cpu")(*inputs))  # a move drops the cache

    frozen = copy.deepcopy(whole)
    for name, weight in list(frozen.named_parameters()):
        setattr(frozen, name, torch.nn.Parameter(fp8.quantize(weight, (128, 128)), requires_grad=False))
    parallelize_module(frozen, mesh, ep_ops.parallel.ExpertParallel())
    assert sqnr(frozen(*inputs), want) > 100
    assert sqnr(torch.compile(frozen, fullgraph=True, backend="aot_eager")(*inputs), want) > 100

    sharded = copy.deepcopy(whole)
    sharded.refresh_fp8_cache()
    fully_shard(sharded, mesh=mesh)
    with pytest.raises(RuntimeError, match="does not work under fully_shard"):
        sharded.refresh_fp8_cache()
    sharded.load_state_dict(sharded.state_dict())
    y = sharded(*inputs)
    y.sum().backward()
    assert torch.equal(y, want) and sharded.w_in.grad.full_tensor().any()


@pytest.mark.slow
def test_modules_under_expert_parallelism_and_fsdp():
    run_ranks(2, _modules)
