"""Four ranks on ``ProcessGroupNCCL``. The mock refuses any call that its peers do not match in order and size."""

import contextlib
import functools
import os
from unittest.mock import patch

import filelock
import pytest
import torch
import torch.distributed as dist
import triton
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops._distributed.collectives import sum_over_groups
from ep_ops._ops.collectives import sum_replicas
from ep_ops.lowering.transport.agreement import ReportAgreement
from ep_ops.parallel import ExpertParallel
from tests.cuda import mock
from tests.cuda.host_values import HostValues
from tests.cuda.steps import gemms, inputs, on_gpu, step
from tests.ep_ops.parallel import test_chunks_and_levels as on_gloo
from tests.lowering.gpu_steps import BOUNDED, D, E, F, T
from tests.support.ranks import run_ranks

RANKS, HEADER = 4, 80  # bytes for each peer
SCENARIOS = {}


def scenario(function):
    """A test that runs on every rank. All share one start of the ranks."""
    SCENARIOS[function.__name__] = function
    return function


def experts(mesh, fp8=None, **options):
    module = ep_ops.nn.Experts(E * mesh.size(), D, F, fp8=fp8, device=mesh.device_type, dtype=torch.bfloat16)
    return parallelize_module(module, mesh, ExpertParallel(transport="collective", **options), src_data_rank=None)


def tokens(device="cuda"):
    ids, x, weights, *_ = inputs(device=device)
    return x, ids, weights


def collectives(calls):
    return [call for call in calls if call.kind == "nccl"]


def is_header(call):
    return set(call.sent) == {HEADER}


@contextlib.contextmanager
def with_values():
    """Triton's kernels would write nothing, so the reference's run."""
    with ep_ops.backend("reference"), HostValues():
        yield


@scenario
def nccl_gets_the_calls_that_gloo_gets(mesh):
    cpu = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
    for options in ({}, {"chunks": 3}, {"ranks_per_node": 2}, {"chunks": 3, "ranks_per_node": 2}):
        on_cpu, on_nccl = (experts(each, **BOUNDED, **options) for each in (cpu, mesh))
        with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy, ep_ops.backend("reference"):
            step(on_cpu, *tokens("cpu"))
        calls = step(on_nccl, *tokens())
        assert [sum(call.sent) for call in collectives(calls)] == [each.args[1].nbytes for each in spy.call_args_list]
        assert len(gemms(calls)) == 6 * options.get("chunks", 1) and not mock.names(calls, "wait")


@scenario
def every_payload_waits_for_the_assertion_on_its_header(mesh):
    calls = step(experts(mesh, "blockwise", chunks=3, **BOUNDED), *tokens())
    headers = [call for call in collectives(calls) if is_header(call)][1:]  # the first is the plan's report
    payloads = [call for call in collectives(calls) if not is_header(call)]
    assertions = [call for call in calls if "assert_async" in call.name]
    assert len(headers) == len(payloads) == 4 * 3
    for header, payload in zip(headers, payloads, strict=True):
        assert any(each.follows(header) and payload.follows(each) for each in assertions)


@scenario
def no_header_stalls_the_overlap_of_chunks(mesh):
    for options in ({}, {"ranks_per_node": 2}):
        calls = step(experts(mesh, chunks=3, **BOUNDED, **options), *tokens())
        whole = collectives(calls)[0].group
        for gemm in gemms(calls):
            started = collectives(calls[: calls.index(gemm)])
            assert not all(gemm.follows(call) for call in started if not is_header(call)), "it overlaps no payload"
            latest = [call for call in started if is_header(call) and call.group == whole][-1]
            assert not gemm.follows(latest), "it waits for every rank to start another chunk"


@scenario
def exchanges_that_a_checkpoint_never_finishes_still_join_a_capture(mesh):
    layer, arguments = experts(mesh, chunks=3, **BOUNDED), tokens()
    recomputed = functools.partial(checkpoint, layer, use_reentrant=False, preserve_rng_state=False)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        calls = step(recomputed, *arguments)
    assert len(gemms(calls)) == 8 * 3 and all(call.captured for call in collectives(calls))


@scenario
def the_header_of_an_unfinished_exchange_is_read_before_its_memory_is_reused(mesh):
    x, ids, _ = tokens()
    plan = ep_ops.make_plan(ids, E * RANKS, group=mesh, **BOUNDED)
    with mock.log() as calls:
        torch.ops.ep_ops.start_exchange(x.detach(), [], False, *plan._exchange("auto"))  # and nothing keeps its handle
        torch.zeros_like(x)
    (header,) = filter(is_header, collectives(calls))
    assert calls[-1].follows(header) and calls[-1].stream != header.stream


@scenario
def cuda_graphs_hold_chunks_and_two_levels(mesh):
    layer, arguments = experts(mesh, chunks=2, ranks_per_node=2, **BOUNDED), tokens()
    compiled, steps = torch.compile(layer, mode="reduce-overhead", fullgraph=True), []
    for _ in range(3):
        steps.append(step(compiled, *arguments))
        layer.zero_grad()
    warm_up, recording, replay = steps
    eager = step(layer, *arguments)
    sizes = [[(call.group, call.sent) for call in collectives(calls)] for calls in (warm_up, recording, eager)]
    assert sizes[0] == sizes[1] == sizes[2] and all(call.captured for call in collectives(recording))
    assert len(mock.names(replay, "graph")) == 2 and not collectives(replay) and not mock.names(replay, "wait")


