"""Ranks that bring other plans, skip steps or take them in other orders all raise, before any payload moves."""

import contextlib
import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ep_ops
from ep_ops._distributed.collectives import sum_over_groups
from ep_ops._ops.collectives import sum_replicas
from ep_ops.lowering import placement
from ep_ops.lowering.reference.plan import digest_ids
from ep_ops.lowering.transport import groups, protocol
from ep_ops.parallel import ExpertParallel
from ep_ops.parallel._ranks import Ranks
from tests.lowering.transport.test_symmetric_memory import as_on_gpus, no_host_traffic
from tests.lowering.transport.traffic import Traffic
from tests.support.ranks import TRANSPORTS, run_ranks

T, D = 6, 8
MODES = ({}, {"capacity_factor": 2.0, "max_tokens": T})
IDS = torch.tensor([[0, 1], [0, 2], [3, 1], [2, 3], [1, -1], [0, 3]])
OTHER_IDS = {
    "equal sizes": IDS.flip(0),
    "other experts of the same ranks": IDS.where(IDS < 0, IDS ^ 1),
    "fewer": IDS // 2,
}
every_transport = pytest.mark.parametrize("transport", TRANSPORTS)


def plan_of(ids, transport, mode):
    return ep_ops.make_plan(ids, 4, group=dist.group.WORLD, transport=transport, **mode)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def inputs():
    return leaf(T, D), leaf(T, 2), leaf(2, D, D)


def fused(plan, x, weights, w, **options):
    return ep_ops.fused_moe(x, plan, weights, w, w, **{"activation": "gelu", **options})


CALLS = {
    "fused": fused,
    "shared": lambda *args: fused(*args, shared=torch.tanh),
    "fp8": lambda *args: fused(*args, fp8="rowwise"),
    "fp8, shared": lambda *args: fused(*args, fp8="rowwise", shared=torch.tanh),
    "dispatch": lambda plan, x, *_: ep_ops.dispatch(x, plan),
    "combine": lambda plan, *_: ep_ops.combine(leaf(plan.num_rows, D), plan),
    "weighted combine": lambda plan, _, weights, w: ep_ops.combine(leaf(plan.num_rows, D), plan, weights),
}


def disagree(on):
    return pytest.raises(ValueError, match=f"The ranks disagree.* on {on}")


def assert_usable(transport):
    """Right values, forward and backward."""
    traffic = Traffic(0, (4,) * dist.get_world_size(), transport=transport)
    traffic.check()
    x = traffic.x.requires_grad_()
    ep_ops.dispatch(x, traffic.plan).sum().backward()
    assert torch.equal(x.grad, (traffic.ids[traffic.rank] >= 0).sum(1, keepdim=True).expand_as(x).float())


def _other_plans(rank, transport):
    for mode in MODES:
        for other in OTHER_IDS.values():
            # Only rank 0's routing differs, so rank 1 can tell the plans apart by nothing of its own.
            plans = plan_of(IDS, transport, mode), plan_of(IDS if rank else other, transport, mode)
            for call in CALLS.values():
                with disagree(r"the plan: \w+ on rank 0, \w+ on rank 1"):
                    call(plans[rank], *inputs())
        twins, arguments = [plan_of(IDS, transport, mode) for _ in range(2)], inputs()
        assert torch.equal(fused(twins[rank], *arguments), fused(twins[0], *arguments))
    plans = [plan_of(IDS, transport, mode) for mode in MODES]
    with disagree("the plan"):
        fused(plans[rank], *inputs())
    assert_usable(transport)


@every_transport
def test_ranks_that_pass_different_plans_all_raise(transport):
    run_ranks(2, _other_plans, transport)


def _backward_in_other_orders(call, plans, rank, on):
    losses = [call(plan, *inputs()).sum() for plan in plans]
    with disagree(on):
        losses[rank].backward()
    for loss in [call(plan, *inputs()).sum() for plan in plans]:  # any order will do, if all take it
        loss.backward()


def _other_orders(rank, transport):
    for mode in MODES:
        first, second = plan_of(IDS, transport, mode), plan_of(IDS.flip(0), transport, mode)
        for call in CALLS.values():
            _backward_in_other_orders(call, (first, second), rank, "the plan")
            _backward_in_other_orders(call, (first, first), rank, "the forward call")
    assert_usable(transport)


@every_transport
def test_backward_passes_in_different_orders_all_raise_even_with_one_plan(transport):
    run_ranks(2, _other_orders, transport)


