"""The lowering: inlined kernels are right, caches never serve old ones, and a missing hook is survived."""

import concurrent.futures
import dataclasses
import re
import uuid
import warnings
from unittest import mock

import pytest
import torch
import torch._inductor.lowering
from torch._inductor import config, metrics
from torch._inductor.utils import run_and_get_code

import ep_ops
from ep_ops.lowering import select
from ep_ops.lowering.torch_private import compat, inductor
from ep_ops.testing import capture, interpret, pretend_world
from ep_ops.testing._codegen import generated_source
from ep_ops.testing._tracing import Call
from tests.lowering.triton.shapes import layer
from tests.support.oracle import assert_near, composed, fused, make_case
from tests.support.ranks import run_ranks


@pytest.fixture
def new_version(monkeypatch):
    """Acts as a release of ep_ops that no cache has seen; calling it upgrades again."""

    def upgrade():
        version = uuid.uuid4().hex
        monkeypatch.setattr(inductor, "source_hash", lambda: version)
        return version

    upgrade()
    return upgrade


@pytest.fixture
def mutation_log(monkeypatch):
    """Where torch reports that it could not analyse a kernel."""
    from torch._higher_order_ops import triton_kernel_wrap

    log = mock.Mock()
    monkeypatch.setattr(triton_kernel_wrap, "log", log)
    return log


@pytest.mark.long
@pytest.mark.versions
@pytest.mark.parametrize(("form", "dynamic"), [(fused, True), (composed, False)])
def test_lowered_triton_kernels_match_the_oracle(form, dynamic, new_version, mutation_log):
    compiled = torch.compile(form, fullgraph=True, dynamic=dynamic)
    case = make_case(bias=True)
    case.tensors["w_out"] = case.tensors["w_out"].mT.contiguous().mT
    with interpret():
        got, sources = run_and_get_code(case.run, compiled)
        assert_near(got, case.expected())
        if dynamic:
            longer = make_case(T=37, bias=True)
            longer.tensors["w_out"] = case.tensors["w_out"]
            with torch.compiler.set_stance("fail_on_recompile"):
                assert_near(longer.run(compiled), longer.expected())
    forward, backward = sources
    assert "grouped_gemm_kernel_" in forward and "grouped_wgrad_kernel_" in backward
    assert not re.search(r"^[^#]*torch\.ops\.ep_ops\.\w+\.default\(", forward + backward, re.MULTILINE)
    mutation_log.warning.assert_not_called()  # "assuming every input is mutated"


def test_the_gradient_of_a_sum():
    case = make_case()
    case = dataclasses.replace(case, dy=torch.ones_like(case.dy))
    leaves = {name: tensor.requires_grad_() for name, tensor in case.tensors.items()}
    with interpret():
        torch.compile(lambda: fused(case.ids, **leaves).sum(), fullgraph=True)().backward()
    want = case.expected()
    assert_near({name: leaf.grad for name, leaf in leaves.items()}, {name: want[name] for name in leaves})


@pytest.mark.versions
def test_cuda_code_launches_the_kernels_and_copies_nothing(mutation_log):
    forward, backward = generated_source(Call(fused, layer()), "sm_90")
    assert re.search(r"grouped_gemm_kernel_\d+\.run\(", forward) and "= empty_strided_cuda(" in forward
    assert re.search(r"grouped_wgrad_kernel_\d+\.run\(", backward) and "make_tensor_descriptor" in backward
    # A kernel that Inductor thinks mutates its inputs gets clones of them, written by kernels of Inductor's own.
    assert len(re.findall(r"triton_poi\w+\.run\(", backward)) == 1  # the routing weights' gradient, [T, K]
    assert not re.search(r"triton_poi\w+\.run\(", forward)
    mutation_log.warning.assert_not_called()  # "assuming every input is mutated"


@pytest.mark.long
@pytest.mark.parametrize(
    ("form", "options"),
    [pytest.param(fused, {}, marks=pytest.mark.versions), (composed, {}), (fused, {"fp8": "blockwise"})],
    ids=["fused", "composed", "fp8"],
)
def test_a_dropless_layer_lowers_for_a_gpu_with_its_exchanges_in_order(form, options):
    with pretend_world(4) as group:
        options = {"experts": 64, "plan": {"group": group}, **options}
        graphs = capture(form, *layer(4096, 1024, 512, 16, 4), stage="lowered", target="sm_90", kwargs=options)
        traced = capture(form, *layer(4096, 1024, 512, 16, 4), kwargs=options)
    exchanges = re.compile(r"ep_ops\.(\w+_exchange)")
    assert exchanges.findall(str(graphs)) == exchanges.findall(str(traced)) != []


