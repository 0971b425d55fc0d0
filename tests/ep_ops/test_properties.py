"""Drawn sizes, dtypes, strides, alignments, ids, activations and recipes. Every run sees the same draws."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ep_ops
from tests.conftest import on_backend
from tests.ep_ops.fp8.support import E4M3, RECIPES
from tests.ep_ops.test_ops import Calls
from tests.ep_ops.test_plan import check_layout
from tests.support.oracle import GPT_OSS, TOLERANCE, composed, fused, make_case


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


BACKENDS = ("reference", "cpu", "triton")
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: F.pad(t, (1, 2))[..., 1:-2],
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}
plans = st.fixed_dictionaries({"align": st.sampled_from([1, 2, 5, 16]), "pad_empty": st.booleans()})
recipes = st.builds(
    ep_ops.fp8.Recipe,
    st.sampled_from(RECIPES),
    dtype=st.sampled_from(E4M3),
    grad_dtype=st.sampled_from([None, torch.float8_e5m2]),
)


@st.composite
def cases(
    draw,
    dtypes=(torch.float32, torch.bfloat16, torch.float16),
    activations=("swiglu", "geglu", "relu2", "gelu", GPT_OSS),
):
    case = make_case(
        T=draw(st.sampled_from([5, 0, 1, 19, 70])),
        D=draw(st.sampled_from([17, 0, 1, 32, 70])),
        F=draw(st.sampled_from([9, 0, 1, 16, 40])),
        E=draw(st.integers(1, 4)),
        K=draw(st.sampled_from([2, 0, 1, 5])),
        dtype=draw(st.sampled_from(dtypes)),
        activation=draw(st.sampled_from(activations)),
        bias=draw(st.booleans()),
        holes=draw(st.booleans()),
        seed=draw(st.integers(0, 99)),
    )

    def strided(tensor):
        return LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))](tensor)

    tensors = {name: strided(tensor) for name, tensor in case.tensors.items()}
    return dataclasses.replace(case, ids=strided(case.ids), tensors=tensors, dy=strided(case.dy))


def assert_agree(got, want, dtype):
    """As ``assert_near``, but a drawn tensor may be one number that cancels to nearly 0. Its terms are of size 1."""
    for name, value in want.items():
        assert got[name].shape == value.shape and got[name].dtype == value.dtype, name
        error = (got[name].double() - value.double()).norm()
        assert error <= TOLERANCE[dtype] * max(value.double().norm(), 1), name


@examples(40)
@given(st.integers(0, 140), st.integers(0, 4), st.integers(1, 70), plans, st.integers(0, 99))
def test_layout_invariants(tokens, top_k, experts, plan, seed):
    ids = torch.randint(-1, experts, (tokens, top_k), generator=torch.Generator().manual_seed(seed))
    for backend in ("cpu", "triton"):
        with on_backend(backend):
            check_layout(ids, experts, **plan)


@pytest.mark.slow
@examples(30)
@given(cases(), plans, st.booleans())
def test_the_backends_agree(case, plan, recompute):
    results = []
    for backend in BACKENDS:
        with on_backend(backend):
            results.append(case.run(fused, plan=plan, recompute=recompute))
    for result in results[1:]:
        assert_agree(result, results[0], case.dy.dtype)


@pytest.mark.slow
@examples(12)
@given(cases(), plans, recipes, st.booleans())
def test_the_backends_agree_in_fp8(case, plan, recipe, recompute):
    results = []
    for backend in BACKENDS:
        with on_backend(backend):
            results.append(case.run(fused, plan=plan, fp8=recipe, recompute=recompute))
    for result in results[1:]:
        assert_agree(result, results[0], case.dy.dtype)


layers = st.sampled_from([fused, composed]) | recipes.map(lambda recipe: functools.partial(fused, fp8=recipe))


@pytest.mark.slow
@examples(25)
@given(cases(activations=["swiglu"]), plans, st.sampled_from(BACKENDS), layers)
def test_fakes_give_the_real_shapes_and_strides(case, plan, backend, layer):
    def described(outputs):
        # The stride of a dimension of size 1, or of an empty tensor, addresses nothing.
        tensors = outputs if isinstance(outputs, tuple) else (outputs,)
        return [
            (t.shape, t.dtype, [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1 and t.numel()])
            for t in tensors
        ]

    with on_backend(backend), torch.no_grad():
        with torch.enable_grad(), Calls() as calls:
            case.run(layer, plan=plan)
        for (op, _), args in calls.first.items():
            empty = [
                torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device="meta") if torch.is_tensor(a) else a
                for a in args
            ]
            assert described(op(*empty)) == described(op(*args)), op


@examples(30)
@given(cases(dtypes=[torch.float32]), plans, st.sampled_from(BACKENDS))
def test_dispatch_and_combine_are_adjoint(case, plan, backend):
    x = case.tensors["x"].mul(4).round()  # small integers, so both sides are exact
    with on_backend(backend):
        plan = ep_ops.make_plan(case.ids, len(case.tensors["w_in"]), **plan)
        rows = torch.randint(-4, 5, (plan.num_rows, x.shape[1])).float()
        assert (ep_ops.dispatch(x, plan) * rows).sum() == (x * ep_ops.combine(rows, plan)).sum()
