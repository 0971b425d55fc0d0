"""The CPU's shortcuts for a few tokens, against the general kernels and the per-token loop."""

import dataclasses

import pytest
import torch

from ep_ops.lowering import cpu, reference
from ep_ops.lowering.cpu import products
from ep_ops.lowering.cpu.decode import has_few_rows
from tests.support.oracle import assert_near, composed, fused, make_case


@pytest.mark.parametrize("lowest", [-1, 0])
@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (16, 8), (17, 8), (0, 2)], ids=str)
def test_small_plans(shape, lowest):
    ids = torch.randint(lowest, 6, shape[::-1], dtype=torch.int16).T
    arguments = (ids, 7, 1, False, ids.numel())
    torch.testing.assert_close(cpu.sort_routes(*arguments), reference.sort_routes(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("align", [1, 4])
@pytest.mark.parametrize(("tokens", "experts", "holes"), [(1, 64, False), (1, 2, False), (3, 8, True)])
def test_few_rows(native, tokens, experts, holes, align, dtype):
    case = make_case(tokens, E=experts, K=3, dtype=dtype, bias=True, holes=holes)
    assert_near(case.run(fused, plan={"align": align}), case.expected(), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [12, 100])
def test_a_small_batch_on_large_weights(poisoned_memory, native, tokens, dtype):
    case = make_case(tokens, D=512, F=256, E=6, K=3, dtype=dtype, bias=True, holes=False)
    case.ids[case.ids == 0] = 1
    case.ids[0, 0] = 0
    few = tokens == 12 or (native and dtype == torch.bfloat16)
    assert has_few_rows(case.ids.flatten().bincount().tolist(), case.tensors["w_in"]) == few
    wide = dataclasses.replace(case, tensors={name: tensor.double() for name, tensor in case.tensors.items()})
    assert_near(case.run(fused), wide.run(fused), dtype)  # fp64 runs on the reference


@pytest.mark.parametrize("layer", [fused, composed])
@pytest.mark.parametrize("transposed", [False, True], ids=["[out, in]", "[in, out]"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_few_rows_are_widened_only_where_torch_is_slow(monkeypatch, tokens, layer, transposed):
    monkeypatch.setattr(products, "_has_instructions", lambda dtype: False)
    case = make_case(tokens, E=2, K=1, dtype=torch.bfloat16, bias=True, holes=False)
    if transposed:
        case.tensors.update({name: case.tensors[name].mT.contiguous().mT for name in ("w_in", "w_out")})
    assert_near(case.run(layer), case.expected(), torch.bfloat16)
    dtypes, mm = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: dtypes.add(b.dtype) or mm(a, b, out=out))
    with torch.no_grad():
        layer(case.ids, **case.tensors)
    assert (torch.float32 in dtypes) == transposed
    assert not transposed or torch.bfloat16 not in dtypes
