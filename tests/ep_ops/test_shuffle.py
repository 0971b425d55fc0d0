"""``all_to_all_2d`` and its inverse."""

import pytest
import torch
import torch.distributed as dist

import ep_ops
from tests.support.ranks import TRANSPORTS, run_ranks


def inputs(ranks, local):
    generator = torch.Generator().manual_seed(0)
    splits = torch.randint(4, (ranks, ranks * local), generator=generator)
    splits[:, 1] = 0  # an expert with no rows
    splits[-1] *= local > 2  # with few experts, a rank that sends nothing
    return splits, [torch.randn(int(row.sum()) + 2, 5, generator=generator) for row in splits]


def expected(rank, splits, rows, local, align, pad_empty):
    pieces = [source[:-2].split(row.tolist()) for source, row in zip(rows, splits, strict=True)]
    out, out_splits, out_offsets = torch.zeros(0, 5), [], []
    for expert in range(rank * local, (rank + 1) * local):
        start = len(out)
        for source in pieces:
            out_splits.append(len(source[expert]))
            out_offsets.append(len(out))
            out = torch.cat([out, source[expert]])
        out = torch.cat([out, torch.zeros(align if pad_empty and len(out) == start else -len(out) % align, 5)])
    return out, out_splits, out_offsets


def round_trip(rows, splits, out_rows, options):
    group, transport = dist.group.WORLD, options["transport"]
    out, out_splits, out_offsets = ep_ops.all_to_all_2d(rows, splits, group, out_rows=out_rows, **options)
    back = ep_ops.all_to_all_2d_inverse(
        out * 2, out_splits, out_offsets, group, out_rows=rows.shape[0], transport=transport
    )
    return out, out_splits, out_offsets, *back


def _shuffle(rank, ranks, transport, compiled):
    for local, align, pad_empty in [(2, 8, True)] if compiled else [(2, 8, True), (20, 4, False), (3, 1, True)]:
        splits, everyone = inputs(ranks, local)
        want, want_splits, want_offsets = expected(rank, splits, everyone, local, align, pad_empty)
        rows = everyone[rank].clone().requires_grad_()
        options = {"align": align, "pad_empty": pad_empty, "transport": transport}
        run = torch.compile(round_trip, fullgraph=True) if compiled else round_trip
        out, out_splits, out_offsets, back, back_splits = run(rows, splits[rank], len(want) + 3, options)
        assert torch.equal(out, torch.cat([want, torch.zeros(3, 5)]))
        assert (out_splits.tolist(), out_offsets.tolist()) == (want_splits, want_offsets)
        real = torch.cat([rows[:-2], torch.zeros(2, 5)])
        assert torch.equal(back, 2 * real) and torch.equal(back_splits, splits[rank])
        (back * rows.detach()).sum().backward()
        assert torch.equal(rows.grad, 2 * real)
    if not compiled:
        *_, back, _ = round_trip(torch.arange(len(rows))[:, None] + 2**60, splits[rank], len(want), options)
        assert back[:-2, 0].tolist() == [2 * (row + 2**60) for row in range(len(rows) - 2)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "compiled", "transport"),
    [
        *((ranks, False, transport) for ranks in (2, 4) for transport in TRANSPORTS),
        pytest.param(2, True, "collective", marks=pytest.mark.versions),
        (2, True, "one_sided"),
    ],
)
def test_layout_round_trip_and_gradient(ranks, compiled, transport):
    run_ranks(ranks, _shuffle, ranks, transport, compiled)


def _errors(rank):
    group, rows = dist.group.WORLD, torch.ones(4, 3)
    with pytest.raises(ValueError, match="out_rows is too small: rank 1 needs 6 and has 5"):
        ep_ops.all_to_all_2d(rows, torch.tensor([1, 3]), group, out_rows=5)
    with pytest.raises(ValueError, match="splits on rank 1 reach row 5, but the input has 4"):
        ep_ops.all_to_all_2d(rows, torch.tensor([1, 3 + rank]), group, out_rows=16)
    with pytest.raises(ValueError, match="splits on rank 1 describe a negative"):
        ep_ops.all_to_all_2d(rows, torch.tensor([1, -rank]), group, out_rows=16)
    with pytest.raises(ValueError, match="number of splits: 2 on rank 0, 4 on rank 1"):
        ep_ops.all_to_all_2d(rows, torch.ones(2 + 2 * rank, dtype=torch.int64), group, out_rows=16)
    with pytest.raises(ValueError, match="splits on rank 0 reach row"):  # their sum wraps to zero
        ep_ops.all_to_all_2d(rows, torch.full((4,), 2**62), group, out_rows=16)
    with pytest.raises(ValueError, match=f"rows needs {2**31} rows"):
        ep_ops.all_to_all_2d(torch.empty(2**31, 0), torch.tensor([1, 3]), group, out_rows=16)
    with pytest.raises(ValueError, match=f"out_rows is {2**31}"):
        ep_ops.all_to_all_2d(rows, torch.tensor([1, 3]), group, out_rows=2**31)
    with pytest.raises(ValueError, match="splits has 3 entries"):
        ep_ops.all_to_all_2d(rows, torch.tensor([1, 1, 1]), group, out_rows=16)
    out, *layout = ep_ops.all_to_all_2d(rows, torch.tensor([1, 3]), group, out_rows=6)
    with pytest.raises(ValueError, match="out_rows is too small: rank 1 needs 4 and has 3"):
        ep_ops.all_to_all_2d_inverse(out, *layout, group, out_rows=4 - rank)
    with pytest.raises(ValueError, match="out_offsets on rank 0 reach row"):  # the last range's end wraps
        ep_ops.all_to_all_2d_inverse(out, layout[0], torch.tensor([0, 2**63 - 1]), group, out_rows=4)
    with pytest.raises(ValueError, match="overlapping"):
        ep_ops.all_to_all_2d_inverse(out, layout[0], layout[1] * 0, group, out_rows=4)


def test_every_rank_raises():
    run_ranks(2, _errors)
