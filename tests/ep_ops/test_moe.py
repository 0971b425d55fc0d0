"""The whole layer, fused and composed, against a per-token loop in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ep_ops
from ep_ops.testing._replay import _kernel_of
from tests.conftest import on_backend
from tests.support.gates import swiglu, unfused
from tests.support.oracle import GPT_OSS, assert_near, composed, fused, make_case, per_token

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", [fused, composed])
@pytest.mark.parametrize(
    "shape", [{"T": 13, "D": 100, "F": 20}, {"T": 150, "D": 72, "F": 136, "E": 2}], ids=["few rows", "several tiles"]
)
def test_outputs_and_gradients(backend, poisoned_memory, layer, dtype, shape):
    case = make_case(**shape, dtype=dtype, bias=True)
    assert_near(case.run(layer, plan={"align": 8, "pad_empty": True}), case.expected(), dtype)


def sine_gate(pre):
    return pre[:, ::2].sin() * pre[:, 1::2]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "activation",
    [
        "geglu",
        "relu2",
        "gelu",
        GPT_OSS,
        ep_ops.Activation("geglu", approximate="tanh", limit=0.5),
        ep_ops.Activation("gelu", approximate="tanh"),
        sine_gate,
    ],
    ids=["geglu", "relu2", "gelu", "gpt-oss", "clamped geglu", "tanh gelu", "callable"],
)
def test_activations(backend, activation, recompute):
    case = make_case(T=7, activation=activation, bias=recompute)
    assert_near(case.run(fused, recompute=recompute), case.expected())


def test_a_slot_of_no_route_adds_nothing(backend):
    case = make_case(T=2, E=3, holes=False)
    case.ids = torch.tensor([[-1, 1], [0, 2]])
    case.tensors["weights"][0, 0] = torch.nan
    got = case.run(fused)
    assert_near(got, case.expected())
    assert got["weights"][0, 0] == 0


def test_an_idle_expert_gets_exact_zeros_and_is_never_read(backend, poisoned_memory):
    case = make_case(T=3, K=1, E=3, bias=True, holes=False)
    case.ids = torch.tensor([[0], [2], [0]])
    want = case.expected()
    case.tensors["w_in"][1] = case.tensors["w_out"][1] = torch.nan
    got = case.run(fused)
    assert_near(got, want)
    assert not any(got[name][1].any() for name in ("w_in", "w_out", "b_in", "b_out"))


def test_a_sparse_step_after_a_full_one(backend):
    case = make_case(holes=False)
    case.run(fused)
    case.ids[1:], case.ids[5, 0] = -1, 2
    assert_near(case.run(fused), case.expected())


@pytest.mark.parametrize("layer", [fused, composed])
@pytest.mark.parametrize("zero", ["T", "K", "D", "F"])
def test_zero_sizes(backend, poisoned_memory, layer, zero):
    case = make_case(**{"T": 3, zero: 0}, bias=True)
    assert_near(case.run(layer, plan={"align": 2, "pad_empty": True}), case.expected())


@pytest.mark.parametrize("activation", ["swiglu", GPT_OSS], ids=["stacked", "interleaved"])
def test_any_strides(backend, activation):
    case = make_case(bias=True, activation=activation)
    want = case.expected()
    case.tensors = {name: tensor.mT.contiguous().mT for name, tensor in case.tensors.items()}
    case.dy = case.dy.T.contiguous().T
    got = case.run(fused)
    assert_near(got, want)
    assert got["w_in"].mT.is_contiguous() and got["w_out"].mT.is_contiguous()
    case.tensors = {name: F.pad(tensor, (1, 2))[..., 1:-2] for name, tensor in case.tensors.items()}
    case.dy = torch.ones(()).expand(case.dy.shape)  # as from y.sum().backward()
    assert_near(case.run(fused), case.expected())


@pytest.mark.parametrize("trained", ["x", "weights", "w_in", "w_out", "b_in", "b_out"])
def test_one_gradient_alone(backend, trained):
    case = make_case(T=5, bias=True)
    want = case.expected()[trained]
    case.tensors[trained].requires_grad_()
    fused(case.ids, **case.tensors).backward(case.dy)
    assert_near(case.tensors[trained].grad, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_routing_weights_in_a_dtype_of_their_own(backend, dtype):
    case = make_case(T=5)
    case.tensors["weights"] = case.tensors["weights"].to(dtype)
    got = case.run(fused)
    assert got["y"].dtype == torch.float32 and got["weights"].dtype == dtype
    assert_near(got, case.expected())


@pytest.mark.parametrize("layer", [fused, composed])
@pytest.mark.parametrize("narrow", [("x",), ("w_in", "w_out", "b_in")])
def test_autocast(backend, layer, narrow):
    case = make_case(T=5, bias=True)
    case.tensors |= {name: case.tensors[name].bfloat16() for name in narrow}
    with torch.autocast("cpu", torch.bfloat16):
        got = case.run(layer)
        assert ep_ops.dispatch(case.dy, ep_ops.make_plan(case.ids, 4)).dtype == torch.float32
    assert got["y"].dtype == torch.bfloat16
    assert all(got[name].dtype == tensor.dtype for name, tensor in case.tensors.items())
    assert_near(got, case.expected(), torch.bfloat16)


@pytest.mark.parametrize("layer", [fused, composed])
def test_the_same_bits_on_every_run(backend, layer):
    case = make_case(T=40, dtype=torch.bfloat16)
    torch.testing.assert_close(case.run(layer), case.run(layer), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        (lambda x: x[:, :1], "shared has 1 columns, but x has 24"),
        (lambda x: x[:1], "shared has 1 tokens, but x has 13"),
        (lambda x: x[0], r"shared must have shape \[T, D\]"),
        (lambda x: x[None], r"shared must have shape \[T, D\]"),
        (lambda x: x.long(), "shared has dtype torch.int64"),
        (lambda x: 1.0, "shared must be a tensor"),
        (lambda x: None, "shared must be a tensor"),
        (torch.ones(13, 24), "shared must be a function"),
    ],
)
def test_a_shared_experts_result_is_never_broadcast_or_dropped(shared, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_case().run(fused, shared=shared)


def test_cpu_experts_with_more_rows_than_one_block():
    case = make_case(T=1500, D=8, F=8, E=2, K=3, dtype=torch.bfloat16, bias=True)
    with ep_ops.backend("reference"):
        want = case.run(fused)
    for layer in (fused, composed):
        assert_near(case.run(layer), want, torch.bfloat16)


@pytest.mark.parametrize("backend_name", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("dim", "wide"), [(7168, 4096), (6144, 4096), (2048, 1536), (4096, 3072), (6144, 5120)])
def test_real_widths(backend_name, dim, wide):
    # The weights are views that repeat a short random sequence, so they take no time to make.
    noise = (torch.randn(3 * (dim + wide)) / dim**0.5).bfloat16()
    w_in, w_out = noise.as_strided((1, wide, dim), (0, 2, 1)), noise.as_strided((1, dim, wide // 2), (0, 2, 1))
    x, ids, weights = torch.randn(1, dim).bfloat16(), torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
    with on_backend(backend_name):
        got = fused(ids, x, weights, w_in, w_out)
    assert_near(got, per_token(ids, x.double(), weights.double(), w_in.double(), w_out.double()))


@pytest.mark.parametrize("recompute", [False, True])
def test_backward_keeps_no_rows(recompute):
    case = make_case(T=64, D=48, F=16, K=4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        case.run(fused, recompute=recompute)
    inputs = {tensor.data_ptr() for tensor in case.tensors.values()}
    extra = [tuple(t.shape) for t in saved if t.is_floating_point() and t.data_ptr() not in inputs]
    assert extra == ([] if recompute else [(256, 32)])


def test_what_backward_keeps_is_written_in_full(backend, poisoned_memory):
    case, saved = make_case(T=40, holes=False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        case.run(fused, plan={"align": 16})
    assert saved and all(tensor.isfinite().all() for tensor in saved)


class Allocations(TorchDispatchMode):
    """Records the size of every new tensor that a kernel makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ep_ops":
            with self:
                return _kernel_of(op)(*args)
        out = op(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not any(result.alias_info for result in op._schema.returns):
            self.sizes.append(out.numel())
        return out


def test_the_cpu_path_makes_nothing_as_large_as_the_rows():
    case = make_case(T=256, D=64, F=4, E=8, K=8)
    with Allocations() as allocations:
        case.run(fused)
    assert 256 * 64 <= max(allocations.sizes) < 256 * 8 * 64 / 4


def test_no_weight_is_copied_for_its_strides():
    case = make_case(T=4, D=64, F=32, E=8)
    case.tensors = {name: F.pad(tensor.mT, (0, 8))[..., :-8].mT for name, tensor in case.tensors.items()}
    with Allocations() as allocations:
        fused(case.ids, **case.tensors)
    assert max(allocations.sizes) < 64 * 32


def test_planning_memory_is_linear_in_routes_and_experts():
    ids = torch.randint(1024, (4096, 8))
    with Allocations() as allocations:
        ep_ops.make_plan(ids, 1024)
    assert max(allocations.sizes) <= ids.numel() + 1024


@pytest.mark.versions
@pytest.mark.parametrize("fp8", [None, "rowwise"])
@pytest.mark.parametrize("activation", [swiglu, unfused(swiglu)])
def test_recompute_with_a_callable(activation, fp8):
    case = make_case(activation=activation)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_near(case.run(compiled, fp8=fp8, recompute=True), case.run(fused, fp8=fp8))
    w_in = case.tensors["w_in"].requires_grad_()
    y = fused(case.ids, **case.tensors, activation=case.activation, fp8=fp8, recompute=True)
    w_in.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
