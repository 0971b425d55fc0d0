"""Whole steps, for the tests that replay or lower them for a GPU. Each takes a pretended group, mostly of 2 ranks."""

from functools import partial

import torch

import ep_ops
from ep_ops._distributed.collectives import sum_over_groups
from ep_ops._distributed.deferred import Options
from ep_ops._distributed.planning import defer_plan
from ep_ops._ops.collectives import sum_replicas
from ep_ops.testing._tracing import Call
from tests.lowering.triton.shapes import layer, meta
from tests.support.gates import normed, separate, soft_capped
from tests.support.oracle import composed, fused

T, D, F, E, K = 300, 256, 128, 8, 3
BOUNDED = {"capacity_factor": 1.0, "max_tokens": T}


def on_cpu(tensor):
    return torch.zeros_like(tensor, device="cpu", requires_grad=tensor.requires_grad)


def moe(group, form=fused, *, plan=None, dtype=torch.bfloat16, bias=False, **options):
    """On one rank, unless ``plan`` has the options of a plan across ranks."""
    across = {} if plan is None else {"experts": 2 * E, "plan": {"group": group, **plan}}
    return Call(form, layer(T, D, F, E, K, dtype=dtype, bias=bias), across | options)


def drafted(group, *, fp8=None, **options):
    """As ``ExpertParallel`` runs the layer."""

    def step(ids, x, weights, w_in, w_out):
        plan = defer_plan(ids, group, Options(E * group.size(), **options))
        return ep_ops.fused_moe(x, plan, weights, w_in, w_out, fp8=fp8)

    return Call(step, layer(T, D, F, E, K))


def packed(group, *, plan=None):
    """mxfp4 and int4 with a zero point, under LoRA."""
    ids, x, weights, w_in, w_out = map(on_cpu, layer(T, D, F, E, K))
    pair = ep_ops.quant.quantize(w_in, "mxfp4"), ep_ops.quant.quantize(w_out, "int4", zero_point=True)
    lora = ep_ops.LoRA(*(on_cpu(meta(E, *shape)) for shape in ((16, D), (2 * F, 16), (4, F), (D, 4))), 2.0)
    across = {} if plan is None else {"experts": 2 * E, "plan": {"group": group, **plan}}
    return Call(fused, (ids, x, weights, *pair), across | {"lora": lora})


def given_plan(group, *, plan=None, fp8=None):
    """The fused and the composed form, with biases, on a plan that is an input of the graph."""
    ids, *tensors = map(on_cpu, layer(T, D, F, E, K, bias=True))
    across = {} if plan is None else {"group": group, **plan}
    made = ep_ops.make_plan(ids, 2 * E if across else E, **across)

    def step(plan, x, weights, w_in, w_out, b_in, b_out):
        y = ep_ops.fused_moe(x, plan, weights, w_in, w_out, b_in=b_in, b_out=b_out, fp8=fp8)
        rows = ep_ops.grouped_mm(ep_ops.dispatch(y, plan), w_in.mT, plan.offsets, bias=b_in, fp8=fp8)
        return ep_ops.combine(rows, plan, weights)

    return Call(step, (made, *tensors))


def rewritten(group, *, norm=False, fp8=None):
    """The separate ops, around a gate with a trained vector or around a norm."""

    def step(scale, *arguments):
        gate = normed if norm else lambda pre: soft_capped(pre) * scale
        return separate(*arguments, activation=gate, fp8=fp8)

    return Call(step, (meta(F), *layer(T, D, F, E, K, bias=True)))


def padding(group):
    def step(rows, weight, offsets):
        padded, ends = ep_ops.pad_groups(rows, offsets, 16)
        return ep_ops.unpad_groups(ep_ops.grouped_mm(padded, weight, ends), offsets, 16, T)

    return Call(step, (meta(T, D), meta(E, D, F), meta(E, dtype=torch.int32)))


def module(group, *, replay=False, **options):
    block = ep_ops.nn.MoE(D, F, E, K, dtype=torch.bfloat16, **options)

    def step(x, **inputs):
        y, routing = block(x, return_routing=True, **inputs)
        return y, routing.aux_loss

    inputs = {"mask": torch.ones(2, T).bool(), "replay": torch.zeros(2, T, K).int()} if replay else {}
    return Call(step, (on_cpu(meta(2, T, D)),), inputs)


def quantized(group):
    def step(a, b):
        a, b = ep_ops.fp8.quantize(a, (1, 128)), ep_ops.fp8.quantize(b, (48, 40), pow2_scale=True)
        return ep_ops.fp8.mm(a, b.mT), b.dequantize()

    return Call(step, (meta(T, D, grad=False), meta(F, D, grad=False)))


def shuffle(group):
    def step(rows, splits):
        out, *layout = ep_ops.all_to_all_2d(rows, splits, group, out_rows=2 * T, align=8)
        return ep_ops.all_to_all_2d_inverse(out, *layout, group, out_rows=T)[0]

    return Call(step, (meta(T, D), meta(2 * E, dtype=torch.int32)))


def replicas(group):
    order = torch.tensor([[0, 1], [0, 2]])
    return Call(
        lambda grad, order: sum_replicas(grad, order, 0.5, group.group_name), (meta(2, D, F, grad=False), order)
    )


def float64(group):
    return Call(
        ep_ops.grouped_mm,
        (meta(T, D, dtype=torch.float64), meta(E, D, F, dtype=torch.float64), meta(E, dtype=torch.int32)),
    )


def summed(group):
    return Call(lambda part: sum_over_groups(part, (group.group_name,)), (meta(T, D),))


STEPS = {
    "fused": partial(moe, bias=True, recompute=True),
    "composed": partial(moe, form=composed, bias=True, dtype=torch.float16),
    "mxfp8": partial(moe, fp8="mxfp8"),
    "packed": packed,
    "given plan": given_plan,
    "given plan, fp8": partial(given_plan, fp8="blockwise"),
    "own gate": rewritten,
    "own gate, fp8": partial(rewritten, fp8="blockwise"),
    "norm": partial(rewritten, norm=True),
    "padding": padding,
    "quantized": quantized,
    "router": partial(module, z_loss=1e-3, shared_hidden_dim=F, shared_gate=True, expert_capacity_factor=1.0),
    "grouped router": partial(
        module,
        score="sigmoid",
        selection_bias=True,
        expert_groups=4,
        top_groups=2,
        per_sequence=True,
        expert_capacity_factor=1.0,
        drop_by="score",
    ),
    "replayed router": partial(module, replay=True, selection_bias=True, logit_bias=True, bias=True),
    "summed": summed,
    "bounded": partial(moe, plan=BOUNDED, shared=torch.sigmoid),
    "bounded, composed": partial(moe, form=composed, plan=BOUNDED | {"align": 8}),
    "bounded, fp8": partial(moe, plan=BOUNDED, fp8="rowwise", bias=True),
    "bounded, module": partial(drafted, fp8="mxfp8", **BOUNDED),
    "bounded, chunks": partial(drafted, chunks=2, capacity_factor=0.5, max_tokens=T),
    "bounded, two levels": partial(drafted, ranks_per_node=2, **BOUNDED),
    "dropless, two levels": partial(drafted, ranks_per_node=2),
    "dropless": partial(moe, plan={}),
    "dropless, composed": partial(moe, form=composed, plan={}),
    "dropless, fp8": partial(moe, plan={}, fp8="blockwise"),
    "dropless, given plan": partial(given_plan, plan={}),
    "shuffle": shuffle,
    "replicas": replicas,
}
