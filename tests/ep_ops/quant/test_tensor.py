"""``PackedTensor`` as a tensor and as a parameter: views, files, modules and tracing."""

import contextlib
import copy
import functools
import io
import pathlib
import subprocess
import sys

import pytest
import torch

import ep_ops
from bench.measure import MIB, Suite
from ep_ops import quant
from ep_ops.quant import PackedTensor
from tests.support.oracle import assert_near
from tests.support.packed import FORMATS, PACKINGS

VIEWS = {
    "transpose": lambda t: t.mT.contiguous(),
    "twice": lambda t: t.mT.permute(0, 2, 1),
    "expert": lambda t: t[-1].T,
    "experts": lambda t: t.mT[1:4:2, :],
    "chosen experts": lambda t: t[torch.tensor([3, 0])].index_select(0, torch.tensor([1])),
    "no experts": lambda t: t[4:],
    "chunk and join": lambda t: torch.cat(t.chunk(2)[::-1]),
    "stack": lambda t: torch.stack(t.mT.unbind()[:2]),
    "whole rows": lambda t: t.mT[:, -32:],
    "zeros": lambda t: t.new_zeros(2, *t.shape[1:]),
    "clone": lambda t: t.detach().view(t.shape).clone().to("cpu"),
}
INPUTS = torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **{"weights_only": True} | options)


def packed_experts(format="nvfp4", **options):
    experts = ep_ops.nn.Experts(4, 64, 64, bias=True, **options)
    quant.quantize_experts(experts, format)
    return experts


@pytest.mark.parametrize("name", ["nvfp4", "int4, zero point", "int8"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_keep_the_values_also_through_a_file(name, mode):
    q = PACKINGS[name](torch.randn(4, 6, 32))
    for label, view in VIEWS.items():
        with mode():
            viewed = view(q)
        for each in (viewed, through_a_file(viewed)):
            assert isinstance(each, PackedTensor) and torch.equal(each.dequantize(), view(q.dequantize())), label


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:, 2:],
        lambda t: t[..., 0],
        lambda t: t.view(-1, 32),
        lambda t: t.transpose(0, 1),
        lambda t: t.permute(0, 1, 1),
        lambda t: t.mT.chunk(2, 1),
        lambda t: torch.cat([t, t], 2),
        lambda t: t[torch.zeros(1, 1, dtype=torch.int64)],
        lambda t: torch.stack([t, t]),
    ],
)
def test_a_view_that_cuts_an_expert_is_an_error(view):
    with pytest.raises(ValueError, match="would cut or reshape the experts of PackedTensor"):
        view(quant.quantize(torch.randn(4, 6, 32), "mxfp4"))


def test_copies():
    q, other = (quant.quantize(torch.randn(3, 6, 32), "nvfp4") for _ in range(2))
    q[1].mT.copy_(other[2].mT)
    assert torch.equal(torch.empty(3, 6, 32).copy_(q)[1], other.dequantize()[2])
    with pytest.raises(ValueError, match="A plain tensor cannot be copied"):
        q.copy_(torch.ones(3, 6, 32))
    with pytest.raises(ValueError, match=r"one format, but got nvfp4 .* and mxfp4"):
        q.copy_(quant.quantize(torch.randn(3, 6, 32), "mxfp4"))
    with pytest.raises(NotImplementedError, match=r"aten.add.*dequantize\(\)"):
        q + 1


def test_the_constructor_copies_nothing_and_checks_its_parts():
    data, scale = torch.zeros(2, 3, 2, 16, dtype=torch.uint8), torch.ones(2, 3, 2).to(torch.float8_e8m0fnu)
    q = PackedTensor(data, scale, "mxfp4", dtype=torch.bfloat16)
    assert (q.qdata.data_ptr(), q.scale.data_ptr()) == (data.data_ptr(), scale.data_ptr())
    assert repr(q) == "PackedTensor(shape=(2, 3, 64), format='mxfp4', block=32, dtype=torch.bfloat16, device='cpu')"
    floats = torch.ones(2, 3, 2)
    for arguments, options, message in (
        ((data.float(), scale, "mxfp4"), {}, "stored as bytes"),
        ((data[0, 0], scale, "mxfp4"), {}, "data must have shape"),
        ((data, floats, "mxfp4"), {}, "scale has dtype torch.float32"),
        ((data, floats, "nf4"), {}, r"scale has shape \(2, 3, 2\), .* needs \(2, 3, 1\)"),
        ((data, torch.ones(2, 3, 16), "int4"), {}, "is 4; in int4 it must be a multiple of 8"),
        ((data, floats, "int4"), {"zero_point": floats[:1]}, "zero_point has shape"),
        ((data, floats, "int4"), {"zero_point": floats.to(torch.uint8)}, "zero_point has dtype"),
        ((data, floats, "int4"), {"expert_scale": torch.ones(2)}, "expert_scale is for 'nvfp4'"),
        ((data, scale.to("meta"), "mxfp4"), {}, "scale is on meta"),
    ):
        with pytest.raises(ValueError, match=message):
            PackedTensor(*arguments, **options)


def test_format_1_loads_for_ever_with_nothing_but_the_package_imported():
    path = pathlib.Path(__file__).with_name("packed_format_1.pt")
    stored = torch.load(path, weights_only=True)
    assert {packed.format for packed, _ in stored} == set(FORMATS)
    for packed, values in stored:
        assert torch.equal(packed.dequantize(), values)
    subprocess.run([sys.executable, "-c", f"import torch, ep_ops; torch.load({str(path)!r})"], check=True)
    with pytest.raises(ValueError, match="stored in format 2"):
        quant._load(2, {})


