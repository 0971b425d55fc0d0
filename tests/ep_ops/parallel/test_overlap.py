"""The weights' gradients are an autograd node of their own, which runs while the tokens' gradient travels."""

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

from ep_ops._ops.library import arguments_of
from ep_ops.meta.exchange import Exchange
from tests.ep_ops.parallel.test_chunks_and_levels import batches, compare, modules
from tests.support.ranks import run_ranks

LETTERS = {"start_exchange": "(", "finish_exchange": ")", "moe_backward_weight": "w"}
LETTERS |= {"moe_backward": "b", "moe_backward_rows": "r"}


class Schedule(torch.utils._python_dispatch.TorchDispatchMode):
    text = ""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.text += LETTERS.get(op._opname, "")
        return op(*args, **kwargs or {})


def test_the_one_rank_ops_take_nothing_of_an_exchange():
    for op in (torch.ops.ep_ops.moe_forward, torch.ops.ep_ops.moe_backward, torch.ops.ep_ops.moe_backward_rows):
        names = arguments_of(op.default)._fields
        assert [name for name in names if name != "backend" and name.endswith(Exchange._fields)] == []


def _passes(rank, activation):
    _, layer = modules("dropless", experts={"activation": activation})
    ids, x, weights, dy = list(batches(2))[1][rank]
    inputs = {"x": x.clone().requires_grad_(), "w_in": layer.w_in, "w_out": layer.w_out}
    y = layer(inputs["x"], ids, weights)

    def gradients(*names, **options):
        with Schedule() as schedule:
            grads = torch.autograd.grad(y, [inputs[name] for name in names], dy, retain_graph=True, **options)
        return schedule.text, dict(zip(names, grads, strict=True))

    text, whole = gradients(*inputs)
    assert text == "()r(ww)"
    # Two passes from the result. Neither runs the GEMMs of the other's gradients.
    for names, expected in ((["x"], "()r()"), (["w_in", "w_out"], "()rww")):
        text, part = gradients(*names)
        assert text == expected
        torch.testing.assert_close(part, {name: whole[name] for name in names}, rtol=0, atol=0)

    # A pipeline's second pass starts where the first left off.
    again = layer(inputs["x"], ids, weights).clone()
    with Schedule() as schedule:
        _, groups = stage_backward_input([again], [dy], [inputs["x"]], layer.parameters())
        stage_backward_weight(layer.parameters(), groups)
    assert schedule.text == "()r()ww"
    torch.testing.assert_close({name: each.grad for name, each in inputs.items()}, whole, rtol=0, atol=0)

    # A pass that fails between the two nodes leaves nothing for the next one, which here delays nothing.
    def fail(_):
        raise MemoryError

    seen, waiting = set(), [y.grad_fn]
    while waiting:
        node = waiting.pop()
        seen.add(node)
        waiting += [source for source, _ in node.next_functions if source is not None and source not in seen]
    (delay,) = [node for node in seen if "delay_weight_gradients" in node.name()]
    with delay.register_prehook(fail), pytest.raises(MemoryError):
        gradients("w_in")
    torch.testing.assert_close(gradients(*inputs, create_graph=True)[1], whole)


@pytest.mark.parametrize("named", [True, False])
def test_each_backward_pass_computes_only_what_it_is_asked_for(named):
    run_ranks(2, _passes, "swiglu" if named else gate)


def breaking(function):
    def call(value):
        torch._dynamo.graph_break()
        return function(value)

    return call


def gate(pre):
    return pre[:, :16].tanh() * pre[:, 16:]


def _graph_breaks(rank, where, chunks):
    """The pieces of a layer then lie in several graphs, each with a backward pass of its own."""

    def call(module):
        return lambda *args: module(*args, shared=breaking(torch.tanh) if where == "shared" else torch.tanh)

    mode, activation = "dropless" if where == "plan" else "roomy", breaking(gate) if where == "activation" else gate
    single, sharded = modules(mode, experts={"activation": activation}, transport="collective", chunks=chunks)
    compare(single, sharded, mode, call, torch.compile(call(sharded), backend="aot_eager"), [list(batches(2))[1]])


@pytest.mark.slow
@pytest.mark.parametrize(("where", "chunks"), [("plan", 1), ("shared", 3), ("activation", 1)])
def test_graph_breaks_inside_the_layer(where, chunks):
    run_ranks(2, _graph_breaks, where, chunks)
