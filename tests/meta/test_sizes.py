"""Each bound holds for every way that rows can fall into groups."""

import itertools

import pytest
import torch

from ep_ops.meta import activation, sizes


def partitions(total, groups):
    return [c for c in itertools.product(range(total + 1), repeat=groups) if sum(c) <= total]


@pytest.mark.parametrize("pad_empty", [False, True])
@pytest.mark.parametrize("align", [1, 2, 3, 8])
def test_max_rows_is_enough_and_wastes_at_most_one_alignment(align, pad_empty):
    for routes, groups in itertools.product(range(10), range(1, 4)):
        needed = sizes.padded_counts(torch.tensor(partitions(routes, groups)), align, pad_empty).sum(1).max()
        rows = sizes.max_rows(routes, groups, align, pad_empty)
        assert needed <= rows <= needed + align and rows % align == 0


def test_max_row_tiles_is_enough():
    for rows, groups, tile in itertools.product(range(10), range(4), (1, 2, 4)):
        for counts in partitions(rows, groups):
            needed = sum(sizes.cdiv(count, tile) for count in (*counts, rows - sum(counts)))
            assert needed <= sizes.max_row_tiles(rows, groups, tile)


def test_route_capacity():
    assert sizes.route_capacity(1.25, 10, 3, 4) == 10  # 9.375, rounded up
    assert sizes.route_capacity(100.0, 10, 3, 4) == 30  # no rank has more routes than this
    assert sizes.route_capacity(1e308, 10, 3, 4) == 30


@pytest.mark.parametrize(
    "value",
    [
        activation.Activation("relu2"),
        activation.Activation("geglu", approximate="tanh", limit=1e-7),
        activation.Activation(alpha=1.702, limit=7, up_bias=-1.0, interleaved=True),
    ],
)
def test_an_activation_survives_its_spelling(value):
    assert activation.decode(activation.encode(value)) == value
