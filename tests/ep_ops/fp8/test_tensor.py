"""``QuantizedTensor`` as a tensor: views, copies, files and tracing."""

import copy
import io
import pathlib

import pytest
import torch

import ep_ops
from ep_ops import fp8
from ep_ops.fp8 import QuantizedTensor
from tests.ep_ops.fp8.support import assert_same_parts

VIEWS = {
    "merge": lambda t: t.view(-1, 16),
    "split": lambda t: t.view(2, 2, 8, 16),
    "rows": lambda t: t.view(2, 16, 16),
    "reshape a transpose": lambda t: t.mT.reshape(-1, 8),
    "contiguous": lambda t: t.mT.contiguous(),
    "permute": lambda t: t.view(2, 2, 8, 16).permute(1, 0, 3, 2),
    "expert": lambda t: t[-1].T,
    "experts": lambda t: t[1:4:2],
    "chosen experts": lambda t: t[torch.tensor([3, 0])].index_select(0, torch.tensor([1])),
    "no experts": lambda t: t[4:],
    "half": lambda t: t[:, 4:],
    "chunk and join": lambda t: torch.cat(t.chunk(2, 1)[::-1], 1),
    "stack": lambda t: torch.stack(t.unbind()[:2]),
    "zeros": lambda t: t.new_zeros(2, *t.shape[1:]),
    "padded with experts": lambda t: torch.nn.functional.pad(t, (0, 0, 0, 0, 0, 1)),
    "squeeze": lambda t: t[None, :1].squeeze(),
    "clone": lambda t: t.detach().clone().to("cpu"),
}


@pytest.mark.parametrize("block", [(4, 8), (1, -1), (1, 8), (4, 1)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_keep_the_values(block, mode):
    q = fp8.quantize(torch.randn(4, 8, 16), block)
    for name, view in VIEWS.items():
        with mode():
            viewed = view(q)
        assert isinstance(viewed, QuantizedTensor), name
        assert torch.equal(viewed.dequantize(), view(q.dequantize())), name


def test_row_blocks_view_at_any_rank():
    q = fp8.quantize(torch.randn(4, 6, 16), (1, 8))
    for shape in [(-1,), (48, 8), (3, 128), (2, 2, 3, 2, 16), (1, 1, 384)]:
        assert torch.equal(q.reshape(shape).dequantize(), q.dequantize().reshape(shape))
        assert torch.equal(q.reshape(shape).view(q.shape).dequantize(), q.dequantize())
    assert torch.equal(q[1, 2].dequantize(), q.dequantize()[1, 2])
    assert fp8.quantize(torch.randn(4, 6, 16), (-1, 1)).view(24, 16).block == (6, 1)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.view(-1, 16),
        lambda t: t.view(4, 12, 8),
        lambda t: t.flatten(),
        lambda t: t[:, 2:],
        lambda t: t[..., ::2],
        lambda t: t[:, 0],
        lambda t: t.transpose(0, 1),
        lambda t: torch.cat([t, t], 1),
        lambda t: t.split(3, 1),
        lambda t: t.new_zeros(4, 8, 16),
        lambda t: torch.nn.functional.pad(t, (0, 8)),
    ],
)
def test_a_view_that_cuts_a_block_is_an_error(view):
    with pytest.raises(ValueError, match=r"would cut the blocks .* \(4, 8\)"):
        view(fp8.quantize(torch.randn(4, 6, 16), (4, 8)))


def test_a_flat_view_that_cuts_a_block_has_no_values():
    with pytest.raises(NotImplementedError, match=r"flat view of quantized values does not support.*dequantize"):
        fp8.quantize(torch.randn(4, 6, 16), (4, 8)).view(-1)[3:]


def test_views_share_memory_and_copies_write_through_them():
    q, other = (fp8.quantize(torch.randn(3, 6, 16), (4, 8)) for _ in range(2))
    q[1].mT.copy_(other[2].mT)
    assert_same_parts(q[1], other.qdata[2], other.scale[2])
    assert torch.equal(torch.empty(3, 6, 16).copy_(q), q.dequantize())
    with pytest.raises(ValueError, match="Quantize it with"):
        q.copy_(torch.ones(3, 6, 16))
    with pytest.raises(ValueError, match="of one block and FP8 dtype"):
        q.copy_(fp8.quantize(torch.randn(3, 6, 16), (1, 8)))
    with pytest.raises(NotImplementedError, match=r"aten.add.*dequantize\(\)"):
        q + 1


