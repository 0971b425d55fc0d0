"""torchao's weight-only tensors run as they are, and other subclasses are refused by name."""

import functools

import pytest
import torch
from torchao import quantization
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Float8Tensor, Int4Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, PerRow, PerTensor
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import NF4Tensor, SubclassTensorArgs

import ep_ops
from tests.ep_ops.integrations.op_log import OpLog
from tests.support.oracle import assert_near, fused, make_case
from tests.support.packed import Frozen, frozen_case


def int4(weight):
    """torchao's own constructor needs mslk, which has no CPU build. This is the layout that it documents."""
    groups = weight.unflatten(2, (-1, 32))
    least, scale = groups.amin(3), (groups.amax(3) - groups.amin(3)) / 15
    codes = ((groups - least[..., None]) / scale[..., None]).round().to(torch.int8) - 8
    offset, flat = least + 8 * scale, codes.flatten(2)
    data = flat[..., ::2] & 15 | flat[..., 1::2] << 4
    tensor = Int4Tensor(data, scale.mT.contiguous(), offset.mT.contiguous(), [1, 1, 32], weight.shape)
    return tensor, (codes * scale[..., None] + offset[..., None]).flatten(2)


def nf4(weight):
    """``to_nf4`` takes no third dimension, but the class does."""
    flat = quantization.to_nf4(weight.flatten(0, 1), scaler_block_size=16)
    form = SubclassTensorArgs(weight.shape, weight.stride(), 0, weight.dtype, weight.device, False)
    parts = (flat.quantized_scalers, flat.quantization_factor, flat.scaler_mean, flat.quantized_data, flat.nf4)
    return NF4Tensor(form, 64, flat.n_blocks, 16, *parts), flat.get_original_weight().view_as(weight)


def own_values(make):
    return lambda weight: (tensor := make(weight), tensor.dequantize())


KINDS = {
    "int8": own_values(lambda w: Int8Tensor.from_hp(w, PerRow())),
    "int8, asymmetric": own_values(lambda w: Int8Tensor.from_hp(w, PerRow(), quantization.MappingType.ASYMMETRIC)),
    "int8 by column": own_values(lambda w: Int8Tensor.from_hp(w, PerRow(-2))),
    "int8, one scale": own_values(lambda w: Int8Tensor.from_hp(w, PerTensor())),
    "intx": own_values(lambda w: IntxUnpackedToInt8Tensor.from_hp(w, (1, 1, 32), torch.int4)),
    "float8": own_values(Float8Tensor.from_hp),
    "float8, one scale": own_values(lambda w: Float8Tensor.from_hp(w, torch.float8_e5m2, PerTensor())),
    "float8, transposed": own_values(lambda w: Float8Tensor.from_hp(w.mT.contiguous()).transpose(1, 2)),
    "mxfp4": own_values(lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2)),
    "mxfp8": own_values(lambda w: MXTensor.to_mx(w, torch.float8_e4m3fn)),
    "nvfp4": own_values(lambda w: NVFP4Tensor.to_nvfp4(w, per_tensor_scale=torch.tensor(0.001))),
    "nvfp4, swizzled": own_values(lambda w: NVFP4Tensor.to_nvfp4(w, is_swizzled_scales=True)),
    "nvfp4, transposed": own_values(lambda w: NVFP4Tensor.to_nvfp4(w.mT.contiguous()).transpose(1, 2)),
    "int4": int4,
    "nf4": nf4,
}


def torchao_case(kind):
    """The case, and what is expected of it."""
    case = make_case(5, 128, 128, 2)
    made = {name: KINDS[kind](case.tensors.pop(name)) for name in ("w_in", "w_out")}
    given, plain = ({name: pair[index] for name, pair in made.items()} for index in (0, 1))
    return Frozen(case, given), Frozen(case, plain).expected()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_own_values(backend, kind):
    case, want = torchao_case(kind)
    assert_near(case.run(), want, torch.float32)


