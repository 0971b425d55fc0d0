"""A plan across ranks takes a few kernels, and no ATen call but allocations."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ep_ops
from ep_ops.lowering import cpu, triton
from ep_ops.lowering.triton.launch import logged
from ep_ops.testing._replay import without_launches

ROOMS = [(None, None), (None, 64), (64, 64)]
SORTS = {8: ["sort_few_routes"], 4096: ["count_routes", "scan_chunks", "lay_out_groups", "place_routes"]}


class AtenCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def aten_calls(backend, tokens, room):
    run = {kernel.op: kernel.run for kernel in backend.KERNELS}
    ids, ends = torch.randint(16, (tokens, 8))[:, :4], torch.tensor([1, tokens])
    with AtenCalls() as calls:
        run["plan_sends"](ids, 16, 2, 1, *room)
        run["plan_received"](ids, ends, 16, 1, 1, False, 4 * tokens)
    return calls.names


@pytest.mark.parametrize("room", ROOMS, ids=str)
def test_each_op_is_one_cpp_call(room):
    with mock.patch.object(cpu.kernels, "call", wraps=cpu.kernels.call) as call:
        assert aten_calls(cpu, 4096, room) == ["new_empty"] * 10
    assert [each.args[0] for each in call.call_args_list] == ["plan_sends", "plan_received"]


@pytest.mark.parametrize("room", ROOMS, ids=str)
@pytest.mark.parametrize("tokens", SORTS)
def test_triton_adds_four_launches_to_the_sort(tokens, room):
    with ep_ops.testing.interpret(), without_launches(), logged() as launches:
        names = aten_calls(triton, tokens, room)
    assert set(names) == {"new_empty"} and len(names) <= 16
    kernels = [each.kernel.__name__.removesuffix("_kernel") for each in launches]
    assert kernels == ["count_sends", "place_sends", "local_ids", *SORTS[tokens], "count_sources"]
