"""Kernel selection, and its override."""

import concurrent.futures
import itertools
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_ops
from ep_ops._backend import current_backend
from ep_ops.lowering import select, target, transport
from ep_ops.lowering.registry import Call
from tests.support.oracle import assert_near, composed, fused, make_case
from tests.support.ranks import run_ranks


def backends_of(run):
    used = {}
    with select.observe(lambda choice: used.update({choice.op: choice.backend})):
        run()
    return used


def test_the_default_on_cpu():
    assert backends_of(lambda: make_case().run(fused)) == {
        "sort_routes": "cpu",
        "moe_forward": "cpu",
        "moe_backward": "cpu",
    }
    wide = backends_of(lambda: make_case(dtype=torch.float64).run(composed))
    assert {backend for op, backend in wide.items() if op != "sort_routes"} == {"reference"}  # a plan has no floats


def test_the_context_overrides_the_environment(monkeypatch):
    case = make_case()
    monkeypatch.setenv("EP_OPS_BACKEND", "reference")
    assert backends_of(lambda: case.run(fused))["moe_forward"] == "reference"
    with ep_ops.backend("cpu"):
        assert backends_of(lambda: case.run(fused))["moe_forward"] == "cpu"
    monkeypatch.setenv("EP_OPS_BACKEND", "fast")
    with pytest.raises(ValueError, match="EP_OPS_BACKEND is 'fast'"):
        case.run(fused)


@pytest.mark.parametrize("leaving", list(itertools.permutations(range(3))), ids=str)
def test_blocks_of_several_threads_may_end_in_any_order(leaving):
    names = ["reference", "cpu", "reference"]
    blocks, still_open = [ep_ops.backend(name) for name in names], [0, 1, 2]
    threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in blocks]
    for thread, block in zip(threads, blocks, strict=True):
        thread.submit(block.__enter__).result()
    for index in leaving:
        assert current_backend() == names[still_open[-1]]
        threads[index].submit(blocks[index].__exit__).result()
        threads[index].shutdown()
        still_open.remove(index)
    assert current_backend() == "auto"


@pytest.mark.versions
@pytest.mark.parametrize("graph_break", [False, True])
def test_a_block_inside_a_compiled_function(graph_break):
    case = make_case()

    def twice():
        reference = ep_ops.backend("reference")
        with reference, ep_ops.backend("cpu"), reference:
            if graph_break:
                torch._dynamo.graph_break()
            rows = ep_ops.dispatch(case.dy, plan)
        return ep_ops.combine(rows, plan)

    plan = ep_ops.make_plan(case.ids, 4)
    compiled = torch.compile(twice, backend="eager", fullgraph=not graph_break)
    assert backends_of(compiled) == {"gather": "reference", "gather_sum": "cpu"}
    assert current_backend() == "auto"


def test_backward_uses_the_forwards_backend():
    case = make_case()
    with ep_ops.backend("reference"):
        y = fused(case.ids, **{name: tensor.requires_grad_() for name, tensor in case.tensors.items()})
    assert backends_of(y.sum().backward) == {"moe_backward": "reference"}


def test_triton_on_cpu_points_to_the_interpreter():
    with ep_ops.backend("triton"), pytest.raises(ValueError, match=r"ep_ops\.testing\.interpret"):
        make_case().run(fused)


def on_device(name, dtype=torch.bfloat16):
    tensor = mock.Mock(spec=torch.Tensor)
    tensor.device, tensor.dtype = torch.device(name), dtype
    return [tensor]