@pytest.mark.parametrize("kind", ["int8", "float8", "mxfp4", "nvfp4, swizzled", "int4"])
def test_compiled(kind):
    case, want = torchao_case(kind)
    assert_near(case.run(torch.compile(fused, fullgraph=True, backend="aot_eager")), want, torch.float32)


def test_a_compiled_function_transposes_them():
    def function(rows, first, second, offsets):
        return ep_ops.grouped_mm(ep_ops.grouped_mm(rows, first.mT, offsets), second.mT, offsets)

    arguments = (
        torch.randn(5, 32),
        *(Float8Tensor.from_hp(torch.randn(2, 32, 32)) for _ in range(2)),
        torch.tensor([2, 5]),
    )
    assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(*arguments), function(*arguments))


def test_grouped_mm_takes_them():
    weight, rows = Int8Tensor.from_hp(torch.randn(2, 9, 5), PerRow(-2)), torch.randn(4, 9)
    multiply = functools.partial(ep_ops.grouped_mm, rows, offsets=torch.tensor([1, 4]))
    assert_near(multiply(weight), multiply(weight.dequantize()))


@pytest.mark.parametrize("kind", ["int4", "nf4", "nvfp4, swizzled"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_rearranged_scales_follow_a_load(kind, mode):
    with mode():
        experts, inputs = [], (torch.randn(3, 128), torch.randint(2, (3, 2)), torch.rand(3, 2))
        for size in (1, 5):
            experts.append(ep_ops.nn.Experts(2, 128, 128))
            for name, weight in list(experts[-1].named_parameters()):
                setattr(experts[-1], name, torch.nn.Parameter(KINDS[kind](weight.detach() * size)[0], False))
        assert not torch.equal(experts[0](*inputs), experts[1](*inputs))
        experts[0].load_state_dict(experts[1].state_dict())
        assert torch.equal(experts[0](*inputs), experts[1](*inputs))


@pytest.mark.parametrize("kind", ["int4", "nf4", "nvfp4, swizzled"])
def test_rearranged_scales_follow_a_write_through_data(kind):
    experts, plain = ep_ops.nn.Experts(2, 128, 128), ep_ops.nn.Experts(2, 128, 128)
    inputs = torch.randn(3, 128), torch.randint(2, (3, 2)), torch.rand(3, 2)
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, torch.nn.Parameter(KINDS[kind](weight.detach())[0], False))
    experts(*inputs)
    for parameter, other in zip(experts.parameters(), plain.parameters(), strict=True):
        new, other.data = KINDS[kind](other.detach() * 5)
        parameter.data.copy_(new)
    assert_near(experts(*inputs), plain(*inputs))


def test_rearranged_scales_follow_a_write_to_a_part():
    case, _ = torchao_case("int4")
    before = case.run()["y"]
    for part in (case.weights["w_out"].scale, case.weights["w_out"].zero_point):
        part.mul_(2)
    assert_near(case.run()["y"], 2 * before)


class Tagged(torch.Tensor):
    pass


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(op)


def test_other_subclasses_are_refused_by_name_unless_they_pass_ops_on():
    def opaque(weight):
        return torch.Tensor._make_wrapper_subclass(Opaque, weight.shape)

    def dynamic(weight):
        return Int8Tensor.from_hp(weight, PerRow(), act_quant_kwargs=object())

    supported = r"cannot multiply\. Expert weights may be plain tensors, ep_ops\.quant\.PackedTensor, .*Int8Tensor"
    for make, error, message in (
        (opaque, TypeError, f"w_in is a Opaque, which ep_ops {supported}"),
        (
            lambda weight: weight.as_subclass(type("Other", (torch.Tensor,), {"__module__": "torchao.x"})),
            TypeError,
            supported,
        ),
        (dynamic, ValueError, "torchao's Int8Tensor with act_quant_kwargs set"),
    ):
        with pytest.raises(error, match=message):
            frozen_case(make).run()
    tagged = frozen_case(lambda weight: weight.as_subclass(Tagged))
    with OpLog() as log:
        tagged.run()
    assert "grouped_mm" not in log.calls
    assert torch.equal(tagged.run()["y"], frozen_case().run()["y"])
