"""Chunks, two levels and both, on real ranks, against one process."""

import copy
import inspect
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops._distributed import layer as across_ranks
from ep_ops._ops import collectives, exchange
from ep_ops.lowering.transport import groups
from ep_ops.meta.exchange import level_name
from ep_ops.parallel import ExpertParallel
from tests.ep_ops.test_across_ranks import check_layer
from tests.support.oracle import assert_near, composed, fused, make_case
from tests.support.ranks import TRANSPORTS, run_ranks

D, E, K, MOST = 32, 8, 3, 12
SHAPES = {"chunks": {"chunks": 4}, "levels": {"ranks_per_node": 2}, "both": {"chunks": 3, "ranks_per_node": 2}}
# The last leaves a destination less room than a rank has tokens, on either level.
MODES = {"dropless": {}, "roomy": {"capacity_factor": 4.0}, "tight": {"capacity_factor": 0.5}}
every_shape = pytest.mark.parametrize("shape", SHAPES)


def batches(ranks=4):
    """Every rank's ids, x, weights and dy: uneven T and an empty rank; an idle node; a node with no tokens."""
    generator = torch.Generator().manual_seed(1)
    for tokens, experts in (([12, 0, 9, 2], E), ([11, 12, 8, 10], E // 2), ([0, 0, 12, 1], E)):
        yield [
            (
                torch.randint(-1, experts, (T, K), generator=generator),
                *torch.randn(T, 2 * D + K, generator=generator).split([D, K, D], 1),
            )
            for T in tokens[:ranks]
        ]


def modules(mode, mesh=None, *, experts=(), **options):
    torch.manual_seed(0)
    single = ep_ops.nn.Experts(E, D, 16, **{"bias": True, **dict(experts)})
    bound = MODES[mode] and MODES[mode] | {"max_tokens": MOST}
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return single, parallelize_module(copy.deepcopy(single), mesh, ExpertParallel(**bound, **options))


def kept(ids, mode, ranks):
    """The ids that one flat exchange keeps."""
    room = -int(-MODES[mode].get("capacity_factor", ranks) * MOST * K // ranks)
    going = (ids // (E // ranks)).flatten()[:, None] == torch.arange(ranks)
    return ids.masked_fill((going & (going.cumsum(0) > room)).any(1).view_as(ids), -1)


def step(layer, ids, x, weights, dy, trained=(True, True)):
    x, weights = (each.clone().requires_grad_(flag) for each, flag in zip((x, weights), trained, strict=True))
    y = layer(x, ids, weights)
    y.backward(dy)
    return {"y": y.detach()} | {
        name: each.grad for name, each in (("x", x), ("weights", weights)) if each.requires_grad
    }


def compare(single, sharded, mode, call=lambda module: module, layer=None, inputs=None, ranks=None, **options):
    rank, world = dist.get_rank(), dist.get_world_size()
    for batch in inputs or batches(world):
        got = step(call(sharded) if layer is None else layer, *batch[rank], **options)
        want = [step(call(single), kept(ids, mode, ranks or world), *rest, **options) for ids, *rest in batch]
        assert_near(got, want[rank])
        for name, parameter in single.named_parameters():
            if parameter.requires_grad:
                assert_near(sharded.get_parameter(name).grad.full_tensor() * world, parameter.grad, name=name)
        single.zero_grad()
        sharded.zero_grad()


def _eager(rank, shape):
    for mode, transport in itertools.product(MODES, ("collective", "auto")):
        single, sharded = modules(mode, transport=transport, **SHAPES[shape])
        compare(single, sharded, mode)
        everyone = [[ids for ids, *_ in batch] for batch in batches()]
        lost = sum(((kept(each[rank], mode, 4) < 0) & (each[rank] >= 0)).sum() for each in everyone)
        assert sharded.dropped == lost and (mode != "tight" or lost > 0)
        for source, expert in itertools.product(range(4), range(2)):
            routes = sum((kept(each[source], mode, 4) == 2 * rank + expert).sum() for each in everyone)
            assert sharded.recv_counts[expert, source] == routes
        ids, x, weights, _ = next(batches())[rank]
        assert torch.equal(sharded(x, ids, weights, return_plan=True)[1].kept, kept(ids, mode, 4) >= 0)


@pytest.mark.slow
@every_shape
def test_outputs_gradients_counts_and_drops_are_those_of_one_process(shape):
    run_ranks(4, _eager, shape)


def recomputed(module, reentrant=False):
    return lambda *args: checkpoint(module, *args, use_reentrant=reentrant)


def with_shared(module):
    return lambda *args: module(*args, shared=torch.tanh)


def _variants(rank, shape):
    for mode in ("dropless", "tight"):
        options = {"transport": "collective", **SHAPES[shape]}
        single, sharded = modules(mode, **options)
        for call in (recomputed, lambda module: recomputed(module, True), with_shared):
            compare(single, sharded, mode, call)
        for trained in ((True, False), (False, True), (False, False)):
            compare(single, sharded, mode, trained=trained, inputs=[next(batches())])
        compare(single.requires_grad_(False), sharded.requires_grad_(False), mode)
        for activation in (lambda pre: pre[:, :16].tanh() * pre[:, 16:], lambda pre: pre.softmax(1)[:, :16]):
            compare(*modules(mode, experts={"activation": activation}, **options), mode, inputs=[next(batches())])


@pytest.mark.slow
@every_shape
def test_checkpoints_shared_experts_frozen_inputs_and_callables(shape):
    run_ranks(4, _variants, shape)


def _fsdp(rank, shape, ep):
    world = dist.get_world_size()
    mesh = init_device_mesh("cpu", (world // ep, ep), mesh_dim_names=("dp", "ep"))
    for mode in ("dropless", "tight"):
        single, sharded = modules(mode, mesh["ep"], **SHAPES[shape])
        fully_shard(sharded, mesh=mesh["dp"])
        compare(single, sharded, mode, ranks=ep, inputs=[(batch + batch[::-1])[:world] for batch in batches()])


@pytest.mark.parametrize(("shape", "ep"), [("chunks", 2), pytest.param("both", 4, marks=pytest.mark.slow)])
def test_under_fsdp(shape, ep):
    run_ranks(2 * ep, _fsdp, shape, ep)


def _compiled(rank, shape, mode, call):
    single, sharded = modules(mode, transport="collective", **SHAPES[shape])
    counter = CompileCounterWithBackend("inductor")
    call = {"plain": lambda module: module, "checkpoint": recomputed}[call]
    layer = torch.compile(call(sharded), backend=counter, fullgraph=True)
    batch = next(batches(dist.get_world_size()))
    idle = [(ids.clamp(max=1), *rest) for ids, *rest in batch]
    compare(single, sharded, mode, layer=layer, inputs=[batch, idle])
    assert counter.frame_count == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "shape", "mode", "call"),
    [
        pytest.param(2, "chunks", "tight", "plain", marks=pytest.mark.versions),
        pytest.param(4, "levels", "roomy", "plain", marks=pytest.mark.slow),
        pytest.param(4, "both", "dropless", "checkpoint", marks=pytest.mark.slow),
    ],
)
def test_under_inductor(ranks, shape, mode, call):
    run_ranks(ranks, _compiled, shape, mode, call)


def _functions(rank):
    tokens, group = (5, 0, 7, 2, 3, 1), dist.group.WORLD
    case = make_case(T=sum(tokens), E=12, K=3, bias=True)
    for size, bound in itertools.product((1, 2, 3, 6), ({}, {"capacity_factor": 6, "max_tokens": 7})):
        first, second = (
            [
                check_layer(case, layer, rank, tokens, align=4, ranks_per_node=size, **plan)
                for layer in (fused, composed)
            ]
            for plan in ({"transport": transport, **bound} for transport in TRANSPORTS)
        )
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        ids, x = (each.split(tokens)[rank] for each in (case.ids, case.tensors["x"]))
        plans = [ep_ops.make_plan(ids, 12, align=4, group=group, ranks_per_node=n, **bound) for n in (size, None)]
        torch.testing.assert_close(*[(ep_ops.dispatch(x, plan), plan.recv_counts) for plan in plans], rtol=0, atol=0)
    ep_ops.free_buffers(group)
    ep_ops.dispatch(x, ep_ops.make_plan(ids, 12, group=group, ranks_per_node=2))
    assert ep_ops.buffer_usage(group).reserved > 0
    ep_ops.free_buffers(group)
    assert ep_ops.buffer_usage(group).reserved == 0


@pytest.mark.slow
def test_two_levels_give_the_rows_of_one_and_the_same_bits_on_every_transport():
    run_ranks(6, _functions)


def _between_nodes(rank, fp8, chunks):
    width, batch = 512, next(batches())
    ids, far = batch[rank][0], rank ^ 2
    own, theirs = (int((batch[r][0] // 4 == 1 - r // 2).any(1).sum()) for r in (rank, far))
    experts = ep_ops.nn.Experts(E, width, 16, fp8=fp8, dtype=torch.bfloat16)
    parallelize_module(experts, init_device_mesh("cpu", (4,)), ExpertParallel(ranks_per_node=2, chunks=chunks))
    x = torch.randn(len(ids), width, dtype=torch.bfloat16, requires_grad=True)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        experts(x, ids, batch[rank][2]).sum().backward()
    rows = {}  # by their bytes
    for call in spy.call_args_list:
        if len(call.args) > 2 and call.args[1].shape[1] >= width:
            for peer, count in zip(dist.get_process_group_ranks(call.kwargs["group"]), call.args[3], strict=True):
                assert peer in (rank, far)
                rows[call.args[1].shape[1]] = rows.get(call.args[1].shape[1], 0) + count * (peer == far)
    out = width + 32 if fp8 else 2 * width + 32  # with the routing weights and the scale
    assert rows == {out: own, 2 * width: own + 2 * theirs}


@pytest.mark.parametrize(("fp8", "chunks"), [(None, 1), ("rowwise", 1), (None, 3)])
def test_a_token_crosses_to_a_node_once_each_way(fp8, chunks):
    run_ranks(4, _between_nodes, fp8, chunks)


def _fp8(rank):
    for recipe, mode in itertools.product(("rowwise", "mxfp8"), ("dropless", "tight")):
        flat, both = (modules(mode, experts={"fp8": recipe}, **shape)[1] for shape in ({}, SHAPES["both"]))
        for batch in batches():
            assert_near(step(both, *batch[rank]), step(flat, *batch[rank]))


@pytest.mark.slow
def test_fp8_tokens_and_their_gradients_are_those_of_one_flat_exchange():
    run_ranks(4, _fp8)


def _bad_options(rank):
    group, (ids, x, weights, _) = dist.group.WORLD, next(batches())[rank]
    with pytest.raises(ValueError, match="the set-up of ranks_per_node=2 on ranks 0, 1, 2, make_plan on rank 3"):
        ep_ops.make_plan(ids, E, group=group, ranks_per_node=None if rank == 3 else 2)
    ep_ops.make_plan(ids, E, group=group, ranks_per_node=2)
    for bound in ({}, {"capacity_factor": 1.0, "max_tokens": MOST}):
        for bad, message in ((3, "does not divide the group's 4 ranks"), (0, "between 1"), (2.0, "must be an int")):
            with pytest.raises((ValueError, TypeError), match=f"ranks_per_node .*{message}"):
                ep_ops.make_plan(ids, E, group=group, ranks_per_node=bad, **bound)
            with pytest.raises(ValueError, match=f"ranks_per_node: 2 on ranks 0, 1, 2, {bad} on rank 3"):
                ep_ops.make_plan(ids, E, group=group, ranks_per_node=bad if rank == 3 else 2, **bound)
    with pytest.raises(ValueError, match="does not divide"):
        modules("dropless", ranks_per_node=3)
    for mode in ("dropless", "tight"):
        for name, value in (("chunks", 2), ("ranks_per_node", 2)):
            with pytest.raises(ValueError, match=f"{name}: 1 on ranks 0, 2, 2 on ranks 1, 3"):
                modules(mode, **{name: value if rank % 2 else 1})[1](x, ids, weights)
        single, sharded = modules(mode, transport="collective", **SHAPES["both"])
        with pytest.raises(ValueError, match=r"\[0, 8\): 8 on rank 2"):
            sharded(x, ids.clamp(min=E if rank == 2 else -1), weights)
        with pytest.raises(ValueError, match="the dtype of topk_weights"):
            sharded(x, ids, weights.bfloat16() if rank == 3 else weights)
        compare(single, sharded, mode)


def test_bad_options_are_errors_on_every_rank():
    run_ranks(4, _bad_options)
    for bad, error in ((0, ValueError), (-1, ValueError), (65, ValueError), (2.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="chunks"):
            ExpertParallel(chunks=bad)
    with pytest.raises(ValueError, match=r"ranks_per_node .* needs a group"):
        ep_ops.make_plan(torch.zeros(1, 1).long(), 2, ranks_per_node=2)


def _set_up(rank):
    ids, x, weights, _ = next(batches())[rank]
    made, new_level = [], groups._new_level

    def outside_any_op(*args):
        assert not any(frame.filename in (collectives.__file__, exchange.__file__) for frame in inspect.stack(0))
        made.append(args)
        return new_level(*args)

    with mock.patch.object(groups, "_new_level", outside_any_op):
        sharded = modules("dropless", ranks_per_node=2)[1]
        assert len(made) == 2
        want = sharded(x, ids, weights, return_plan=True)[1].counts
        assert len(made) == 2

        for plan in (ep_ops.make_plan, torch.compile(ep_ops.make_plan, backend="eager", fullgraph=True)):
            assert torch.equal(plan(ids, E, group=dist.new_group(), ranks_per_node=2).counts, want)
        assert len(made) == 6
    with pytest.raises(RuntimeError, match="has not made the groups of ranks_per_node=2"):
        groups.resolve(level_name(dist.new_group().group_name, "node", 2))


def test_process_groups_are_made_at_set_up_and_never_inside_an_op():
    run_ranks(4, _set_up)


def _fails_in_a_chunk(rank):
    """The third chunk's start follows that of the first chunk's return exchange, whose rows are then still held."""
    calls, start = itertools.count(), across_ranks._send

    def failing(*args):
        if next(calls) == 2:
            raise MemoryError
        return start(*args)

    (single, sharded), batch = modules("dropless", transport="collective", chunks=4), list(batches(2))[1]
    if rank == 1:
        with mock.patch.object(across_ranks, "_send", failing), pytest.raises(MemoryError):
            step(sharded, *batch[rank])
    with pytest.raises(ValueError, match="disagree on the call"):
        step(sharded, *batch[rank])
    compare(single, sharded, "dropless")


def test_a_rank_that_carries_on_after_an_exception_in_a_chunk_is_an_error_on_every_rank():
    run_ranks(2, _fails_in_a_chunk)


def _killed(rank, level):
    sharded, batch = modules("dropless", **SHAPES["both"])[1], list(batches())[1]
    step(sharded, *batch[rank])
    if rank == 3:
        target = "ep_ops.lowering.transport." + ("one_sided.get" if level == "node" else "groups.all_to_all")
        mock.patch(target, side_effect=lambda *_: os._exit(1)).start()
    with pytest.raises(RuntimeError):
        step(sharded, *batch[rank])
    return "raised"


@pytest.mark.slow
@pytest.mark.parametrize("level", ["node", "rail"])
def test_a_peer_that_dies_on_either_level_is_an_error_on_every_rank(level):
    assert run_ranks(4, _killed, level, group_timeout=8, may_die={3}) == ["raised"] * 3 + [None]


def _dynamic(rank, mode):
    single, sharded = modules(mode, chunks=2)
    layer = torch.compile(sharded, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((11, "default"), (6, "fail_on_recompile"), (9, "fail_on_recompile")):
        batch = [[each[:tokens].clone() for each in inputs] for inputs in list(batches(2))[1]]
        with torch.compiler.set_stance(stance):
            compare(single, sharded, mode, layer=layer, inputs=[batch])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["roomy", "dropless"])
def test_one_graph_serves_chunks_of_any_length(mode):
    run_ranks(2, _dynamic, mode)


def _second_order(rank):
    ids, x, weights, _ = list(batches())[1][rank]
    results = []
    for module in modules("dropless", experts={"dtype": torch.float64}, **SHAPES["both"]):
        inputs = x.double().requires_grad_(), weights.double().requires_grad_()
        first = torch.autograd.grad(module(inputs[0], ids, inputs[1]).square().sum(), inputs, create_graph=True)
        results.append((*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)))
    torch.testing.assert_close(*results)


def test_gradients_of_gradients():
    run_ranks(4, _second_order)


def _beside_other_options(rank):
    batch, mesh = list(batches())[1], init_device_mesh("cpu", (4,))
    want = step(modules("dropless")[0], *batch[rank])
    assert_near(step(modules("dropless", slots_per_rank=3, **SHAPES["both"])[1], *batch[rank]), want)

    single, sharded = modules("dropless", **SHAPES["both"])
    placed = [DTensor.from_local(each[:8].contiguous(), mesh, [Shard(0)]) for each in batch[rank]]
    got = {name: each.to_local() for name, each in step(sharded, *placed).items()}
    assert_near(got, step(single, *(each[:8] for each in batch[rank])))

    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    single, sharded = modules("dropless", square["ep"], weight_mesh=square, chunks=3)
    assert_near(step(sharded, *batch[rank // 2]), step(single, *batch[rank // 2]))


def test_beside_replicas_dtensor_tokens_and_experts_sharded_along_f():
    run_ranks(4, _beside_other_options)