def test_row_movers_fuse_with_their_neighbours_on_cpu():
    case = make_case()
    plan = ep_ops.make_plan(case.ids, 4)
    x, weights = case.tensors["x"], case.tensors["weights"]
    for fn, operand in (
        (lambda x: ep_ops.dispatch(x * 2, plan).relu(), x),
        (lambda rows: ep_ops.combine(rows * 2, plan, weights) + x, torch.ones(plan.num_rows, x.shape[1])),
    ):
        metrics.reset()
        (source,) = generated_source(Call(fn, [operand]), "cpu")
        assert metrics.generated_kernel_count == 1 and source.count("= empty_strided_cpu(") == 1


def lowered_ops(*, backward_on_thread=False):
    """Compile and run a step afresh, and name the ops that had to be lowered: a cache hit lowers none."""
    torch.compiler.reset()
    plan, x = ep_ops.make_plan(torch.tensor([[0], [1], [0]]), 2), torch.ones(3, 4, requires_grad=True)
    lowered = []
    with select.observe(lambda choice: lowered.append(choice.op)):
        rows = torch.compile(ep_ops.dispatch, fullgraph=True)(x, plan)
        if backward_on_thread:
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                thread.submit(config.patch(compile_threads=1)(rows.backward), torch.ones(3, 4)).result()
        else:
            rows.backward(torch.ones(3, 4))
    assert rows.eq(1).all() and x.grad.eq(1).all()
    return lowered


BOTH = ["gather", "gather_sum"]


def lowered_in_new_process(rank, version):
    with mock.patch.object(inductor, "source_hash", lambda: version), interpret():
        return lowered_ops()


@pytest.mark.versions
def test_caches_hit_until_an_upgrade(new_version):
    with interpret():
        assert lowered_ops() == BOTH
        assert lowered_ops() == []
        version = new_version()
        assert lowered_ops() == BOTH
    assert run_ranks(1, lowered_in_new_process, version) == [[]]
    assert run_ranks(1, lowered_in_new_process, uuid.uuid4().hex) == [BOTH]


@pytest.mark.versions
def test_an_upgrade_reaches_other_threads_and_patched_settings(new_version):
    with interpret():
        for _ in range(2):
            new_version()
            assert lowered_ops(backward_on_thread=True) == BOTH
            with config.patch(unsafe_marked_cacheable_functions={"other": "1"}):
                assert lowered_ops() == BOTH
                assert config.unsafe_marked_cacheable_functions == {"other": "1"}


def test_caches_tell_backends_apart(new_version):
    with interpret():
        assert lowered_ops() == BOTH
        with ep_ops.backend("reference"):
            assert lowered_ops() == BOTH
        assert lowered_ops() == []


def test_caches_tell_instruction_sets_and_carve_outs_apart(monkeypatch, new_version):
    with interpret():
        assert lowered_ops() == BOTH
        monkeypatch.setattr(inductor, "_INSTRUCTION_SET", "another")
        assert lowered_ops() == BOTH
        monkeypatch.setattr(compat, "sm_carveout", lambda: 8)
        assert lowered_ops() == BOTH


def test_the_digest_follows_the_sources(monkeypatch, tmp_path):
    monkeypatch.setattr(ep_ops.lowering, "__path__", [str(tmp_path)])
    digests = set()
    for text in ("TILE = 64", "TILE = 128"):
        (tmp_path / "kernel.py").write_text(text)
        digests.add(inductor.source_hash.__wrapped__())
    assert len(digests) == 2


@pytest.mark.versions
def test_a_missing_hook_leaves_calls_and_one_warning(monkeypatch, new_version):
    monkeypatch.delattr(torch._inductor.lowering, "process_subgraph_nodes")
    compat.warn_once.cache_clear()
    case = make_case()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, sources = run_and_get_code(case.run, torch.compile(fused, fullgraph=True))
    assert_near(got, case.expected())
    assert "torch.ops.ep_ops.moe_forward.default(" in sources[0]
    assert sum("cannot hook into Inductor" in str(warning.message) for warning in caught) == 1
