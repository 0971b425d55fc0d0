"""The ``torch.library`` ops themselves: schemas, fakes and autograd formulas."""

import contextlib
import dataclasses
import io
import itertools
import pathlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ep_ops
from ep_ops._distributed.collectives import sum_over_groups
from ep_ops._distributed.deferred import Options
from ep_ops._distributed.planning import defer_plan
from ep_ops._ops import exchange, moe
from ep_ops._ops.library import arguments_of
from ep_ops.lowering import transport
from ep_ops.lowering.transport import header
from ep_ops.meta.exchange import Contents, Exchange, Payload
from ep_ops.meta.operands import read_fields
from tests.support.backward import backward_arguments, in_two_steps
from tests.support.gates import unfused
from tests.support.oracle import GPT_OSS, composed, fused, make_case
from tests.support.ranks import run_ranks

ROOT = pathlib.Path(__file__).parents[2]


class Calls(TorchDispatchMode):
    """Records each op's first call with each set of optional arguments, as the library really makes it."""

    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ep_ops":
            self.first.setdefault((op, len(args)), args)
        return op(*args, **(kwargs or {}))


def every_op():
    return {name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if name.startswith("ep_ops::")}


def has_kernel(op, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def opcheck(op, args):
    named = dict(zip([argument.name for argument in op._schema.arguments], args, strict=False))
    quantized = any(value for name, value in named.items() if name.endswith("format") or name == "casts")
    # Under create_graph, fused_moe takes the separate ops instead of its own backward, and FP8 refuses.
    differentiable = not op._opname.startswith(("moe_backward", "add_weight")) and (
        not quantized or named.get("grad_format")
    )

    def leaf(name, value):
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        return value.detach().nan_to_num().requires_grad_(bool(differentiable) and not name.endswith("scale"))

    args = tuple(map(leaf, named, args))
    torch.library.opcheck(op, args)
    floats = [
        any(torch.is_tensor(t) and t.is_floating_point() for t in pytree.tree_leaves(x)) for x in (args, op(*args))
    ]
    assert has_kernel(op, "Autograd") or has_kernel(op, "CompositeImplicitAutograd") or not all(floats), op


def calls_on_one_rank():
    case = make_case(T=5, D=8, F=4, bias=True)
    cached = ep_ops.nn.Experts(4, 8, 4, fp8="rowwise")
    # With no holes, because rows that have no route are unwritten, and opcheck compares them.
    backward = backward_arguments(make_case(T=5, D=8, F=4, holes=False))
    with Calls() as calls:
        in_two_steps(*backward)
        case.run(fused, plan={"align": 2})
        case.run(composed)
        case.run(fused, fp8="blockwise")
        layer, *rest = backward
        _, delayed = moe.split_backward(layer, *rest, {"w_in": (torch.zeros_like(layer.w_in.tensor), 0.5)})
        delayed[-1].compute(layer.routes.offsets)
        dataclasses.replace(case, activation=unfused(lambda pre: pre[:, :4].sin())).run(fused, fp8="mxfp8")
        tuned = ep_ops.nn.Experts(4, 8, 4)
        ep_ops.quant.quantize_experts(tuned, "int8")
        tuned.add_lora(2, 4)
        tuned(case.dy, case.ids, case.tensors["weights"].nan_to_num()).sum().backward()
        scale = torch.ones(4, requires_grad=True)
        dataclasses.replace(case, activation=lambda pre: pre[:, :4] * scale).run(fused)
        plan, backend = ep_ops.make_plan(case.ids, 4), ep_ops._backend.current_backend()
        x, weights, w_in, _, b_in, _ = (each.detach().requires_grad_() for each in case.tensors.values())
        rows = torch.ops.ep_ops.gather_mm(x, w_in.mT, b_in, *plan._routes, x.dtype, backend)
        torch.ops.ep_ops.combine_mm(rows, w_in, b_in, *plan._routes, x.dtype, weights, backend).sum().backward()
        ep_ops.pad_groups(case.dy, torch.tensor([2, 4]), 4)
        ep_ops.fp8.quantize(case.dy, (1, 4)).dequantize()
        cached.refresh_fp8_cache()
        cached(case.dy, case.ids, case.tensors["weights"].nan_to_num())
        torch.func.vmap(ep_ops.nn.Router(8, 4, 2, selection_bias=True))(case.dy[None])
        for replay in (None, case.ids):
            ep_ops.nn.Router(8, 4, 2)(case.dy, replay=replay)
    return calls.first


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "triton"], indirect=True)  # the next test covers the third
def test_opcheck(backend):
    for (op, _), args in calls_on_one_rank().items():
        opcheck(op, args)


