"""What ``python -m ep_ops check`` adds on several ranks."""

from unittest import mock

import pytest
import torch

from ep_ops.cli import check, check_ranks
from ep_ops.lowering.transport import one_sided
from tests.support.ranks import run_ranks


def _failures():
    checks = list(check_ranks.checks(torch.device("cpu"), True))
    return [each.name for each in checks if check._measure(each)[1] > each.limit], [each.name for each in checks]


def _sound_then_broken(rank):
    assert _failures()[0] == []
    get = one_sided.get
    with mock.patch.object(one_sided, "get", lambda *args: [part.roll(1, 0) for part in get(*args)]):
        failed, names = _failures()
    assert failed == [name for name in names if name.startswith("one_sided")] and 0 < len(failed) < len(names)


@pytest.mark.slow
def test_both_transports_pass_and_a_broken_one_fails_its_own_rows():
    run_ranks(2, _sound_then_broken)
