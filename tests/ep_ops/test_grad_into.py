"""``grad_into`` and ``main_grad``: backward adds the weights' gradients to buffers, and leaves ``.grad`` alone."""

import copy
import functools
import re

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops.parallel import ExpertParallel, ExpertPlacement, place_experts
from tests.ep_ops.test_mixed_precision import WEIGHTS
from tests.support.gates import swiglu, unfused
from tests.support.oracle import assert_near, fused, make_case, relative_error
from tests.support.ranks import run_ranks

IDLE = 1


def case_with_an_idle_expert(**options):
    case = make_case(**options)
    case.ids[case.ids == IDLE] = 0
    return case


def accumulate(case, layer, buffers, **options):
    """Two forward passes and then their backward passes, as in a pipeline. Returns the other gradients."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in case.tensors.items()}
    for y in [layer(case.ids, **leaves, activation=case.activation, grad_into=buffers, **options) for _ in range(2)]:
        y.backward(case.dy)
    return {name: leaf.grad for name, leaf in leaves.items()}


def check(case, layer=fused, dtype=torch.float32, make=torch.Tensor.contiguous, **options):
    want = case.run(fused, **options)
    before = [torch.randn(case.tensors[name].shape).to(dtype) for name in WEIGHTS]
    for start in before:
        start[IDLE] = -0.0  # adding zero would clear the sign
    buffers = tuple(make(start.clone()) for start in before)
    grads, precision = accumulate(case, layer, buffers, **options), case.dy.dtype
    for name, buffer, start in zip(WEIGHTS, buffers, before, strict=True):
        assert grads.pop(name) is None and not buffer[IDLE].any()
        assert_near(buffer, start.double() + 2 * want[name].double(), precision)
    assert_near(grads, {name: 2 * want[name] for name in grads}, precision)
    return all(buffer[IDLE].signbit().all() for buffer in buffers)


@pytest.mark.parametrize(
    ("dtype", "buffer", "options"),
    [
        (torch.float32, torch.float32, {"plan": {"align": 4}}),
        (torch.bfloat16, torch.float32, {"recompute": True}),
        (torch.bfloat16, torch.bfloat16, {}),
        (torch.float16, torch.float32, {"make": lambda buffer: buffer.mT.contiguous().mT}),
        (torch.bfloat16, torch.float32, {"fp8": "blockwise"}),
        (torch.bfloat16, torch.bfloat16, {"fp8": "rowwise"}),
    ],
    ids=["fp32", "recompute", "bf16 buffers", "transposed", "blockwise", "rowwise"],
)
def test_the_gemm_adds_to_the_buffers_and_leaves_an_idle_expert_alone(backend, dtype, buffer, options, poisoned_memory):
    assert check(case_with_an_idle_expert(dtype=dtype, bias=True), dtype=buffer, **options)


@pytest.mark.parametrize("activation", ["swiglu", unfused(swiglu)], ids=["fused", "unfused"])
def test_the_gradient_of_a_16_bit_weight_is_not_rounded(backend, activation):
    case = make_case(dtype=torch.bfloat16, activation=activation)
    buffers = tuple(torch.zeros(case.tensors[name].shape) for name in WEIGHTS)
    accumulate(case, fused, buffers)
    assert all(relative_error(buffer, buffer.bfloat16()) > 0 for buffer in buffers)


def checkpointed(layer, reentrant=False):
    def run(ids, x, **rest):
        return checkpoint(lambda x: layer(ids, x, **rest), x, use_reentrant=reentrant)

    return run


def offloaded(layer):
    return lambda *args, **options: _with_copying_hooks(functools.partial(layer, *args, **options))


def _with_copying_hooks(run):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: copy.deepcopy(t.detach()), lambda t: t):
        return run()


ACTIVATIONS = pytest.mark.parametrize(
    "activation", ["swiglu", swiglu, unfused(swiglu)], ids=["named", "callable", "unfused"]
)


@ACTIVATIONS
@pytest.mark.parametrize("layer", [checkpointed(fused), checkpointed(fused, True), offloaded(fused)])
def test_with_checkpoints_and_hooks(layer, activation):
    check(case_with_an_idle_expert(activation=activation), layer, recompute=True)


@pytest.mark.versions
@ACTIVATIONS
@pytest.mark.parametrize("inner", [fused, checkpointed(fused)], ids=["plain", "checkpoint"])
def test_compiled_even_under_hooks_that_copy_saved_tensors(inner, activation):
    check(
        case_with_an_idle_expert(activation=activation),
        offloaded(torch.compile(inner, backend="aot_eager", fullgraph=True)),
    )


def assert_added_in_place(source):
    """Both GEMMs write to an input of the backward graph, and no kernel of Inductor's touches that."""
    targets = set(re.findall(r"add_weight_gradient\.default\(.*(primals_\d+)", source))
    assert len(targets) == 2 and not re.search(rf"cpp_fused\w*\(.*\b({'|'.join(targets)})\b", source)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("fp8", [None, "blockwise"])