def _opcheck_across_ranks(rank):
    header._serials = itertools.repeat(1)  # opcheck compares the handles of two runs
    case, group = make_case(T=5, D=8, F=4, E=2), dist.group.WORLD
    with Calls() as calls:
        case.run(composed, experts=4, plan={"group": group})
        out, *layout = ep_ops.all_to_all_2d(case.dy, torch.tensor([2, 3]), group, out_rows=8)
        ep_ops.all_to_all_2d_inverse(out, *layout, group, out_rows=5)
        sum_over_groups(case.dy, (group.group_name,))
        torch.ops.ep_ops.sum_replicas(case.dy[:2], torch.tensor([[0, 1], [0, 2]]), 0.5, group.group_name)
        torch.ops.ep_ops.in_order(case.dy, [case.dy])
        torch.ops.ep_ops.delay_weight_gradients(case.dy, case.dy)
    found = {op._opname: (op, args) for (op, _), args in calls.first.items()}
    for name, (op, args) in found.items():
        if not name.endswith("_exchange") and ("backend" not in arguments_of(op)._fields or name.startswith("plan_")):
            opcheck(op, args)
    for options, fp8 in ((Options(4), "rowwise"), (Options(4, capacity_factor=2.0, max_tokens=5), None)):
        with calls:
            x, weights, *parameters = case.tensors.values()
            ep_ops.fused_moe(x, defer_plan(case.ids, group, options), weights, *parameters, fp8=fp8)
    starts = [arguments_of(op)(*args) for (op, _), args in calls.first.items() if op is exchange.start_exchange]
    for name in ("weights", "data", "row_of_route", "report"):
        assert any(getattr(args, name) is not None for args in starts), name
    for args in starts:
        torch.compiler.reset()
        _opcheck_an_exchange(args._replace(frozen=["weights"]))
    return set(found)


def _opcheck_an_exchange(args):
    """A handle is spent by its one finish, so opcheck cannot call either at will. It gets the pair instead."""
    start, finish = exchange.start_exchange, exchange.finish_exchange
    args = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args)
    args = args._replace(x=torch.randn(args.x.shape, requires_grad=True))
    args = args._replace(topk_weights=None if args.topk_weights is None else args.topk_weights.nan_to_num())
    (x, *rest), contents = args, Contents.of(read_fields(Payload, args), args.frozen)
    where = *contents, args.back, *read_fields(Exchange, args), False, args.report is not None
    torch.library.opcheck(start, (x.detach(), *rest))
    torch.library.opcheck(start, (x, *rest), test_utils=("test_schema", "test_autograd_registration"))
    for test in ("test_autograd_registration", "test_faketensor"):  # each finishes once
        handle = start(x, *rest)
        with mock.patch.object(transport, "finish", lambda _, handle=handle, real=transport.finish: real(handle)):
            torch.library.opcheck(finish, (handle.detach().requires_grad_(), *where), test_utils=test)

    def pair(x):
        return finish(start(x, *rest), *where)[0]

    compiled = torch.compile(pair, backend="aot_eager", fullgraph=True, dynamic=True)
    got, want = ([y := run(x), *torch.autograd.grad(y.sum() + y.square().sum(), x)] for run in (compiled, pair))
    torch.testing.assert_close(got, want)


def test_opcheck_reaches_every_op_of_the_namespace():
    with Calls() as calls:
        torch.ops.ep_ops.opaque_assert(torch.ones(1, dtype=torch.bool), "never")
    with torch.no_grad(), released_calls() as released:
        for path in (ROOT / "tests/fixtures/release_1").glob("*.pt2"):
            program = torch.export.load(path)
            program.module()(*program.example_inputs[0], **program.example_inputs[1])
    checked = set(run_ranks(2, _opcheck_across_ranks)[0])
    for (op, _), args in (calls_on_one_rank() | calls.first | released).items():
        opcheck(op, args)
        checked.add(op.name().partition("::")[2])
    assert checked == every_op() - {
        "note_plan",
        "note_layer",
        "note_buffer",
    }  # which return nothing, and no graph keeps


@contextlib.contextmanager
def released_calls():
    """The aliases decompose before a dispatch mode could see them."""
    found = {}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            if getattr(op, "namespace", None) == "ep_ops" and has_kernel(op, "CompositeImplicitAutograd"):
                found.setdefault((op, len(args)), args)
            return op(*args, **(kwargs or {}))

    with Watch():
        yield found


