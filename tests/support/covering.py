"""Parametrizes a costly test with a few cases in place of a whole cross product."""

import pytest


def each_value(**axes):
    """Every value of every axis, in as many cases as the longest axis has values. The shorter ones repeat.

    An axis named ``backend`` sets that fixture.
    """
    axes = {name: list(values) for name, values in axes.items()}
    count = max(map(len, axes.values()))
    cases = [[values[index % len(values)] for values in axes.values()] for index in range(count)]
    return pytest.mark.parametrize(list(axes), cases, indirect=["backend"] * ("backend" in axes))
