"""The put and get kernels: their machine code, and offsets past 32 bits. test_one_sided runs them across processes."""

import pytest
import torch

import ep_ops
from bench.audit import record
from ep_ops.lowering.transport.one_sided.memory import as_integers
from ep_ops.lowering.triton.routing.rows import peer_get, peer_put


def compiled(target, dtype, width, ranks, top_k):
    x = torch.empty(4096, width, dtype=dtype, device="meta")
    slots = x.new_empty((4096, top_k), dtype=torch.int32)
    bounds, addresses = x.new_empty(ranks + 1, dtype=torch.int64), x.new_empty(ranks, dtype=torch.int64)
    with record(target) as reports:
        peer_put(as_integers(x), slots.flatten(), bounds, addresses, top_k=top_k, most=4096, rank=1)
        peer_get(slots, bounds, addresses, out=x if top_k > 1 else as_integers(x))
    assert [report.name for report in reports] == ["peer_put_kernel", "peer_get_kernel"]
    return reports


def test_the_kernels_move_128_bits_at_a_time_on_an_h100():
    assert not [
        fault for report in compiled("sm_90", torch.bfloat16, 7168, 8, 8) for fault in report.faults(mover=True)
    ]


@pytest.mark.audit
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize(
    ("dtype", "width", "ranks", "top_k"),
    [
        (torch.bfloat16, 2048, 2, 8),
        (torch.float16, 2880, 64, 4),
        (torch.float32, 4096, 8, 6),
        (torch.float8_e4m3fn, 7168, 8, 1),
        (torch.int64, 5, 8, 1),  # the offers
        (torch.bfloat16, 1025, 3, 2),
    ],
    ids=str,
)
def test_audit(target, dtype, width, ranks, top_k):
    for report in compiled(target, dtype, width, ranks, top_k):
        assert not report.faults(mover=width % 16 == 0)


def test_rows_past_2_to_the_31_elements():
    far, width = 2**21, 1024
    untouched = torch.empty(far + 1, width, dtype=torch.uint8)
    untouched[far] = token = torch.randint(256, (width,), dtype=torch.uint8)
    near, out = torch.zeros(2, 1, width, dtype=torch.uint8)
    index = torch.tensor([far], dtype=torch.int32)
    with ep_ops.testing.interpret():
        peer_put(untouched, index, torch.tensor([0, 1]), torch.tensor([near.data_ptr()]), top_k=1, most=1, rank=0)
        peer_get(index[None], torch.tensor([0, far + 1]), torch.tensor([untouched.data_ptr()]), out=out)
    assert torch.equal(near[0], token) and torch.equal(out[0], token)
