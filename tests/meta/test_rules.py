"""No op trusts its operands: a tensor that does not fit is an error before any kernel runs."""

import dataclasses
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_ops
from ep_ops._distributed.deferred import Options
from ep_ops._distributed.planning import defer_plan
from ep_ops._ops.library import arguments_of
from ep_ops.lowering import select, transport
from tests.ep_ops.test_ops import Calls, calls_on_one_rank, every_op, has_kernel
from tests.support.backward import backward_arguments, in_two_steps
from tests.support.oracle import composed, make_case
from tests.support.packed import frozen_case
from tests.support.ranks import run_ranks

REFUSAL = r"In ep_ops\.\w+, "


def with_storage(tensor, missing):
    """A copy whose storage lacks some bytes, or with None all, as FSDP leaves a parameter between uses."""
    copy = tensor.detach().clone()
    copy.untyped_storage().resize_(0 if missing is None else copy.nbytes - missing)
    return copy


def faults(tensor):
    for dim, size in enumerate(tensor.shape):
        yield str(dim), tensor.new_zeros(*tensor.shape[:dim], size + 1, *tensor.shape[dim + 1 :])
    yield "dimensions", tensor[None, None]
    yield "dtype", tensor.to(torch.float8_e5m2 if tensor.is_floating_point() else torch.int16)
    yield "device", tensor.to("meta")
    if tensor.numel():
        yield from (("freed", with_storage(tensor, None)), ("short", with_storage(tensor, 1)))


def accepted_faults(calls):
    """Those changes to one tensor of a call that reach a kernel, or a fake implementation."""
    accepted, stop = set(), mock.Mock(side_effect=StopIteration)
    with torch.no_grad(), mock.patch.object(select, "select", stop), mock.patch.object(transport, "start", stop):
        for op, args in calls:
            for place, (name, arg) in enumerate(zip(arguments_of(op)._fields, args, strict=False)):
                for fault, changed in (
                    faults(arg) if torch.is_tensor(arg) and name not in ("splits", "identity") else ()
                ):
                    try:
                        op(*args[:place], changed, *args[place + 1 :])
                    except ValueError as error:
                        assert str(error).startswith("In ep_ops."), error
                        continue
                    except StopIteration:
                        pass
                    accepted.add((op._opname, name, fault))
    return accepted


def takes_a_backend(op):
    return "backend" in arguments_of(op)._fields and not has_kernel(op, "CompositeImplicitAutograd")


def _calls_across_ranks(rank):
    case, group = make_case(T=5, D=8, F=4, E=2), dist.group.WORLD
    x, weights, *parameters = case.tensors.values()
    with Calls() as calls:
        case.run(composed, experts=4, plan={"group": group})
        ep_ops.fused_moe(x, defer_plan(case.ids, group, Options(4)), weights, *parameters, fp8="rowwise")
    starts = [(op, args) for (op, _), args in calls.first.items() if op._opname.startswith(("start_", "plan_"))]
    return {op._opname for op, _ in starts}, accepted_faults(starts)


@pytest.mark.slow
def test_each_tensor_of_each_op_is_checked():
    backward = backward_arguments(make_case(T=5, D=8, F=4), fp8="mxfp8")
    with Calls() as more:
        in_two_steps(*backward)
        for name in ("nvfp4", "int4, zero point"):
            frozen_case(name, 5, 16, 16, ranks=(3, 0)).run()
    calls = [(op, args) for (op, _), args in [*calls_on_one_rank().items(), *more.first.items()] if takes_a_backend(op)]
    across, accepted = run_ranks(2, _calls_across_ranks)[0]
    ops = {getattr(torch.ops.ep_ops, name.partition(".")[0]).default for name in every_op()}
    unreached = {op._opname for op in ops if takes_a_backend(op)} - across - {op._opname for op, _ in calls}
    assert unreached == {"finish_exchange", "note_layer"}  # they start no kernel on their arguments

    accepted |= accepted_faults(calls)
    assert accepted == {(op, *each.split(":")) for op, text in STILL_VALID.items() for each in text.split()}


