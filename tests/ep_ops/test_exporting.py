import pytest
import torch

from ep_ops.lowering.torch_private.compat import is_exporting


class Asks(torch.nn.Module):
    def forward(self, x):
        return x + int(is_exporting())


@pytest.mark.versions
def test_only_an_export_is_taken_for_one():
    zero = torch.zeros(())
    assert Asks()(zero) == torch.compile(Asks(), fullgraph=True, backend="eager")(zero) == 0
    for strict in (False, True):
        assert torch.export.export(Asks(), (zero,), strict=strict).module()(zero) == 1