def _compiled(rank, backend, mode):
    counter = CompileCounterWithBackend(backend)
    call = torch.compile(CALLS["shared"], backend=counter, fullgraph=True)
    first, second = plan_of(IDS, "auto", mode), plan_of(IDS.flip(0), "auto", mode)
    with disagree("the plan"):
        call((first, second)[rank], *inputs())
    _backward_in_other_orders(call, (first, second), rank, "the plan")
    _backward_in_other_orders(call, (first, first), rank, "the forward call")
    assert counter.frame_count == 1


@pytest.mark.versions
@pytest.mark.parametrize(
    ("backend", "mode"), [("aot_eager", MODES[0]), ("inductor", MODES[1])], ids=["dropless", "bounded"]
)
def test_compiled_calls_tell_plans_apart_without_recompiling(backend, mode):
    run_ranks(2, _compiled, backend, mode)


def _checkpointed(rank):
    def layers(x, weights, w, mode):
        first, second = plan_of(IDS, "auto", mode), plan_of(IDS.flip(0), "auto", mode)
        return fused(second, fused(first, x, weights, w), weights, w)

    def save_the_first_report():
        pair = ("exchange_reports", "start_exchange", "finish_exchange")

        def policy(ctx, op, *args, **kwargs):
            saved = op.namespace == "ep_ops" and op._opname in pair and (op, ctx.is_recompute) not in seen
            seen.update([(op, ctx.is_recompute)] * saved)
            return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

        seen = set()
        return create_selective_checkpoint_contexts(policy)

    for mode in MODES:
        arguments = inputs()
        layers(*arguments, mode).sum().backward()
        want = [each.grad for each in arguments]
        for options in ({"use_reentrant": True}, {}, {"context_fn": save_the_first_report}):
            again = [each.detach().requires_grad_() for each in arguments]
            checkpoint(layers, *again, mode, **{"use_reentrant": False, **options}).sum().backward()
            torch.testing.assert_close([each.grad for each in again], want, rtol=0, atol=0)


@pytest.mark.versions
def test_a_plan_that_a_checkpoint_makes_again_is_the_same_plan():
    run_ranks(2, _checkpointed)


def _replicated(rank):
    mesh = init_device_mesh("cpu", (2,))

    def call(plan, x, weights, w):
        return fused(plan, *(DTensor.from_local(each, mesh, [Replicate()]) for each in (x, weights.detach())), w)

    plans = [ep_ops.make_plan(DTensor.from_local(ids, mesh, [Replicate()]), 4) for ids in (IDS, IDS.flip(0))]
    with disagree("the plan"):
        call(plans[rank], *inputs())
    _backward_in_other_orders(call, plans, rank, "the plan")
    y = call(plans[0], *inputs())
    with disagree("the call: a backward pass's sum over the ranks on rank 0, a sum over the ranks on rank 1"):
        call(plans[0], *inputs()) if rank else y.sum().backward()


def test_ranks_with_the_same_tokens_compare_their_plans_too():
    run_ranks(2, _replicated)


def _steps(transport, mode):
    """Functions that each take this rank to a step of another kind. All ranks prepare them together."""
    group, plan, splits = dist.group.WORLD, plan_of(IDS, transport, mode), torch.tensor([2, 4])
    options = {"out_rows": 8, "transport": transport}
    out, *layout = ep_ops.all_to_all_2d(leaf(T, D), splits, group, **options)
    back, _ = ep_ops.all_to_all_2d_inverse(out, *layout, group, **options)
    results = {name: CALLS[name](plan, *inputs()) for name in ("fused", "fp8, shared", "dispatch", "weighted combine")}
    order = [[0, 1], [0, 2]]
    return {
        "make_plan": lambda: plan_of(IDS, transport, mode),
        "fused_moe": lambda: fused(plan, *inputs()),
        "all_to_all_2d": lambda: ep_ops.all_to_all_2d(leaf(T, D), splits, group, **options),
        "its inverse": lambda: ep_ops.all_to_all_2d_inverse(out, *layout, group, **options),
        "all_reduce": lambda: sum_over_groups(torch.ones(T, D), (group.group_name,)),
        "sum_replicas": lambda: sum_replicas(torch.ones(2, 99), torch.tensor(order), 1.0, group.group_name),
        "a move": lambda: Ranks([], group),
        **{
            f"backward of {name}": lambda y=y: y.sum().backward(retain_graph=True)
            for name, y in (results | {"all_to_all_2d": out, "its inverse": back}).items()
        },
    }


def _any_two_steps(rank, transport, mode):
    names = list(_steps(transport, mode))
    for first, mine in enumerate(names):
        steps = _steps(transport, mode)
        for theirs in names[first + 1 :]:
            if transport == "auto":  # as before its first exchange
                ep_ops.free_buffers(dist.group.WORLD)
            with pytest.raises(ValueError, match="The ranks disagree"):
                steps[theirs if rank else mine]()
        steps[mine]()
    assert_usable(transport)


