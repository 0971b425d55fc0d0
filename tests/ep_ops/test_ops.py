"""The ``torch.library`` ops themselves: schemas, fakes and autograd formulas."""

import pytest
import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import ep_ops
from ep_ops._replicas import sum_parts
from tests.support.oracle import GPT_OSS, composed, fused, make_case
from tests.support.ranks import run_ranks


class Calls(TorchDispatchMode):
    """Records the first call of each op, with the arguments that the library really gives it."""

    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ep_ops":
            self.first.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def opcheck(op, args, **options):
    differentiable = op._opname != "moe_backward"  # under create_graph, fused_moe takes the separate ops instead

    def leaf(tensor):
        return tensor.detach().nan_to_num().requires_grad_(differentiable and tensor.is_floating_point())

    torch.library.opcheck(op, pytree.tree_map_only(torch.Tensor, leaf, args), **options)


LOCAL_OPS = [
    "sort_routes",
    "index_padding",
    "gather",
    "gather_sum",
    "weighted_put",
    "grouped_mm",
    "grouped_wgrad",
    "group_sum",
    "moe_forward",
    "moe_backward",
    "unless_recomputing",
]


def test_opcheck(backend):
    case = make_case(T=5, D=8, F=4, bias=True)
    with Calls() as calls:
        case.run(fused, plan={"align": 2})
        case.run(composed)
        ep_ops.pad_groups(case.dy, torch.tensor([2, 4]), 4)
        ep_ops.nn.Experts(4, 8, 4)(case.dy, case.ids, case.tensors["weights"])
    assert sorted(op._opname for op in calls.first) == sorted(LOCAL_OPS)
    for op, args in calls.first.items():
        opcheck(op, args)


def _opcheck_across_ranks(rank):
    case, group = make_case(T=5, D=8, F=4, E=2), dist.group.WORLD
    with Calls() as calls:
        case.run(fused, experts=4, plan={"group": group})
        out, *layout = ep_ops.all_to_all_2d(case.dy, torch.tensor([2, 3]), group, out_rows=8)
        ep_ops.all_to_all_2d_inverse(out, *layout, group, out_rows=5)
        sum_parts(case.dy, (group.group_name,))
    checked = set()
    for op, args in calls.first.items():
        # A ticket is spent by its one finish, so that pair cannot be called at will. The next test covers it.
        if op._opname not in (*LOCAL_OPS, "start_exchange", "finish_exchange"):
            opcheck(op, args)
            checked.add(op._opname)
    return checked


def test_opcheck_across_ranks():
    expected = {"plan_sends", "exchange_reports", "received_sizes", "plan_received", "plan_shuffle", "plan_unshuffle"}
    assert run_ranks(2, _opcheck_across_ranks)[0] >= {*expected, "all_reduce"}


def _exchange_pair(rank):
    with Calls() as calls:
        ep_ops.dispatch(torch.randn(3, 4), ep_ops.make_plan(torch.randint(2, (3, 2)), 2, group=dist.group.WORLD))
    start, finish = torch.ops.ep_ops.start_exchange.default, torch.ops.ep_ops.finish_exchange.default
    order = calls.first[start][2:]
    x = torch.randn(3, 4, requires_grad=True)
    torch.library.opcheck(start, (x.detach(), "", *order))
    for test in ("test_schema", "test_autograd_registration"):
        torch.library.opcheck(start, (x, "", *order), test_utils=test)

    def exchange(x):
        return finish(start(x, "", *order), None, 4, x.dtype, *order)

    compiled = torch.compile(exchange, backend="aot_eager", fullgraph=True, dynamic=True)
    got, want = ([y := run(x), *torch.autograd.grad(y.square().sum(), x)] for run in (compiled, exchange))
    torch.testing.assert_close(got, want)


def test_an_exchange_traces_as_it_runs():
    run_ranks(2, _exchange_pair)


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
