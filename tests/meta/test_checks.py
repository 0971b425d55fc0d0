"""A wrong argument gets an error that names it, at once, and the same one under ``torch.compile``."""

import re

import pytest
import torch

import ep_ops
from ep_ops import combine, dispatch, fused_moe, grouped_mm, make_plan, pad_groups, unpad_groups

ids, weights, x = torch.zeros(5, 2, dtype=torch.int64), torch.ones(5, 2), torch.ones(5, 8)
w_in, w_out, rows = torch.ones(4, 6, 8), torch.ones(4, 8, 3), torch.ones(10, 8)
plan = make_plan(ids, 4)
offsets = plan.offsets
many_ids = ids[:1].expand(2**30, 2)  # no memory behind it

MISTAKES = [
    (lambda: make_plan(ids[0], 4), "topk_ids must have shape [T, K]"),
    (lambda: make_plan([[0]], 4), "topk_ids must be a tensor"),
    (lambda: make_plan(weights, 4), "topk_ids has dtype torch.float32"),
    (lambda: make_plan(ids, 0), "num_experts is 0"),
    (lambda: make_plan(ids, 2**20), "num_experts is 1048576; it must be between 1 and 65536"),
    (lambda: make_plan(ids, 4.0), "num_experts must be an int"),
    (lambda: make_plan(ids, 4, align=0), "align is 0"),
    (lambda: make_plan(ids.new_zeros(1, 2000), 4), "top-k, the second dimension of topk_ids, is 2000"),
    (lambda: make_plan(many_ids, 4), "topk_ids needs 2147483648 rows"),
    (lambda: make_plan(ids, 2**16, align=2**16, pad_empty=True), "With its padding, topk_ids needs"),
    (lambda: make_plan(ids, 4, capacity_factor=1.0, max_tokens=8), "capacity_factor bounds"),
    (lambda: make_plan(ids.new_zeros(9, 2), 4, max_tokens=4), "topk_ids has 9 tokens, but max_tokens is 4"),
    (lambda: make_plan(ids, 4, layer=-1), "layer is -1"),
    (lambda: make_plan(ids, 4, layer=torch.ones(2)), "it must be one integer"),
    (lambda: make_plan(ids, 4, group="ep"), "group must be a process group"),
    (lambda: make_plan(ids, 4, transport="tcp"), "transport is 'tcp'"),
    (lambda: dispatch(x, ids), "plan must come from ep_ops.make_plan"),
    (lambda: dispatch(x[None], plan), "x must have shape [T, D]"),
    (lambda: dispatch(x[:4], plan), "x has 4 tokens, but the plan was made for 5"),
    (lambda: dispatch(x.to("meta"), plan), "x is on meta, but the plan is on cpu"),
    (lambda: combine(x, plan), "rows has 5 rows, but plan.num_rows is 10"),
    (lambda: combine(rows.long(), plan), "rows has dtype torch.int64"),
    (lambda: combine(rows, plan, weights[:, :1]), "topk_weights has 1 columns, but topk_ids had 2"),
    (lambda: combine(rows, plan, ids), "topk_weights has dtype torch.int64"),
    (lambda: grouped_mm(rows, w_in, offsets), "weight [e, in, out] has 6 input features, but the width of rows is 8"),
    (lambda: grouped_mm(rows, w_out[:2], offsets), "weight has 2 experts, but the length of offsets is 4"),
    (lambda: grouped_mm(rows, w_out.half(), offsets), "weight has dtype torch.float16, but rows has torch.float32"),
    (lambda: grouped_mm(rows, w_out, offsets.float()), "offsets has dtype torch.float32"),
    (lambda: grouped_mm(rows, w_out, offsets.to("meta")), "offsets is on meta"),
    (lambda: grouped_mm(rows, w_out, offsets, bias=x[:4]), "bias has 8 columns"),
    (lambda: grouped_mm(rows, w_out, offsets, out_dtype=torch.int8), "out_dtype has dtype torch.int8"),
    (lambda: pad_groups(rows, offsets, -1), "align is -1"),
    (lambda: unpad_groups(rows, offsets, 2, -3), "num_rows is -3"),
    (lambda: fused_moe(x, plan, weights, w_in[:2], w_out[:2]), "w_in has 2 experts, but the plan was made with"),
    (lambda: fused_moe(x, plan, weights, w_in.mT, w_out), "w_in [e, 2F, D] has 6 input features"),
    (lambda: fused_moe(x, plan, weights, w_in, w_out.mT), "w_out [e, D, F] has 3 output features"),
    (lambda: fused_moe(x, plan, weights, w_in, w_out, activation="gelu"), "w_in has 6 output features, but an ungated"),
    (lambda: fused_moe(x, plan, weights, w_in, w_out, activation="silu"), "activation is 'silu'"),
    (lambda: fused_moe(x, plan, weights, w_in, w_out, activation=torch.sin), "result of activation has 6 columns"),
    (lambda: fused_moe(x, plan, weights, w_in, w_out, b_out=x[:4, :3]), "b_out has 3 columns"),
    (lambda: fused_moe(x.half(), plan, weights, w_in, w_out), "w_in has dtype torch.float32, but x has torch.float16"),
    (lambda: fused_moe(x, plan, None, w_in, w_out), "topk_weights must be a tensor"),
    (lambda: ep_ops.Activation("gelu", limit=7.0), "'gelu' has no gate"),
    (lambda: ep_ops.Activation("geglu", alpha=2.0), "alpha applies to 'swiglu' only"),
    (lambda: ep_ops.backend("cuda"), "backend is 'cuda'"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=[message[:40] for _, message in MISTAKES])
@pytest.mark.filterwarnings("error::UserWarning")  # after the graph break, Dynamo must not wander into a kernel
def test_the_error_names_the_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)) as eager:
        call()
    with pytest.raises(eager.type) as compiled:
        torch.compile(call, backend="eager")()
    assert str(compiled.value) == str(eager.value)
    torch.compiler.reset()
    with pytest.raises(Exception) as whole:
        torch.compile(call, backend="eager", fullgraph=True)()
    assert message.replace("'", "") in str(whole.value).replace("\\", "").replace("'", "")


@pytest.mark.parametrize(
    ("name", "top_k", "experts", "align"), [("top-k", 2000, 4, 2), ("num_experts", 2, 2**17, 2), ("align", 2, 4, 2**17)]
)
def test_a_limit_holds_for_a_dynamic_size(name, top_k, experts, align):
    def counts(ids, experts, align):
        return make_plan(ids, experts, align=align).counts

    with pytest.raises(Exception, match=f"{name}.* must be between"):
        torch.compile(counts, backend="eager", dynamic=True)(ids.new_zeros(3, top_k), experts, align)
