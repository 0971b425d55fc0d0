"""Layers whose weights are packed or have LoRA, and the same layers on plain, merged weights."""

import dataclasses
import functools
import math

import torch

import ep_ops
from ep_ops import quant
from ep_ops.meta import packing
from tests.support.oracle import fused, make_case, per_token


def halves_apart(weight):
    """The second half is much the smaller, so that the other half's scale would show."""
    first, second = (quant.quantize(half / 3**i, "nvfp4") for i, half in enumerate(weight.chunk(2, 1)))
    data, scale = (torch.cat([getattr(first, part), getattr(second, part)], 1) for part in ("qdata", "scale"))
    by_row = torch.cat([half.expert_scale.expand(-1, half.shape[1], 1) for half in (first, second)], 1)
    return quant.PackedTensor(data, scale, "nvfp4", expert_scale=by_row, dtype=weight.dtype)


def blocks_of_rows(weight):
    stored = ep_ops.fp8.quantize(weight, (math.gcd(weight.shape[1], 384), 16))
    return quant.PackedTensor(stored.qdata, stored.scale, "fp8", dtype=weight.dtype)


FORMATS = ("mxfp4", "nvfp4", "nf4", "int4", "int8")
# Every row of the table is here, so that a new format is tested as soon as it has a row.
PACKINGS = {name: functools.partial(quant.quantize, format=name) for name in packing.FORMATS} | {
    "int4, zero point": functools.partial(quant.quantize, format="int4", block=8, zero_point=True),
    "int8, zero point": functools.partial(quant.quantize, format="int8", zero_point=True),
    "int8 in blocks": functools.partial(quant.quantize, format="int8", block=2, zero_point=True),
}
# With those that only a checkpoint brings.
STORED = PACKINGS | {"nvfp4, a scale for each half": halves_apart, "fp8 in blocks of rows": blocks_of_rows}
FACTORS = ("a_in", "up_in", "a_out", "up_out")


def values_of(weight):
    return weight.dequantize(torch.float32).double() if type(weight) is not torch.Tensor else weight.double()


def with_factors(case, ranks=(3, 5)):
    """``case`` with LoRA's factors among its tensors. A rank of 0 leaves that pair out."""
    generator, factors = torch.Generator().manual_seed(1), {}
    for side, rank in zip(("in", "out"), ranks, strict=True):
        weight = case.tensors[f"w_{side}"]
        experts, out, width = weight.shape
        for name, shape in ((f"a_{side}", (rank, width)), (f"up_{side}", (out, rank))) if rank else ():
            factors[name] = (torch.randn(experts, *shape, generator=generator) / shape[1] ** 0.5).to(weight.dtype)
    return dataclasses.replace(case, tensors=case.tensors | factors)


def adapted(ids, *, scale=0.5, **given):
    factors = [given.pop(name, None) for name in FACTORS]
    return fused(ids, **given, lora=ep_ops.LoRA(*factors, scale))


def merged(ids, *, scale=0.5, **given):
    for side in ("in", "out"):
        if f"a_{side}" in given:
            given[f"w_{side}"] = given[f"w_{side}"] + scale * given.pop(f"up_{side}") @ given.pop(f"a_{side}")
    return per_token(ids, **given)


@dataclasses.dataclass
class Frozen:
    """A case, with the weights that get no gradient taken out of it."""

    case: object
    weights: dict

    def run(self, layer=adapted, **options):
        return self.case.run(functools.partial(layer, **self.weights), **options)

    def expected(self, **options):
        wide = dataclasses.replace(self.case, tensors={name: t.double() for name, t in self.case.tensors.items()})
        return wide.run(functools.partial(merged, **{n: values_of(w) for n, w in self.weights.items()}), **options)


def frozen_case(pack=None, *shape, ranks=(0, 0), names=("w_in", "w_out"), **options):
    """``pack`` is a function of a weight, or a key of ``STORED``. The weights that ``names`` omits are trained."""
    case = with_factors(make_case(*(shape or (13, 64, 64)), **options), ranks)
    pack = STORED.get(pack, pack) or (lambda weight: weight)
    return Frozen(case, {name: pack(case.tensors.pop(name)) for name in names})