def test_the_constructor_checks_its_parts():
    qdata = torch.ones(6, 16).to(torch.float8_e4m3fn)
    q = QuantizedTensor(qdata, torch.full((2, 2), 4.0).to(torch.float8_e8m0fnu), [4, 8])
    assert q.pow2_scale and q.block == (4, 8) and (q.dequantize() == 4).all()
    assert q.qdata.data_ptr() == qdata.data_ptr()
    with pytest.raises(ValueError, match=r"scale has shape \(1, 2\), .* needs \(2, 2\)"):
        QuantizedTensor(qdata, torch.ones(1, 2), (4, 8))
    with pytest.raises(ValueError, match=r"dtype of qdata is torch\.float32"):
        QuantizedTensor(qdata.float(), torch.ones(2, 2), (4, 8))


def _frozen_experts():
    experts = ep_ops.nn.Experts(2, 32, 16)
    for name in ("w_in", "w_out"):
        setattr(experts, name, torch.nn.Parameter(fp8.quantize(getattr(experts, name), (1, -1)), requires_grad=False))
    return experts


def _through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_a_module_keeps_only_fp8_through_state_dict_copies_and_moves():
    source, inputs = _frozen_experts(), (torch.randn(5, 32), torch.randint(2, (5, 2)), torch.rand(5, 2))
    state = _through_a_file(source.state_dict())
    loaded, assigned, emptied = _frozen_experts(), ep_ops.nn.Experts(2, 32, 16, device="meta"), _frozen_experts()
    loaded.load_state_dict(state)
    assigned.to_empty(device="cpu").load_state_dict(state, assign=True)
    assert emptied.to("meta").w_in.qdata.is_meta
    emptied.to_empty(device="cpu").load_state_dict(state)
    for module in (loaded, assigned, emptied, copy.deepcopy(source), copy.deepcopy(source).bfloat16()):
        assert_same_parts(module.w_in, source.w_in.qdata, source.w_in.scale)
        assert isinstance(module.w_in, torch.nn.Parameter) and torch.equal(module(*inputs), source(*inputs))
    assert isinstance(_through_a_file(source.w_in), torch.nn.Parameter)


def test_format_1_loads_for_ever():
    q = torch.load(pathlib.Path(__file__).with_name("quantized_format_1.pt"), weights_only=True)
    assert (q.block, q.qdata.dtype, q.dtype, q.pow2_scale) == ((1, 2), torch.float8_e4m3fn, torch.bfloat16, True)
    assert q.dequantize().tolist() == [[1, -2, 3], [0.5, 0, -96]]
    with pytest.raises(ValueError, match="stored in format 2"):
        fp8._load(2, {})


@pytest.mark.versions
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_an_input_an_output_and_a_temporary_under_compile(dynamic):
    def function(x, weight):
        q = fp8.quantize(x, (1, 32))
        rebuilt = QuantizedTensor(weight.qdata, weight.scale, weight.block)
        return q, fp8.mm(q, rebuilt[1].mT), weight.view(-1, 64).dequantize()

    arguments = torch.randn(5, 64), fp8.quantize(torch.randn(2, 64, 64), (32, 32))
    got, want = torch.compile(function, fullgraph=True, dynamic=dynamic)(*arguments), function(*arguments)
    assert_same_parts(got[0], want[0].qdata, want[0].scale)
    assert got[0].block == (1, 32) and torch.equal(got[1], want[1]) and torch.equal(got[2], want[2])


def test_a_compiled_function_transposes_the_weights_that_it_is_given():
    def function(rows, first, second, offsets):
        return ep_ops.grouped_mm(ep_ops.grouped_mm(rows, first.mT, offsets), second.mT, offsets)

    weights = [fp8.quantize(torch.randn(2, 32, 32), (1, -1)) for _ in range(2)]
    arguments = torch.randn(5, 32), *weights, torch.tensor([2, 5])
    assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(*arguments), function(*arguments))