@pytest.mark.parametrize(("transport", "mode"), [("collective", MODES[0]), ("one_sided", MODES[1]), ("auto", MODES[0])])
def test_ranks_at_any_two_different_steps_all_raise(transport, mode):
    run_ranks(2, _any_two_steps, transport, mode)


def _skipped_backward(rank, transport):
    def step():
        return ep_ops.dispatch(leaf(T, D), ep_ops.make_plan(IDS, 6, group=dist.group.WORLD, transport=transport))

    y = step()
    with disagree("the call: a backward pass on ranks 0, 2, make_plan on rank 1"):
        step() if rank == 1 else y.sum().backward()
    assert_usable(transport)


@pytest.mark.parametrize("transport", [*TRANSPORTS, "auto"])
def test_a_skipped_backward_pass_is_named_on_every_rank(transport):
    run_ranks(3, _skipped_backward, transport)


def _fail(_):
    raise MemoryError


def _fail_in_backward(x):
    x = x.tanh()
    x.register_hook(_fail)
    return x


def _carries_on(rank, transport):
    def step(mode, **options):
        fused(plan_of(IDS, transport, mode), *inputs(), **options).sum().backward()

    for mode in MODES:
        for name, failing, where in (
            ("shared", _fail, "the middle of a call"),
            ("activation", _fail, "the middle of a call"),
            ("activation", _fail_in_backward, "a backward pass"),
        ):
            if rank == 1:
                with pytest.raises(MemoryError):
                    step(mode, **{name: failing})
            with disagree(f"the call: {where} on rank 0, make_plan on rank 1"):
                step(mode, **{name: torch.tanh})
            assert_usable(transport)
        # The last exchange has started by then, so the peer has all that it needs.
        with pytest.raises(MemoryError) if rank else contextlib.nullcontext():
            step(mode, shared=_fail_in_backward if rank else torch.tanh)
        assert_usable(transport)


@every_transport
def test_a_rank_that_carries_on_after_an_exception_in_a_layer_is_an_error_on_every_rank(transport):
    run_ranks(2, _carries_on, transport)


def _sizes_of_sums(rank):
    group = dist.group.WORLD
    with disagree(r"the shape: \[3\] on rank 0, \[99\] on rank 1"):
        sum_over_groups(torch.ones(99 if rank else 3), (group.group_name,))
    with disagree(r"an expert's shape: \[3\] on rank 0, \[99\] on rank 1"):
        sum_replicas(torch.ones(2, 99 if rank else 3), torch.tensor([[0, 1], [0, 2]]), 1.0, group.group_name)
    with disagree("the placement"):
        sum_replicas(torch.ones(2, 3), torch.tensor([[0, 1], [0, 2] if rank else [2, 0]]), 1.0, group.group_name)
    assert sum_over_groups(torch.ones(1), (group.group_name,)) == 2


def test_sums_compare_their_shapes_and_placements():
    run_ranks(2, _sizes_of_sums)


