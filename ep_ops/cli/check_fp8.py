"""The checks of the FP8 kernels: the same bytes as the reference, and the same products of them."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import ep_ops
from ep_ops.cli.check import Check, with_gradients
from ep_ops.cli.check_core import Layer
from ep_ops.lowering.fp8_hardware import on_device
from ep_ops.meta import fp8_recipe

# A sum in another order tips a few values over to the next FP8 number, so a layer agrees less well than one product.
# Quantization itself errs by 4e-2 in a product and 7e-2 in a layer.
_PRODUCT_LIMIT, _LAYER_LIMIT = 5e-3, 2e-2


def _quantized(x: Tensor, recipe: ep_ops.fp8.Recipe) -> list[ep_ops.fp8.QuantizedTensor]:
    casts = on_device(fp8_recipe.encode(fp8_recipe.activations(recipe), fp8_recipe.weights(recipe)), x.device)
    return [
        ep_ops.fp8.quantize(x, (cast.rows, cast.columns), dtype=fp8_recipe.DTYPES[cast.format], pow2_scale=cast.pow2)
        for cast in casts
    ]


def _bytes(layer: Layer, recipe: ep_ops.fp8.Recipe) -> list[Tensor]:
    return [part for q in _quantized(layer.w_in, recipe) for part in (q.qdata.view(torch.uint8), q.scale)]


def _product(layer: Layer, recipe: ep_ops.fp8.Recipe, frozen: bool) -> list[Tensor]:
    plan = layer.plan()
    rows, product = (
        ep_ops.dispatch(layer.x, plan),
        functools.partial(ep_ops.grouped_mm, offsets=plan.offsets, fp8=recipe),
    )
    if frozen:
        return with_gradients(functools.partial(product, weight=_quantized(layer.w_in, recipe)[1].mT), rows)
    return with_gradients(product, rows, layer.w_in.mT)


def _fused(layer: Layer, recipe: ep_ops.fp8.Recipe) -> list[Tensor]:
    def run(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, b_in: Tensor, b_out: Tensor) -> Tensor:
        return ep_ops.fused_moe(x, layer.plan(), weights, w_in, w_out, b_in=b_in, b_out=b_out, fp8=recipe)

    return with_gradients(run, layer.x, layer.weights, layer.w_in, layer.w_out, layer.b_in, layer.b_out)


def checks(device: torch.device, small: bool) -> Iterator[Check]:
    for shape in [(7, 40, 24)] if small else [(3, 256, 128), (150, 100, 52), (700, 768, 640)]:
        layer, size = Layer(device, torch.bfloat16, *shape), "x".join(map(str, shape))
        for name in ("rowwise", "blockwise", "mxfp8"):
            given = (layer, ep_ops.fp8.Recipe(name))
            yield Check(f"fp8.quantize  {size}", name, functools.partial(_bytes, *given), 0)
            yield Check(f"grouped_mm  {size}", name, functools.partial(_product, *given, False), _PRODUCT_LIMIT)
            yield Check(f"grouped_mm, frozen  {size}", name, functools.partial(_product, *given, True), _PRODUCT_LIMIT)
            yield Check(f"fused_moe swiglu, bias  {size}", name, functools.partial(_fused, *given), _LAYER_LIMIT)