def test_a_gpu_gets_triton_and_any_fallback_warns():
    def gpu(major, minor):
        sizes = {"multi_processor_count": 1, "shared_memory_per_block_optin": 1}
        return types.SimpleNamespace(name="a GPU", major=major, minor=minor, **sizes)

    with mock.patch("torch.cuda.get_device_properties", lambda device: gpu(9, 0) if device.index == 90 else gpu(7, 5)):
        assert select.select("gather", on_device("cuda:90"), Call((), "auto")).backend == "triton"
        assert target.target_of(torch.device("cuda:90")).name == "sm_90"
        for args, reason in (
            (on_device("cuda:75"), "this GPU is sm_75"),
            (on_device("cuda:90", torch.float64), "float64"),
            (on_device("mps"), "need a CUDA or ROCm device"),
        ):
            with pytest.warns(UserWarning, match=reason):
                assert select.select("gather", args, Call((), "auto")).backend == "reference"
        with pytest.raises(ValueError, match="tensors are on cuda:90"):
            select.select("gather", on_device("cuda:90"), Call((), "cpu"))


@pytest.mark.parametrize("fp8", [None, "rowwise"])
def test_an_activation_that_cannot_be_compiled_runs_on_the_reference(monkeypatch, fp8):
    case = make_case(activation=ep_ops.Activation(alpha=1.25 if fp8 else 1.75))
    make_case().run(fused)  # the kernels themselves are there
    monkeypatch.setenv("CXX", "no-such-compiler")
    choices = []
    with select.observe(choices.append), pytest.warns(UserWarning, match="slow reference kernels for 'swiglu alpha"):
        got = case.run(fused, fp8=fp8)
    layers = [choice for choice in choices if choice.op.startswith("moe_")]
    assert [choice.backend for choice in layers] == ["reference"] * 2
    assert all("'no-such-compiler' cannot be run" in choice.reason for choice in layers)
    with ep_ops.backend("reference"):
        assert_near(got, case.run(fused, fp8=fp8))


def _explained_exchanges(rank):
    case = make_case(E=2)

    def rows(name):
        plan = {"group": dist.group.WORLD, "transport": name}
        text = ep_ops.explain(composed, case.ids, **case.tensors, experts=4, plan=plan)
        return {(line.split()[1], line.split()[3]) for line in text.splitlines()}

    assert {("exchange", "one_sided"), ("gather_sum_into", "cpu")} <= rows("auto")
    assert ("exchange", "collective") in rows("collective")
    # A transport is one entry of the table.
    with mock.patch.dict(transport.TRANSPORTS, courier=mock.Mock(wraps=transport.collective)):
        assert ("exchange", "courier") in rows("courier") and transport.TRANSPORTS["courier"].send_back.called


def test_explain_sees_the_transports_and_their_kernels():
    run_ranks(2, _explained_exchanges)


@pytest.mark.parametrize("capacity", [(None, None), (5, 5), (2, 2), (0, 0)])
@pytest.mark.parametrize("shape", [(9, 3), (9, 5), (0, 2), (4, 0)])
def test_the_plan_across_ranks_matches_the_references(backend, shape, capacity):
    def planned(backend):
        ids = torch.randint(-2, 9, shape, generator=torch.Generator().manual_seed(1))
        kept, send_of_token, token_of_send, *rest = torch.ops.ep_ops.plan_sends(ids, 8, 4, 1, *capacity, backend)
        ends = torch.tensor([1, 1, 3, 9]).clamp(max=len(ids))
        received = torch.ops.ep_ops.plan_received(kept - 1, ends, 8, 1, 2, True, 64, backend)
        # Where a token's -1s lie among its sends is a kernel's own choice.
        return kept, send_of_token.sort(1).values, token_of_send // max(shape[1], 1), *rest, *received

    torch.testing.assert_close(planned(backend), planned("cpu" if backend == "reference" else "reference"))


@pytest.mark.versions
def test_a_plain_call_reaches_its_kernel_in_one_dispatch_and_any_other_goes_on():
    x, index = torch.ones(2, 3), torch.tensor([1, 0], dtype=torch.int32)
    gather = torch.ops.ep_ops.gather.default
    with mock.patch.object(gather, "redispatch", wraps=gather.redispatch) as redispatch:
        assert torch.equal(gather(x, index[:, None], index, "auto"), x) and not redispatch.called
        negated = torch.complex(x, x).conj().imag  # a view whose sign the dispatcher still has to apply
        assert torch.equal(gather(negated, index[:, None], index, "auto"), -x) and redispatch.called