def test_inductor_adds_in_place_to_views_of_one_flat_buffer(fp8):
    flat, places = torch.zeros(2**14), iter((64, 2**13))
    place = lambda buffer: flat[(at := next(places)) : at + buffer.numel()].view(buffer.shape).copy_(buffer)  # noqa: E731
    case, compiled = case_with_an_idle_expert(dtype=torch.bfloat16), torch.compile(fused, fullgraph=True)
    with torch._inductor.config.patch(force_disable_caches=True):
        untouched, sources = torch._inductor.utils.run_and_get_code(check, case, compiled, make=place, fp8=fp8)
    assert untouched
    assert_added_in_place(sources[-1])


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [None, "blockwise"])
def test_inductor_runs_the_triton_gemms_that_add(fp8):
    with ep_ops.testing.interpret():
        assert check(case_with_an_idle_expert(dtype=torch.bfloat16), torch.compile(fused, fullgraph=True), fp8=fp8)


def test_only_a_pass_that_wants_a_weights_gradient_adds_it():
    case = make_case()
    x, weights, w_in, w_out = (tensor.requires_grad_() for tensor in case.tensors.values())
    buffers = torch.zeros_like(w_in), torch.zeros_like(w_out)
    y = fused(case.ids, x, weights, w_in, w_out.detach(), grad_into=buffers)
    torch.autograd.grad(y, x, case.dy, retain_graph=True)
    assert not buffers[0].any()
    y.backward(case.dy)
    assert_near(buffers[0], case.run(fused)["w_in"])
    assert not buffers[1].any()
    fused(case.ids, x, weights, w_in, w_out, grad_into=(buffers[0], None)).backward(case.dy)
    assert w_in.grad is None and w_out.grad is not None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b: a, TypeError, "must be a pair of tensors"),
        (lambda a, b: (a, 0.0), TypeError, r"grad_into\[1\] must be a tensor"),
        (lambda a, b: (b, a), ValueError, r"grad_into\[0\] has shape \(4, 24, 20\), but its weight has \(4, 40, 24\)"),
        (lambda a, b: (a.half(), b), ValueError, r"has dtype torch\.float16; use float32"),
        (lambda a, b: (a, b.to("meta")), ValueError, "is on meta"),
        (lambda a, b: (a.requires_grad_(), b), ValueError, "requires a gradient"),
        (lambda a, b: (a[:1].expand_as(a), b), ValueError, "must be contiguous"),
    ],
)
def test_a_bad_buffer_is_refused_by_name(change, error, message):
    case = make_case()
    with pytest.raises(error, match=message):
        accumulate(case, fused, change(*(torch.zeros_like(case.tensors[name]) for name in WEIGHTS)))


