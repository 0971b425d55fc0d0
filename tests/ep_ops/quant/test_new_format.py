"""A row in the table of formats is all that a format needs, as "Add a weight format" in the architecture page says."""

import io

import pytest
import torch

from ep_ops import quant
from ep_ops.meta import packing
from ep_ops.meta.packing import Element, PackedFormat
from tests.support.oracle import assert_near, relative_error
from tests.support.packed import frozen_case

_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_UNSORTED = tuple((code * 7 % 16 - 8) / 3 for code in range(16))
_DECIMALS = tuple((code - 7) / 20 for code in range(16))
ROWS = [
    PackedFormat("uneven", Element("uneven", 4, _UNEVEN), 32, "signed_absmax", torch.float16),
    PackedFormat("thirds", Element("thirds", 4, _UNSORTED, high_first=True), 16, "two_level", torch.float8_e4m3fn),
    PackedFormat("decimals", Element("decimals", 4, _DECIMALS), 32, "absmax"),
    PackedFormat("mxint4", packing.INT4._replace(high_first=True, name="i4"), 32, "power_of_two", torch.float8_e8m0fnu),
]


@pytest.fixture(params=ROWS, ids=lambda row: row.name)
def row(request, monkeypatch):
    row = request.param
    monkeypatch.setitem(packing.FORMATS, row.name, row)
    monkeypatch.setitem(packing.ELEMENTS, row.element.name, row.element)
    return row


def test_each_backend_multiplies_it(row, backend):
    case = frozen_case(lambda weight: quant.quantize(weight, row.name), 5, 32, 32, 2)
    assert_near(case.run(), case.expected(), torch.float32)


def test_it_is_rounded_to_its_levels_and_stored(row):
    weight = torch.randn(2, 16, 64)
    packed = quant.quantize(weight, row.name)
    assert relative_error(packed.dequantize(), weight) < 0.15
    assert packed.scale.dtype == row.stored_scale_dtype(weight.dtype)
    assert (packed.expert_scale is not None) == row.has("expert_scale")
    torch.save(packed, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True).dequantize(), packed.dequantize())
    with pytest.raises(ValueError, match=f" or '{row.name}'"):
        quant.quantize(weight, "unknown")


def test_ops_can_tell_the_rows_and_the_elements_apart():
    for row in packing.FORMATS.values():
        assert packing.row_of(row.op_format()) is row and packing.ELEMENTS[row.element.name] == row.element