# Changes that give another valid call: a dimension that no other tensor has, any dtype where values are only copied
# or where bytes are read instead, and the device of an op's one tensor.
STILL_VALID = {
    "sort_routes": "ids:0 ids:1 ids:dtype ids:device",
    "stable_topk": "keys:0 keys:1 keys:dimensions keys:dtype keys:device",
    "plan_sends": "ids:0 ids:1 ids:dtype ids:device",
    "plan_received": "ids:0 ids:1 ids:dtype source_ends:0",
    "index_padding": "offsets:0 offsets:device",
    "quantize": "x:0 x:1 x:device",
    "gather": "x:1 x:dtype row_of_route:1 route_of_row:0",
    "gather_sum": "rows:1 rows:dtype",
    "group_sum": "rows:0 rows:1 offsets:0",
    "grouped_mm": "rows:0",
    "grouped_wgrad": "a:1 b:1 offsets:0",
    "gather_mm": "rows:dtype weight:2 row_of_route:1 route_of_row:0",
    "combine_mm": "weight:2 row_of_route:0 row_of_route:1",
    "gather_wgrad": "tokens:1 rows:1 row_of_route:1",
    "moe_forward": "w_in:dtype w_out:dtype route_of_row:0",
    "moe_backward": "w_in:dtype w_out:dtype",
    "moe_backward_weight": "tokens:1 rows:1 row_of_route:1 route_of_row:0",
    "add_weight_gradient": "row_of_route:1",
    "start_exchange": "x:1 x:dtype weights:dtype data:dtype scale:1 scale:dtype ids:dtype "
    "send_of_token:0 send_of_token:1 token_of_send:0",
}
CHANGES = {
    "empty": lambda tensor: tensor.new_empty(0),
    "too few experts": lambda tensor: tensor[:2].clone(),
    "too narrow": lambda tensor: tensor[..., :-1].clone(),
    "another dtype": lambda tensor: tensor.half(),
    "freed": lambda tensor: with_storage(tensor, None),
}


def test_a_weight_that_is_replaced_before_backward(backend):
    case = make_case(T=3, D=8, F=4)
    x, weights, w_in, w_out = (tensor.requires_grad_() for tensor in case.tensors.values())
    y = ep_ops.fused_moe(x, ep_ops.make_plan(case.ids, 4), weights, w_in, w_out)
    for name, weight in (("w_in", w_in), ("w_out", w_out)):
        values = weight.data
        for change in CHANGES.values():
            weight.data = change(values)
            with pytest.raises(ValueError, match=REFUSAL + name):
                y.backward(case.dy, retain_graph=True)
        weight.data = values
    y.backward(case.dy)
    torch.testing.assert_close(w_out.grad, case.expected()["w_out"].float())


@pytest.mark.parametrize("part", ["counts", "_route_of_row", "scale", "qdata", "expert_scale", "memory"])
def test_decoding_checks_a_layout_that_differs_from_the_last(backend, part):
    """It skips the dispatcher, and the public function sees neither a plan's insides nor a packed weight's."""
    case = make_case(T=1, D=16, F=16, holes=False)
    x, weights, w_in, w_out = case.tensors.values()
    plan, w_out = ep_ops.make_plan(case.ids, 4), ep_ops.quant.quantize(w_out, "nvfp4")
    ep_ops.fused_moe(x, plan, weights, w_in, w_out)
    if part == "memory":
        w_in.untyped_storage().resize_(w_in.nbytes // 2)
    elif hasattr(plan, part):
        plan = dataclasses.replace(plan, **{part: getattr(plan, part)[None]})
    else:
        setattr(w_out, part, getattr(w_out, part)[:3])
    with pytest.raises(ValueError, match=REFUSAL):
        ep_ops.fused_moe(x, plan, weights, w_in, w_out)


@pytest.mark.versions
def test_an_exported_program_whose_weight_is_replaced(backend):
    case, stored = make_case(T=3, D=8, F=4), io.BytesIO()
    inputs = case.tensors["x"], case.ids, case.tensors["weights"]
    torch.export.save(torch.export.export(ep_ops.nn.Experts(4, 8, 4), inputs), stored)
    module = torch.export.load(stored).module()
    values = module.w_out.data
    for change in CHANGES.values():
        module.w_out.data = change(values)
        with pytest.raises(ValueError, match=REFUSAL + "w_out"):
            module(*inputs)


@pytest.mark.versions
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_trace_refuses_before_inductor_inlines_the_kernels(dynamic):
    case = make_case()
    plan = ep_ops.make_plan(case.ids, 4)
    layer = torch.compile(ep_ops.fused_moe, backend="eager", fullgraph=True, dynamic=dynamic)
    x, *rest = case.tensors.values()
    layer(x, plan, *rest)
    with pytest.raises(RuntimeError, match=REFUSAL + "counts has shape"):
        layer(x, dataclasses.replace(plan, counts=plan.counts[:3]), *rest)