def test_a_buffer_that_is_freed_before_backward_and_what_cannot_write_to_one_raise():
    case = make_case()
    x, weights, w_in, w_out = (tensor.requires_grad_() for tensor in case.tensors.values())
    buffers = torch.zeros_like(w_in), torch.zeros_like(w_out)
    layer = functools.partial(fused, case.ids, x, weights, w_out=w_out, grad_into=buffers)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(w_in), x, case.dy, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda w: layer(w).sum())(w_in)
    y = layer(w_in)
    buffers[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage has 0"):
        y.backward(case.dy)


def pair(**options):
    """A module with main_grad, and its twin without."""
    torch.manual_seed(0)
    moe, twin = (ep_ops.nn.MoE(8, 4, 4, 2, main_grad=wanted, bias=True, **options) for wanted in (True, False))
    twin.load_state_dict(moe.state_dict())
    return moe, twin


def compare(moe, twin, run=None, x=None):
    x = torch.randn(3, 5, 8) if x is None else x
    for _ in range(2):
        for module in (moe if run is None else run, twin):
            module(x.clone().requires_grad_()).square().sum().backward()
    for (name, parameter), other in zip(moe.named_parameters(), twin.parameters(), strict=True):
        in_buffer = name in ("experts.w_in", "experts.w_out")
        assert (parameter.grad is None) == in_buffer
        got, want = (
            getattr(grad, "full_tensor", grad.clone)()
            for grad in (parameter.main_grad if in_buffer else parameter.grad, other.grad)
        )
        assert_near(got, want, name=name)


def test_a_module_keeps_its_main_grad_however_it_is_made():
    moe, twin = pair()
    on_meta, assigned = (ep_ops.nn.MoE(8, 4, 4, 2, main_grad=True, bias=True, device="meta") for _ in range(2))
    on_meta.to_empty(device="cpu").load_state_dict(moe.state_dict())
    assigned.load_state_dict(copy.deepcopy(moe.state_dict()), assign=True)
    for module in (copy.deepcopy(moe), on_meta, assigned):
        compare(module, copy.deepcopy(twin))
    assert moe.bfloat16().experts.w_in.main_grad.dtype == torch.float32
    assert moe.state_dict().keys() == twin.state_dict().keys()
    moe.experts.w_out.main_grad = None
    with pytest.raises(ValueError, match="has no main_grad"):
        moe(torch.randn(2, 8).bfloat16())


def assert_keeps_its_buffer(moe):
    """Through each conversion, the buffer stays itself, with its sums, and stays ``.grad``."""
    buffer = moe.experts.w_in.grad = moe.experts.w_in.main_grad.fill_(3)
    state = copy.deepcopy(moe.state_dict())
    for convert in (
        lambda: moe.to("cpu"),
        lambda: moe.to_empty(device="cpu"),
        lambda: moe.load_state_dict(state),
        lambda: moe.load_state_dict(state, assign=True),
    ):
        convert()
        assert moe.experts.w_in.main_grad is buffer and moe.experts.w_in.grad is buffer
    assert moe.bfloat16().experts.w_in.main_grad is buffer and moe.experts.w_in.grad is None
    assert buffer.dtype == torch.float32 and (buffer == 3).all()


@pytest.mark.parametrize("swap", [False, True])
def test_a_conversion_leaves_main_grad_alone(swap, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    assert_keeps_its_buffer(pair()[0])


def test_an_optimizer_that_would_skip_the_experts_raises_before_it_steps():
    moe, _ = pair()
    optimizer, weights = torch.optim.SGD(moe.parameters(), 0.1), (moe.experts.w_in, moe.experts.w_out)
    for weight in weights:
        weight.grad = weight.main_grad
    for set_to_none in (False, True):
        before = weights[0].clone()
        moe(torch.randn(5, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        assert not torch.equal(before, weights[0])
    moe(torch.randn(5, 8)).sum().backward()
    before = copy.deepcopy(moe.state_dict())
    with pytest.raises(RuntimeError, match="SGD would skip the experts"):
        optimizer.step()
    torch.testing.assert_close(moe.state_dict(), before, rtol=0, atol=0)


def test_lora_frees_the_buffers_of_the_weights_that_it_freezes():
    moe, _ = pair()
    moe.experts.add_lora(2, 2.0)
    moe.float()(torch.randn(5, 8)).sum().backward()
    assert moe.experts.w_in.main_grad is None and moe.experts.lora_b_out.grad.any()


def test_a_buffer_that_a_compiled_function_makes_is_refused():
    def layer(ids, w_in, **rest):
        return fused(ids, w_in=w_in, **rest, grad_into=(torch.zeros_like(w_in), None))

    with pytest.raises(Exception, match="made inside the compiled function"):
        make_case().run(torch.compile(layer, backend="aot_eager", fullgraph=True))


def test_a_node_that_is_called_inside_another_backward_pass_gives_every_gradient():
    case, got = make_case(), []
    y = fused(case.ids, *(tensor.clone().requires_grad_() for tensor in case.tensors.values()))
    other = torch.ones(1, requires_grad=True) * 1
    other.register_hook(lambda _: got.extend(y.grad_fn.apply(case.dy, None)))
    other.backward()
    want = case.run(fused)
    grads = dict(zip(case.tensors, (grad for grad in got if grad is not None), strict=True))
    assert_near(grads, {name: want[name] for name in grads})


def test_compiled_layers_share_a_graph_and_each_adds_to_its_own_buffer():
    run = torch.compile(lambda module, x: module(x), backend="aot_eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        moe, twin = pair()
        with torch.compiler.set_stance(stance):
            compare(moe, twin, functools.partial(run, moe))


def sharded_pair(mesh, **style):
    moe, twin = pair()
    for module in (moe, twin):
        parallelize_module(module, mesh, ExpertParallel(**style))
    torch.manual_seed(mesh.get_local_rank())
    return moe, twin


def _on_ranks(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    for style in ({}, {"chunks": 2, "grad_reduce": "sum"}, {"weight_mesh": mesh}, {"slots_per_rank": 3}):
        moe, twin = sharded_pair(mesh["ep"], **style)
        compare(moe, twin)
        for module in (moe, twin) if "weight_mesh" not in style else ():  # the buffers must follow their experts
            place_experts(
                module, ExpertPlacement([[3, 0, 1], [2, 3, 0]] if "slots_per_rank" in style else [[3, 0], [1, 2]])
            )
        compare(moe, twin)
    assert_keeps_its_buffer(sharded_pair(mesh["ep"])[0])
    moe, _ = sharded_pair(mesh["ep"])
    fully_shard(moe.experts, mesh=mesh["tp"])
    with pytest.raises(ValueError, match="FSDP reduces only"):
        moe(torch.randn(2, 8))


@pytest.mark.versions
def test_across_ranks():
    run_ranks(4, _on_ranks)


def _compiled_on_ranks(rank, style):
    moe, twin = sharded_pair(init_device_mesh("cpu", (2,)), **style)
    compare(moe, twin, offloaded(torch.compile(moe, fullgraph=True)))


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("style", [{}, {"slots_per_rank": 3}], ids=["in order", "spare slots"])
def test_across_ranks_under_inductor(style):
    run_ranks(2, _compiled_on_ranks, style)


def test_a_snapshot_shows_both_gemms_and_they_wait_for_no_device():
    (moe, _), x = pair(), torch.randn(5, 8)
    graphs = ep_ops.testing.capture(moe, x)
    assert graphs.backward.count("add_weight_gradient") == 2
    assert graphs.saved_bytes == ep_ops.testing.capture(pair()[1], x).saved_bytes
    ep_ops.testing.assert_no_host_read(moe, x)
