"""``torch.func`` and forward-mode AD: right on one rank, and otherwise an error that names the limit."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils import _pytree as pytree

import ep_ops
from ep_ops.lowering.torch_private import functorch
from tests.support.gates import fusions
from tests.support.oracle import GPT_OSS, activate, assert_near, fused, make_case
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.versions


def dense(ids, x, weights, w_in, w_out, b_in, b_out, activation="swiglu"):
    """The layer in aten ops that every transform takes."""
    chosen = ids.clamp(min=0)
    pre = torch.einsum("tkfd,td->tkf", w_in[chosen], x) + b_in[chosen]
    hidden = func.vmap(func.vmap(lambda row: activate(row, activation)))(pre)
    out = torch.einsum("tkdf,tkf->tkd", w_out[chosen], hidden) + b_out[chosen]
    return (out * torch.where(ids >= 0, weights, 0)[..., None]).sum(1)


def composed(ids, x, weights, w_in, w_out, b_in, b_out, activation="swiglu"):
    """Without ``F.silu``, whose backward has no tangent in torch."""
    plan = ep_ops.make_plan(ids, w_in.shape[0], align=4)
    gate, up = ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in.mT, plan.offsets, bias=b_in).chunk(2, 1)
    out = ep_ops.grouped_mm(gate * gate.sigmoid() * up, w_out.mT, plan.offsets, bias=b_out)
    return ep_ops.combine(out, plan, weights)


def like(tree, seed=1, batch=()):
    generator = torch.Generator().manual_seed(seed)
    return pytree.tree_map(lambda t: torch.randn(*batch, *t.shape, generator=generator, dtype=t.dtype), tree)


def loss(f):
    return lambda p: f(p).sin().sum()


def jvp(f, seed=1):
    return lambda p: func.jvp(f, (p,), (like(p, seed),))[1]


def constant_jvp(f, p, seed=1):
    tangent = like(p, seed)
    return lambda p: func.jvp(f, (p,), (tangent,))[1]


def with_duals(f, p):
    with forward_ad.dual_level():
        duals = pytree.tree_map(lambda t, d: forward_ad.make_dual(t.detach().requires_grad_(), d), p, like(p))
        return pytree.tree_map(lambda out: forward_ad.unpack_dual(out).tangent, f(duals))


def backward_of(f, **options):
    def run(p):
        leaves = {name: t if t.requires_grad else t.detach().requires_grad_() for name, t in p.items()}
        return torch.autograd.grad(loss(f)(leaves), list(leaves.values()), **options)

    return run


def dual_gradient(f, p):
    """A backward pass whose forward had no tangent."""
    leaves = pytree.tree_map(lambda t: t.detach().requires_grad_(), p)
    y = f(leaves)
    return with_duals(lambda dy: torch.autograd.grad(y, list(leaves.values()), dy), like(y.detach(), 2))


def batched_gradients(f, p):
    leaves = pytree.tree_map(lambda t: t.detach().requires_grad_(), p)
    y = f(leaves)
    dy, inputs = like(y.detach(), batch=(3,)), list(leaves.values())
    by_func = func.vmap(lambda one: torch.autograd.grad(y, inputs, one, retain_graph=True))(dy)
    return by_func, torch.autograd.grad(y, inputs, dy, is_grads_batched=True)


def of(name, f, p):
    return lambda value: f(p | {name: value})


TRANSFORMS = {
    "grad": lambda f, p: func.grad(loss(f))(p),
    "vjp": lambda f, p: func.vjp(f, p)[1](like(p["x"])),
    "jvp": lambda f, p: jvp(f)(p),
    "jvp by each": lambda f, p: [jvp(of(name, f, p))(p[name]) for name in p],
    "vmap": lambda f, p: func.vmap(f)(like(p, batch=(3,))),
    "vmap of each": lambda f, p: [func.vmap(of(n, f, p), -1)(like(p[n], batch=(2,)).movedim(0, -1)) for n in p],
    "vmap of vmap": lambda f, p: func.vmap(func.vmap(f))(like(p, batch=(2, 2))),
    "vmap of grad": lambda f, p: func.vmap(func.grad(loss(f)))(like(p, batch=(2,))),
    "grad of vmap": lambda f, p: func.grad(loss(func.vmap(f)))(like(p, batch=(2,))),
    "jvp of vmap": lambda f, p: jvp(func.vmap(f))(like(p, batch=(2,))),
    "grad of grad": lambda f, p: func.grad(lambda p: sum(g.cos().sum() for g in func.grad(loss(f))(p).values()))(p),
    "jvp of grad": lambda f, p: jvp(func.grad(loss(f)))(p),
    "grad of jvp": lambda f, p: func.grad(loss(constant_jvp(f, p)))(p),
    "jvp of jvp": lambda f, p: jvp(constant_jvp(f, p, 2))(p),
    "jacobians": lambda f, p: [jacobian(of("x", f, p))(p["x"]) for jacobian in (func.jacrev, func.jacfwd)],
    "hessian": lambda f, p: func.hessian(loss(of("weights", f, p)))(p["weights"]),
    "linearize": lambda f, p: func.linearize(of("x", f, p), p["x"])[1](like(p["x"])),
    "backward of vmap": lambda f, p: backward_of(func.vmap(f))(like(p, batch=(2,))),
    "backward of jvp": lambda f, p: backward_of(constant_jvp(f, p))(p),
    "duals": with_duals,
    "duals through backward": lambda f, p: with_duals(backward_of(f, create_graph=True), p),
    "a dual gradient": dual_gradient,
    "batched gradients": batched_gradients,
}


def assert_same(got, want, dtype):
    got, want = pytree.tree_leaves(got), pytree.tree_leaves(want)
    assert want
    for one, other in zip(got, want, strict=True):
        assert other.any()
        assert_near(one, other, dtype)


def compare(transform, layer, dtype, activation="swiglu"):
    case = make_case(T=4, D=5, F=3, E=3, dtype=dtype, activation=activation, bias=True, seed=3)
    assert (case.ids < 0).any()
    p = {name: tensor.nan_to_num() for name, tensor in case.tensors.items()}
    got, want = (transform(lambda p, f=f: f(case.ids, **p, activation=activation), p) for f in (layer, dense))
    assert_same(got, want, dtype)


@pytest.mark.parametrize("layer", [fused, composed])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_on_aten_ops(name, layer):
    compare(TRANSFORMS[name], layer, torch.float64)


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap"])
def test_on_every_backend(backend, name):
    compare(TRANSFORMS[name], fused, torch.float32)


@pytest.mark.parametrize("activation", ["geglu", "relu2", "gelu", GPT_OSS, lambda pre: pre[:, :3].sin() * pre[:, 3:]])
@pytest.mark.parametrize("name", ["jvp of grad", "backward of vmap"])
def test_every_activation_with_recompute(name, activation):
    compare(TRANSFORMS[name], functools.partial(fused, recompute=True), torch.float64, activation)


def _scaled(pre):
    return pre[:, :3].tanh() * pre[:, 3:] * torch.linspace(0.5, 2, 3)


def _not_pointwise(pre):
    return pre[:, :3].softmax(1) * pre[:, 3:]


def _keeping(pre):
    _keeping.kept = pre[:, :3].tanh()
    return _keeping.kept * pre[:, 3:]


@pytest.mark.parametrize("activation", [_scaled, _not_pointwise, _keeping])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_callable(name, activation):
    compare(TRANSFORMS[name], fused, torch.float32, activation)


@pytest.mark.parametrize("name", ["vmap", "grad", "vmap of grad", "jvp"])
def test_a_callable_that_captures_a_transformed_tensor(name):
    case = make_case(T=4, D=5, F=3, E=3, bias=True, holes=False)

    def through(layer):
        def f(p):
            gate = lambda pre: pre[:, :3].tanh() * pre[:, 3:] * p["scale"]  # noqa: E731
            return layer(case.ids, **case.tensors | {"x": p["x"]}, activation=gate)

        return TRANSFORMS[name](f, {"x": case.tensors["x"], "scale": torch.linspace(0.5, 2, 3)})

    got, notes = fusions(through, fused)
    assert notes[0][1] == "fused"
    assert_same(got, through(dense), torch.float32)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        *((name, "aot_eager") for name in ("grad", "jvp", "vmap", "jvp of grad")),
        *(("jvp", "eager"), ("duals", "eager"), ("duals", "aot_eager")),
        pytest.param("vmap of grad", "inductor", marks=pytest.mark.slow),
    ],
)
def test_under_torch_compile(name, compiler, monkeypatch):
    monkeypatch.setattr(functorch, "_graphs_have_duals", False)

    def duals(f, p, tangents):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f({n: forward_ad.make_dual(p[n], tangents[n]) for n in p})).tangent

    forms = {
        "grad": lambda f, p, _: func.grad(loss(f))(p),
        "jvp": lambda f, p, tangents: func.jvp(f, (p,), (tangents,))[1],
        "vmap": lambda f, p, other: func.vmap(f)({n: torch.stack([p[n], other[n]]) for n in p}),
        "jvp of grad": lambda f, p, tangents: func.jvp(func.grad(loss(f)), (p,), (tangents,))[1],
        "vmap of grad": lambda f, p, other: forms["vmap"](func.grad(loss(f)), p, other),
        "duals": duals,
    }
    case = make_case(T=4, D=5, F=3, E=3, bias=True, holes=False)
    compiled, inputs = torch.compile(forms[name], backend=compiler, fullgraph=True), (case.tensors, like(case.tensors))
    got = compiled(lambda p: fused(case.ids, **p), *inputs)
    assert_same(got, forms[name](lambda p: dense(case.ids, **p), *inputs), torch.float32)


def test_each_element_may_have_a_plan_of_its_own():
    case = make_case(bias=True)
    ids, p = torch.randint(-1, 4, (3, *case.ids.shape)), case.tensors | {"weights": torch.rand(case.ids.shape)}
    for layer in (fused, composed):
        got, want = (
            func.vmap(func.grad_and_value(lambda p, ids, f=f: f(ids, **p).square().sum()), (None, 0))(p, ids)
            for f in (layer, dense)
        )
        assert_same(got, want, torch.float32)
    plans = func.vmap(lambda ids: ep_ops.make_plan(ids, 4))(ids)
    assert torch.equal(
        func.vmap(ep_ops.dispatch, (None, 0))(p["x"], plans)[2], ep_ops.dispatch(p["x"], ep_ops.make_plan(ids[2], 4))
    )
    with pytest.raises(ValueError, match="topk_ids"):
        func.vmap(lambda ids: ep_ops.make_plan(ids, 3))(ids)


def test_a_batch_of_no_elements():
    case = make_case()
    x = case.tensors.pop("x")
    got = func.vmap(lambda ids, x: fused(ids, x, **case.tensors))(case.ids[None][:0], x[None][:0])
    assert got.shape == (0, *x.shape)


def test_padding():
    def f(rows, offsets):
        return ep_ops.unpad_groups(ep_ops.pad_groups(rows, offsets, 4)[0].sin(), offsets, 4, 5)

    rows, offsets = torch.randn(2, 5, 3), torch.tensor([[1, 5], [3, 4]])
    real = (torch.arange(5) < offsets[:, 1:])[..., None]
    assert_near(func.vmap(func.grad(lambda *args: f(*args).sum()))(rows, offsets), rows.cos() * real)
    assert_near(jvp(lambda rows: func.vmap(f)(rows, offsets))(rows), like(rows) * rows.cos() * real)


OPTIONS = {"bias": True, "shared_hidden_dim": 4, "shared_gate": True, "selection_bias": True, "z_loss": 0.1}
GROUPED = {"expert_groups": 2, "top_groups": 1, "expert_capacity_factor": 1.0, "drop_by": "score"}


def module_loss(moe, parameters, x):
    y, routing = func.functional_call(moe, parameters, (x,), {"return_routing": True})
    return y.square().sum() + routing.aux_loss


def counters(moe):
    return moe.router.counts, moe.experts.recv_counts


@pytest.mark.long
@pytest.mark.parametrize(("options", "compiled"), [({}, False), (GROUPED, False), (GROUPED, True)])
def test_a_modules_gradients_for_each_sample(options, compiled):
    moe, x = ep_ops.nn.MoE(6, 4, 4, 2, **OPTIONS, **options), torch.randn(2, 5, 6)
    plain = copy.deepcopy(moe)
    per_sample = func.vmap(func.grad(functools.partial(module_loss, moe)), (None, 0))
    run = torch.compile(per_sample, backend="aot_eager", fullgraph=True) if compiled else per_sample
    got = run({name: parameter.detach() for name, parameter in moe.named_parameters()}, x)
    want = [torch.autograd.grad(module_loss(plain, {}, sample), list(plain.parameters())) for sample in x]
    assert_same(list(got.values()), [torch.stack(grads) for grads in zip(*want, strict=True)], torch.float32)
    assert_same(counters(moe), counters(plain), torch.float64)


def test_a_modules_tangent():
    moe, x = ep_ops.nn.MoE(6, 4, 4, 2, **OPTIONS).double(), torch.randn(5, 6, dtype=torch.float64)
    inputs = (dict(moe.named_parameters()), x)
    _, got = func.jvp(functools.partial(module_loss, moe), inputs, like(inputs))
    grads = torch.autograd.grad(module_loss(moe, {}, x.requires_grad_()), pytree.tree_leaves(inputs))
    assert_near(got, sum((g * t).sum() for g, t in zip(grads, pytree.tree_leaves(like(inputs)), strict=True)))
    assert moe.router.counts.sum() == moe.experts.recv_counts.sum() == 2 * 5 * 2


def test_an_ensemble_counts_for_each_member():
    members, x = [ep_ops.nn.MoE(6, 4, 4, 2, **OPTIONS) for _ in range(3)], torch.randn(5, 6)
    parameters, buffers = func.stack_module_state(members)
    got = func.vmap(lambda *state: func.functional_call(members[0], state, (x,)))(parameters, buffers)
    assert_near(got, torch.stack([member(x) for member in members]))
    for name in ("router.counts", "experts.recv_counts"):
        assert torch.equal(buffers[name], torch.stack([member.get_buffer(name) for member in members]))


def test_functionalize():
    moe, x = ep_ops.nn.MoE(6, 4, 4, 2, **OPTIONS), torch.randn(5, 6)
    buffers = {name: buffer.clone() for name, buffer in moe.named_buffers()}
    with torch.no_grad():
        got = func.functionalize(lambda buffers, x: func.functional_call(moe, buffers, (x,)))(buffers, x)
    assert torch.equal(got, moe(x))
    torch.testing.assert_close(buffers, dict(moe.named_buffers()))


def test_autocast():
    moe, x = ep_ops.nn.MoE(16, 8, 4, 2), torch.randn(2, 5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        got = func.vmap(func.grad(lambda x: moe(x).square().sum()))(x)
        (want,) = torch.autograd.grad(moe(x.requires_grad_()).square().sum(), x)
    assert_near(got, want, torch.bfloat16)


def fp8_layers():
    case = make_case(D=32, F=32, holes=False)
    x, offsets = case.tensors.pop("x"), torch.tensor([3, 3, 8, 13])
    cached = ep_ops.nn.Experts(4, 32, 32, fp8="blockwise")
    cached.refresh_fp8_cache()
    frozen = ep_ops.fp8.quantize(case.tensors["w_in"], (1, -1))
    return x, [
        lambda x: fused(case.ids, x, **case.tensors, fp8="rowwise"),
        lambda x: fused(case.ids, x, **case.tensors, fp8="mxfp8", activation=lambda pre: F.silu(pre[:, :32])),
        lambda x: fused(case.ids, x, **case.tensors | {"w_in": frozen}),
        lambda x: ep_ops.grouped_mm(x, case.tensors["w_out"], offsets, fp8="blockwise"),
        lambda x: cached(x, case.ids, case.tensors["weights"]),
    ]


def test_vmap_through_fp8_has_the_bits_of_a_loop():
    x, layers = fp8_layers()
    batch = like(x, batch=(2,)).requires_grad_()
    for layer in layers:
        got, want = func.vmap(layer)(batch), torch.stack([layer(x) for x in batch])
        assert torch.equal(got, want)
        assert torch.equal(*(torch.autograd.grad(y.square().sum(), batch)[0] for y in (got, want)))


@pytest.mark.parametrize("name", ["grad", "vjp", "jvp", "duals", "grad of vmap"])
def test_differentiating_through_fp8_names_the_limit(name):
    x, layers = fp8_layers()
    for layer in layers:
        with pytest.raises(NotImplementedError, match="only vmap works through FP8"):
            TRANSFORMS[name](lambda p, layer=layer: layer(p["x"]), {"x": x})


def test_a_quantized_tensor_is_no_input_or_result():
    case = make_case()
    weights = ep_ops.fp8.quantize(case.tensors.pop("w_in")[None], (1, -1))
    for call in (
        lambda: func.vmap(lambda w_in: fused(case.ids, w_in=w_in, **case.tensors))(weights),
        lambda: func.vmap(lambda x: ep_ops.fp8.quantize(x, (1, -1)))(case.dy[None]),
        lambda: func.vmap(lambda x: ep_ops.fp8.quantize(x, (1, -1)).mT.scale)(case.dy[None]),
        lambda: func.grad(lambda x: (ep_ops.fp8.quantize(x, (1, -1)).mT.scale * x).sum())(case.dy),
    ):
        with pytest.raises(NotImplementedError, match=r"Under torch\.func it must be captured"):
            call()


def _across_ranks(rank):
    case, mesh, group = make_case(E=2, holes=False), init_device_mesh("cpu", (2,)), dist.group.WORLD
    x, plan = case.tensors.pop("x"), ep_ops.make_plan(case.ids, 4, group=group)
    sharded = parallelize_module(ep_ops.nn.MoE(24, 8, 4, 2), mesh, ep_ops.parallel.ExpertParallel())
    router, splits = ep_ops.nn.Router(24, 4, 2, group=group), torch.tensor([6, 7])
    replicated = {name: distribute_tensor(tensor, mesh, [Replicate()]) for name, tensor in case.tensors.items()}
    layers = [
        sharded,
        lambda x: router(x).aux_loss * x,
        lambda x: ep_ops.combine(ep_ops.dispatch(x, plan), plan),
        lambda x: ep_ops.all_to_all_2d(x, splits, group, out_rows=16)[0][:13],
        *(
            lambda x, options=options: ep_ops.fused_moe(x, plan, *case.tensors.values(), **options)
            for options in ({}, {"shared": torch.sin}, {"fp8": "rowwise"}, {"fp8": "rowwise", "shared": torch.sin})
        ),
    ]
    for layer in layers:
        for name in ("grad", "vjp", "jvp", "vmap", "duals"):
            with pytest.raises(NotImplementedError, match="on one rank only"):
                TRANSFORMS[name](lambda p, layer=layer: layer(p["x"]), {"x": x})
        assert layer(x).isfinite().all()  # the group is still usable
    with pytest.raises(NotImplementedError, match="on one rank only"):
        func.grad(lambda p: func.functional_call(sharded, p, (x,)).sum())(dict(sharded.named_parameters()))
    with pytest.raises(NotImplementedError, match="on one rank only"):
        func.grad(lambda x: fused(case.ids, x, **replicated | {"weights": case.tensors["weights"]}).sum())(x)


def test_across_ranks_every_transform_names_the_limit():
    run_ranks(2, _across_ranks)
