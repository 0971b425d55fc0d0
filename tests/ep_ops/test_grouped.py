"""``grouped_mm``, ``pad_groups`` and ``unpad_groups``."""

import pytest
import torch

import ep_ops
from tests.support.oracle import assert_near

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def loop(rows, weight, offsets, bias=None):
    out = rows.new_zeros(len(rows), weight.shape[2])
    for group, (start, end) in enumerate(zip([0, *offsets.tolist()], offsets.tolist(), strict=False)):
        out[start:end] = rows[start:end] @ weight[group] + (0 if bias is None else bias[group])
    return out


def run(product, offsets, dy, **operands):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
    out = product(offsets=offsets, **leaves)
    grads = torch.autograd.grad(out, list(leaves.values()), dy.to(out.dtype))
    return {"out": out, **dict(zip(leaves, grads, strict=True))}


def check(offsets, dy, **operands):
    got = run(ep_ops.grouped_mm, offsets, dy, **operands)
    assert_near(got, run(loop, offsets, dy, **{name: tensor.double() for name, tensor in operands.items()}))
    return got


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("counts", "depth", "width"),
    [((2, 0, 1), 100, 4), ((3, 5), 4, 1025), ((200, 0, 130), 576, 272), ((40, 70), 33, 65)],
    ids=["idle expert, LoRA down", "LoRA up", "several large tiles", "odd tiles"],
)
def test_matches_the_loop(backend, poisoned_memory, dtype, counts, depth, width):
    offsets = torch.tensor(counts).cumsum(0).int()
    rows, dy = torch.randn(sum(counts) + 3, depth, dtype=dtype), torch.randn(sum(counts) + 3, width, dtype=dtype)
    rows[-3:], dy[-3:] = torch.nan, torch.nan  # the tail is never read
    weight, bias = torch.randn(len(counts), depth, width, dtype=dtype), torch.randn(len(counts), width, dtype=dtype)
    got = check(offsets, dy, rows=rows, weight=weight, bias=bias)
    assert not got["out"][-3:].any() and not got["rows"][-3:].any()
    for group, count in enumerate(counts):
        assert count or not (got["weight"][group].any() or got["bias"][group].any())


def test_two_backward_passes_over_an_unwritten_tail(backend, poisoned_memory):
    rows, weight = torch.randn(8, 4, requires_grad=True), torch.randn(2, 4, 6, requires_grad=True)
    offsets = torch.tensor([3, 5])
    out = ep_ops.grouped_mm(rows, weight, offsets)
    out.sum().backward(retain_graph=True)  # the gradient has stride 0
    out.sum().backward()
    want = run(loop, offsets, torch.full((8, 6), 2.0), rows=rows.double(), weight=weight.double())
    assert_near({"out": out, "rows": rows.grad, "weight": weight.grad}, want)


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w[:, :8, :6],
        lambda w: w.mT[:, :8, :6],
        lambda w: w[:, ::2, 1:13:2],
        lambda w: w[:1, :8, :6].expand(3, 8, 6),
    ],
    ids=["slice", "transposed", "strided", "expanded"],
)
def test_any_strides(backend, view):
    offsets = torch.tensor([2, 0, 2, 0, 7, 0])[::2]
    rows, bias = torch.randn(8, 14).T[::2], torch.randn(6, 3).T
    check(offsets, torch.randn(6, 7).T, rows=rows, weight=view(torch.randn(3, 16, 16)), bias=bias)


def test_a_weight_gradient_has_its_weights_layout(backend):
    stored = torch.randn(2, 6, 4, requires_grad=True)
    out = ep_ops.grouped_mm(torch.randn(5, 4), stored.mT, torch.tensor([2, 5]))
    assert torch.autograd.grad(out.sum(), stored)[0].is_contiguous()


@pytest.mark.parametrize(("rows", "depth", "width", "groups"), [(0, 4, 3, 2), (5, 0, 3, 2), (5, 4, 0, 2), (5, 4, 3, 0)])
def test_zero_sizes(backend, poisoned_memory, rows, depth, width, groups):
    operands = {
        "rows": torch.randn(rows, depth),
        "weight": torch.randn(groups, depth, width),
        "bias": torch.ones(groups, width),
    }
    offsets, dy = torch.full((groups,), rows), torch.ones(rows, width)
    if groups:
        check(offsets, dy, **operands)
    else:
        assert not any(value.any() for value in run(ep_ops.grouped_mm, offsets, dy, **operands).values())


def test_out_dtype_keeps_the_fp32_sum(backend):
    rows, weight = torch.randn(3, 64).bfloat16().requires_grad_(), torch.randn(2, 64, 8).bfloat16()
    offsets, bias = torch.tensor([1, 3]), torch.randn(2, 8, requires_grad=True)
    out = ep_ops.grouped_mm(rows, weight, offsets, bias=bias, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_near(out, loop(rows.double(), weight.double(), offsets, bias))
    out.sum().backward()
    assert rows.grad.dtype == torch.bfloat16 and bias.grad[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("offsets", [[4, 2], [2, 7], [-1, 3], [2, 2**32 + 3]])
def test_bad_offsets_are_an_error(backend, offsets):
    rows, offsets = torch.randn(6, 4), torch.tensor(offsets)
    for call in (
        lambda: ep_ops.grouped_mm(rows, torch.randn(2, 4, 3), offsets),
        lambda: ep_ops.pad_groups(rows, offsets, 4),
        lambda: ep_ops.unpad_groups(torch.randn(16, 4), offsets, 4, 6),
    ):
        with pytest.raises((ValueError, RuntimeError), match="offsets must not"):
            call()


@pytest.mark.parametrize(("pad_empty", "ends"), [(False, [16, 16, 32]), (True, [16, 32, 48])])
def test_pad_then_unpad(backend, poisoned_memory, pad_empty, ends):
    rows, offsets = torch.randn(13, 5, requires_grad=True), torch.tensor([4, 4, 11], dtype=torch.int32)
    padded, padded_offsets = ep_ops.pad_groups(rows, offsets, 16, pad_empty=pad_empty)
    assert padded_offsets.tolist() == ends and padded_offsets.dtype == torch.int32 and len(padded) % 16 == 0
    want = torch.zeros_like(padded)
    want[:4], want[ends[1] : ends[1] + 7] = rows[:4], rows[4:11]
    assert torch.equal(padded, want)
    assert ep_ops.pad_groups(rows.to("meta"), offsets.to("meta"), 16, pad_empty=pad_empty)[0].shape == padded.shape

    inside = (torch.arange(13) < 11)[:, None].float()
    back = ep_ops.unpad_groups(padded.masked_fill(padded == 0, torch.nan), offsets, 16, 13, pad_empty=pad_empty)
    assert torch.equal(back, rows * inside)
    back.sum().backward()
    assert torch.equal(rows.grad, inside.expand(13, 5))


def test_unpad_refuses_too_few_rows():
    with pytest.raises(ValueError, match=r"padded has fewer rows .* 8 instead of 16"):
        ep_ops.unpad_groups(torch.randn(8, 2), torch.tensor([1, 3]), 8, 3)