def _fails_inside_the_collective(rank):
    plan = plan_of(IDS, "collective", {})
    if rank == 1:  # before the ranks have met
        with mock.patch.object(protocol.Sends, "pack", side_effect=MemoryError), pytest.raises(MemoryError):
            ep_ops.dispatch(torch.ones(T, D), plan)
    with disagree("the call: dispatch on rank 0, make_plan on rank 1"):
        assert_usable("collective") if rank else ep_ops.dispatch(torch.ones(T, D), plan)
    assert_usable("collective")

    if rank == 1:  # after that, when the peer has started to send
        with mock.patch.object(groups, "all_to_all", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            ep_ops.dispatch(torch.ones(T, 999), plan)
    else:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
    with pytest.raises(RuntimeError, match="cut short.*KeyboardInterrupt.*new process group" if rank else "(?i)time"):
        ep_ops.dispatch(torch.ones(T, D if rank else 999), plan)


def test_an_exception_inside_the_collective_transport_never_aborts():
    run_ranks(2, _fails_inside_the_collective)


def _layers(rank, options):
    """Two layers with the same shapes, which get the same routing."""
    mesh, group = init_device_mesh("cpu", (2,)), dist.group.WORLD
    x, weights, w = inputs()
    skipped = disagree("the layer: number 1 on rank 0, number 2 on rank 1")
    first, second = layers = [
        parallelize_module(ep_ops.nn.Experts(4, D, D), mesh, ExpertParallel(**options)) for _ in range(2)
    ]
    with skipped:
        layers[rank](x, IDS, weights)
    losses = [layer(x, IDS, weights).sum() for layer in layers]
    with disagree("the plan"):
        losses[rank].backward()
    with skipped:  # each rank has all the tokens, so the layer is a sum over the ranks
        layers[rank](*(DTensor.from_local(each, mesh, [Replicate()]) for each in (x, IDS, weights)))

    counter = CompileCounterWithBackend("aot_eager")
    call = torch.compile(lambda layer: layer(x, IDS, weights), backend=counter, fullgraph=True)
    with skipped:
        call(layers[rank])
    assert torch.equal(call(first), first(x, IDS, weights)) and torch.equal(call(second), second(x, IDS, weights))
    assert counter.frame_count == 1

    for layer in (rank + 1, torch.tensor(rank + 1, dtype=torch.int32)):
        with skipped:
            ep_ops.make_plan(IDS, 4, group=group, layer=layer)
    plans = [ep_ops.make_plan(IDS, 4, group=group, layer=layer) for layer in (1, 2)]
    with disagree("the plan"):
        fused(plans[rank], x, weights, w)
    for bad, message in (("a", "must be an int"), (-1, "between 0"), (torch.ones(2).long(), "must be one integer")):
        with pytest.raises((TypeError, ValueError), match=f"layer .*{message}"):
            ep_ops.make_plan(IDS, 4, group=group, layer=bad)


@pytest.mark.parametrize("options", [{}, MODES[1] | {"transport": "collective"}], ids=["dropless", "bounded"])
def test_a_rank_that_skips_a_layer_does_not_pair_with_the_next(options):
    run_ranks(2, _layers, options)


def _sums_of_two_layers(rank):
    mesh = init_device_mesh("cpu", (2,))
    style = ExpertParallel(slots_per_rank=3)
    layers = [parallelize_module(ep_ops.nn.Experts(4, D, D), mesh, style) for _ in range(2)]
    for layer in layers:
        ep_ops.parallel.place_experts(layer, ep_ops.parallel.ExpertPlacement([[0, 1, 2], [2, 3, 0]]))
    x, weights, _ = inputs()
    with mock.patch.object(placement, "sum_replicas", wraps=placement.sum_replicas) as sums:
        sum(layer(x, IDS, weights).sum() for layer in layers).backward()
    assert len(sums.call_args_list) == 4
    with disagree("the layer"):
        placement.sum_replicas(*sums.call_args_list[2 * rank].args)


def test_the_sums_of_two_layers_replicas_do_not_swap():
    run_ranks(2, _sums_of_two_layers)


def _as_on_gpus(rank, transport, folder):
    """On CPU a device assertion raises at once, and gloo aborts on the unequal sizes that would hang NCCL."""
    asserts, mode = pytest.raises(RuntimeError, match="the ranks disagree"), MODES[1]
    with as_on_gpus(folder) if transport == "one_sided" else contextlib.nullcontext(), contextlib.ExitStack() as stack:
        first, second = plans = [plan_of(ids, transport, mode) for ids in (IDS, IDS.flip(0))]
        stack.enter_context(no_host_traffic())  # once the pool is made

        def loss(plan, width=D):
            return ep_ops.dispatch(leaf(T, width), plan).sum()

        with asserts:
            loss(plans[rank])
        for pair in ((first, second), (first, first)):
            losses = [loss(plan) for plan in pair]
            with asserts:
                losses[rank].backward()
        loss(first, 2 * D)
        for width in (2 * D, 4 * D):  # a size that the group has carried, and one that it has not
            with asserts:
                loss(first, width if rank else D)
        skipped = loss(first)
        with asserts:
            loss(first) if rank else skipped.backward()
        with asserts:
            ep_ops.make_plan(IDS, 4, group=dist.group.WORLD, transport=transport, layer=rank, **mode)
        with asserts:
            sum_over_groups(torch.ones(99 if rank else 3), (dist.group.WORLD.group_name,))
        with asserts:
            sum_replicas(torch.ones(2, 99 if rank else 3), torch.tensor([[0, 1], [0, 2]]), 1.0, first._group)
        if transport == "collective":
            if rank:
                with pytest.raises(MemoryError):
                    fused(first, *inputs(), shared=_fail)
            with asserts:
                fused(first, *inputs(), shared=torch.tanh)
        loss(first).backward()


@every_transport
def test_on_a_gpu_each_of_these_is_a_device_assertion_with_no_host_read(transport, tmp_path):
    run_ranks(2, _as_on_gpus, transport, tmp_path)


def test_every_small_routing_of_two_ranks_has_its_own_identity():
    routings = torch.cartesian_prod(*[torch.arange(3, dtype=torch.int32)] * 5)
    first, second = (torch.stack([digest_ids(ids, rank) for ids in routings]) for rank in range(2))
    assert (first[:, None] + second).unique().numel() == 3**10