def test_a_module_stays_packed_through_state_dicts_copies_and_moves():
    source = packed_experts()
    state, loaded, assigned = through_a_file(source.state_dict()), packed_experts(), packed_experts(device="meta")
    loaded.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    emptied = packed_experts().to("meta").to_empty(device="cpu")
    emptied.load_state_dict(state)
    pickled = through_a_file(source, weights_only=False)
    for module in (loaded, assigned, emptied, copy.deepcopy(source), pickled):
        assert isinstance(module.w_in, PackedTensor) and isinstance(module.w_in, torch.nn.Parameter)
        assert not module.w_in.requires_grad and torch.equal(module(*INPUTS), source(*INPUTS))
    assert_near(copy.deepcopy(source).bfloat16()(INPUTS[0].bfloat16(), *INPUTS[1:]), source(*INPUTS))
    with pytest.raises(RuntimeError, match=r"load the weights before quant\.quantize_experts"):
        loaded.load_state_dict(ep_ops.nn.Experts(4, 64, 64, bias=True).state_dict())
    with pytest.raises(ValueError, match="A plain tensor cannot be copied into a PackedTensor"):
        loaded.reset_parameters()


def test_a_write_before_backward_is_an_error():
    experts = packed_experts()
    y = experts(INPUTS[0].clone().requires_grad_(), *INPUTS[1:])
    experts.load_state_dict(packed_experts().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_quantize_experts_changes_all_or_nothing_and_keeps_ties():
    model = torch.nn.ModuleList([ep_ops.nn.MoE(64, 64, 4, 2), ep_ops.nn.MoE(64, 64, 4, 2), ep_ops.nn.MoE(64, 32, 4, 2)])
    model[1].experts.w_in = model[0].experts.w_in
    with pytest.raises(ValueError, match=r"2\.experts\.w_out has 32 input features"):
        quant.quantize_experts(model, "nf4")
    assert not any(isinstance(each, PackedTensor) for each in model.parameters())
    quant.quantize_experts(model, "int4", block=16, zero_point=True)
    assert model[1].experts.w_in is model[0].experts.w_in and model[2].experts.w_out.block == 16
    with pytest.raises(ValueError, match="already quantized"):
        quant.quantize_experts(model, "int8")
    with pytest.raises(ValueError, match=r"has no ep_ops\.nn\.Experts"):
        quant.quantize_experts(torch.nn.Linear(2, 2), "int8")
    with pytest.raises(ValueError, match="has an FP8 recipe"):
        packed_experts(fp8="rowwise")


@pytest.mark.parametrize("format", FORMATS)
def test_packing_peaks_near_the_packed_size(format):
    weight = torch.randn(256, 64, 128, dtype=torch.bfloat16)
    size = sum(part.nbytes for part in (quant.quantize(weight, format).qdata, quant.quantize(weight, format).scale))
    assert Suite(torch.device("cpu"), True).peak_mib(lambda: quant.quantize(weight, format)) < 1.25 * size / MIB


@pytest.mark.versions
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_an_input_an_output_and_a_temporary_under_compile(dynamic):
    def function(rows, weight, offsets):
        rebuilt = PackedTensor(weight.qdata, weight.scale, "nvfp4", expert_scale=weight.expert_scale)
        return ep_ops.grouped_mm(rows, rebuilt.mT, offsets), weight[1:].mT.clone(), weight.dequantize()

    arguments = torch.randn(5, 64), quant.quantize(torch.randn(3, 8, 64), "nvfp4"), torch.tensor([1, 1, 5])
    got, want = torch.compile(function, fullgraph=True, dynamic=dynamic)(*arguments), function(*arguments)
    assert torch.equal(got[0], want[0]) and torch.equal(got[2], want[2])
    assert torch.equal(got[1].dequantize(), want[1].dequantize())


def test_a_compiled_function_returns_its_input_transposed_and_refuses_to_return_a_slice():
    square, wide = (quant.quantize(torch.randn(2, 32, width), "mxfp4") for width in (32, 64))
    turn = torch.compile(lambda weight: weight.mT, fullgraph=True, backend="aot_eager", dynamic=False)
    refused = functools.partial(pytest.raises, NotImplementedError, match="cannot return a view of one")
    assert torch.equal(turn(wide).dequantize(), wide.dequantize().mT)
    # Newer releases rebuild the view from its size and strides, which for a square do not say that it is transposed.
    with refused() if torch.__version__ >= "2.14" else contextlib.nullcontext():
        assert torch.equal(turn(square).dequantize(), square.dequantize().mT)
    with refused():
        torch.compile(lambda weight: weight[1:], fullgraph=True, backend="aot_eager")(square)


@pytest.mark.versions
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_keeps_its_bytes(strict):
    experts, file = packed_experts(), io.BytesIO()
    experts.add_lora(2, 4)
    torch.nn.init.normal_(experts.lora_b_in)
    tokens = {0: torch.export.Dim("tokens")}
    torch.export.save(torch.export.export(experts, INPUTS, dynamic_shapes=(tokens,) * 3, strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    fewer = [each[:3] for each in INPUTS]
    assert isinstance(program.state_dict["w_in"], PackedTensor)
    for each in (program, program.run_decompositions()):
        assert torch.equal(each.module()(*fewer), experts(*fewer))