@scenario
def dropless_mode_under_inductor_reads_the_host_once(mesh):
    rank, init = dist.get_rank(), ReportAgreement.__init__

    def with_a_routing(self, report, *args):
        rows = [[20 + 7 * rank + peer, 90, -1, T, 0] for peer in range(len(report.report))]
        with HostValues():
            init(self, report._replace(report=torch.tensor(rows, device="cuda")), *args)

    def check(self, check=ReportAgreement.check):
        with HostValues():
            check(self)

    pair = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "ep"))["ep"]
    layer = experts(pair)
    with patch.multiple(ReportAgreement, __init__=with_a_routing, check=check):
        if rank < 2:  # which halves the compiles
            compiled = torch.compile(layer, fullgraph=True)
            step(compiled, *tokens())
            calls = step(compiled, *tokens())
            assert mock.names(calls, "copy").count("download") == 1 and len(gemms(calls)) == 6
            assert sum(len(set(call.sent)) > 1 for call in collectives(calls)) == 4


@scenario
def dropless_chunks_and_levels_with_uneven_and_empty_ranks(mesh):
    rank, batch = dist.get_rank(), next(on_gloo.batches())
    for options in ({}, on_gloo.SHAPES["both"]):
        single, _ = on_gloo.modules("dropless", mesh)
        sharded = ep_ops.nn.Experts(on_gloo.E, on_gloo.D, 16, bias=True, device="cuda")
        sharded.load_state_dict(single.state_dict())
        weights = {name: each.detach().chunk(RANKS)[rank] for name, each in single.named_parameters()}
        parallelize_module(sharded, mesh, ExpertParallel(**options), src_data_rank=None)
        for name, each in sharded.named_parameters():
            each.detach().to_local().copy_(weights[name])
        with with_values():
            got = {name: each.cpu() for name, each in on_gloo.step(sharded, *on_gpu(batch[rank])).items()}
        torch.testing.assert_close(got, on_gloo.step(single, *batch[rank]))


@scenario
def the_shuffle_and_the_sums(mesh):
    group, rank = mesh.get_group(), dist.get_rank()
    rows, splits = on_gpu((torch.randn(10 + rank, 8), torch.tensor([1, 2, 3, 4 + rank])))
    with with_values():
        out, *layout = ep_ops.all_to_all_2d(rows, splits, group, out_rows=32)
        assert torch.equal(ep_ops.all_to_all_2d_inverse(out, *layout, group, out_rows=len(rows))[0].cpu(), rows.cpu())
    order = torch.tensor([[0, 1], [0, 2], [3, 4], [3, 0]])
    with mock.log() as calls:
        sum_over_groups(rows[:4], (group.group_name,))
        sum_replicas(rows[:2], order, 1.0, group.group_name)
    assert [is_header(call) for call in collectives(calls)] == [True, False] * 2 and not mock.names(calls, "wait")


@scenario
def ranks_that_disagree_assert_before_nccl_gets_unequal_sizes(mesh):
    group, odd = mesh.get_group(), dist.get_rank() == 0
    ids = torch.zeros(16, 2, dtype=torch.int64).cuda()

    def layer(width):
        plan = ep_ops.make_plan(ids, RANKS, group=group, capacity_factor=2.0, max_tokens=16)
        return ep_ops.dispatch(torch.zeros(16, width, device="cuda", requires_grad=True), plan).sum()

    with with_values():
        losses = [layer(width) for width in (64, 128, 64, 64)]
        for fault in (
            lambda: layer(256 if odd else 64),
            lambda: layer(128 if odd else 64),
            lambda: layer(64) if odd else losses[0].backward(),
            lambda: losses[2 + odd].backward(),
            lambda: sum_over_groups(torch.zeros(9 if odd else 3, device="cuda"), (group.group_name,)),
        ):
            with mock.log() as calls, pytest.raises(RuntimeError, match="ep_ops: the ranks disagree"):
                fault()
            assert is_header(collectives(calls)[-1]) and not mock.names(calls, "wait")


@scenario
def the_mock_refuses_unequal_sizes(mesh):
    group = dist.new_group()
    with pytest.raises(RuntimeError, match=r"all-reduce of \d+ bytes, which meets all-reduce of \d+ bytes"):
        dist.all_reduce(torch.empty(1 + dist.get_rank(), device="cuda"), group=group)


def _run_scenarios(rank, folder):
    compile_once(folder)
    dist.barrier()  # a peer may still be connecting
    dist.destroy_process_group()
    torch.cuda.set_device(rank)
    store, device = f"file://{folder}/store", torch.device("cuda", rank)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=RANKS, device_id=device)
    mesh = init_device_mesh("cuda", (RANKS,))
    with patch.dict(os.environ, MOCK_CUDA_ZEROS="1"):  # the set-up of two levels reads its header
        experts(mesh, ranks_per_node=2)
    for function in SCENARIOS.values():
        function(mesh)
    return list(SCENARIOS)


def compile_once(folder):
    """One rank compiles a kernel, and the others then find it in Triton's cache."""
    lock, compile_kernel = filelock.FileLock(f"{folder}/lock"), triton.compile

    def in_turn(*args, **kwargs):
        with lock:
            return compile_kernel(*args, **kwargs)

    triton.compile = triton.compiler.compile = in_turn


def test_four_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert run_ranks(RANKS, _run_scenarios, tmp_path, timeout=1200, forked=False) == [list(SCENARIOS)] * RANKS