@pytest.mark.versions
@pytest.mark.parametrize(
    ("options", "strict"),
    [
        pytest.param({"fp8": "rowwise"}, False, id="rowwise"),
        pytest.param({"fp8": "blockwise", "recompute": True}, True, id="blockwise"),
        pytest.param({"fp8": "mxfp8"}, False, id="mxfp8"),
        pytest.param(
            {"fp8": ep_ops.fp8.Recipe(grad_dtype=torch.float8_e5m2), "activation": lambda pre: pre[:, :20].tanh()},
            True,
            id="callable",
        ),
        pytest.param({"frozen": True}, False, id="frozen"),
        pytest.param({"frozen": True}, True, id="frozen, strict"),
        pytest.param({}, False, id="bf16"),
    ],
)
def test_an_exported_layer_has_eagers_gradients(options, strict):
    case, options = make_case(dtype=torch.bfloat16), dict(options)
    frozen = options.pop("frozen", False)
    experts = ep_ops.nn.Experts(4, 24, 20, bias=True, dtype=torch.bfloat16, **options)
    if frozen:
        experts.w_in = torch.nn.Parameter(ep_ops.fp8.quantize(experts.w_in, (1, -1)), requires_grad=False)
    x, weights = case.tensors["x"].requires_grad_(), case.tensors["weights"].nan_to_num().requires_grad_()
    program, stored = torch.export.export(experts, (x, case.ids, weights), strict=strict), io.BytesIO()

    def step(module):
        y = module(x, case.ids, weights)
        return y, *torch.autograd.grad(y, [x, weights, *(p for p in module.parameters() if p.requires_grad)], case.dy)

    want = step(experts)
    assert len(want) == 7 - frozen
    torch.export.save(program, stored)
    for each in (program, torch.export.load(stored), program.run_decompositions()):
        torch.testing.assert_close(step(each.module()), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layer", "activation"),
    [(composed, "swiglu"), (fused, "swiglu"), (fused, "geglu"), (fused, "relu2"), (fused, GPT_OSS)],
)
def test_gradcheck_to_second_order(layer, activation):
    case = make_case(T=3, D=3, F=2, E=3, dtype=torch.float64, activation=activation, bias=True)
    inputs = [tensor.nan_to_num().requires_grad_() for tensor in case.tensors.values()]

    def run(*tensors):
        return layer(case.ids, *tensors, activation=activation, plan={"align": 2})

    with ep_ops.backend("reference"):
        assert torch.autograd.gradcheck(run, inputs)
        assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def test_gradcheck_of_padding():
    offsets = torch.tensor([1, 1, 4])
    assert torch.autograd.gradcheck(
        lambda rows: ep_ops.unpad_groups(ep_ops.pad_groups(rows, offsets, 2)[0].sin(), offsets, 2, 5),
        torch.randn(5, 2, dtype=torch.float64, requires_grad=True),
    )


@pytest.mark.parametrize(
    ("layer", "options", "factor"), [(fused, {}, 18), (composed, {}, 18), (fused, {"recompute": True}, 22)]
)
def test_flops_count_real_routes(layer, options, factor):
    case = make_case(D=24, F=20)
    with FlopCounterMode(display=False) as counter:
        case.run(layer, **options)
    assert counter.get_total_flops() == factor * int((case.ids >= 0).sum()) * 24 * 20


def test_flops_without_data_count_every_slot():
    case = make_case(T=13, K=2, D=24, F=20)
    with FlopCounterMode(display=False) as counter:
        fused(case.ids.to("meta"), **{name: t.to("meta") for name, t in case.tensors.items()}, plan={"align": 16})
    assert counter.get_total_flops() == 6 * 13 * 2 * 24 * 20


def test_one_tensor_as_two_arguments_in_nested_checkpoints():
    case = make_case(D=8, F=4)
    bias = torch.randn(4, 8, requires_grad=True)

    def layer(b_in, b_out):
        return fused(case.ids, **case.tensors, b_in=b_in, b_out=b_out)

    nested = checkpoint(lambda b: checkpoint(layer, b, b, use_reentrant=False).sin(), bias, use_reentrant=False)
    got, want = (torch.autograd.grad(y, bias, case.dy) for y in (nested, layer(bias, bias).sin()))
    torch.testing.assert_close(got, want)
