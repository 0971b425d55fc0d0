"""Packed experts with LoRA on two ranks, against one process on their dequantized weights."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ep_ops
from ep_ops import quant
from ep_ops.nn._init import init_experts_
from ep_ops.parallel import ExpertParallel, ExpertPlacement, local_state_names, place_experts
from tests.ep_ops.parallel.test_compositions import whole
from tests.support.oracle import assert_near
from tests.support.packed import FORMATS
from tests.support.ranks import run_ranks

SHARES = [slice(0, 4), slice(4, None)]


def make(format, experts=4, mesh=None, late=False, seed=0, **options):
    """``late`` packs and adapts after sharding."""
    torch.manual_seed(seed)
    module = ep_ops.nn.Experts(experts, 64, 64, bias=True)
    if mesh is not None and late:
        parallelize_module(module, mesh, ExpertParallel(grad_reduce="sum", **options))
    if format is not None:
        quant.quantize_experts(module, format)
    module.add_lora(3, 6)
    module.b_in.requires_grad_()
    for factor in (module.lora_b_in, module.lora_b_out):
        init_experts_(factor, 0.3, module._layout.expert_of_slot())
    if mesh is not None and not late:
        parallelize_module(module, mesh, ExpertParallel(grad_reduce="sum", **options))
    return module


def step(module, own=slice(None), forward=None, gradients=True):
    generator = torch.Generator().manual_seed(1)
    x, dy = torch.randn(2, 11, 64, generator=generator)
    ids, weights = (
        torch.randint(module.num_experts, (11, 2), generator=generator),
        torch.rand(11, 2, generator=generator),
    )
    x, weights = x[own].requires_grad_(), weights[own].requires_grad_()
    module.zero_grad()
    y = (module if forward is None else forward)(x, ids[own], weights)
    y.backward(dy[own])
    trained = {name: p.grad for name, p in module.named_parameters() if p.requires_grad and gradients}
    whole = {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in trained.items()}
    return {"y": y.detach(), "x": x.grad, "weights": weights.grad}, whole


def check(module, one, own, **options):
    """``one`` is the same layer in one process."""
    plain = copy.deepcopy(one)
    for name in ("w_in", "w_out"):
        if isinstance(weight := getattr(one, name), quant.PackedTensor):
            setattr(plain, name, torch.nn.Parameter(weight.dequantize(), requires_grad=False))
    got, want = step(module, own, **options), step(plain, gradients=options.get("gradients", True))
    assert_near(got[0], {name: value[own] for name, value in want[0].items()})
    assert_near(got[1], want[1])


def _formats(rank):
    mesh = init_device_mesh("cpu", (2,))
    for index, format in enumerate((*FORMATS, None)):
        module = make(format, mesh=mesh, late=index % 2 == 0)
        assert module.w_in.to_local().shape[0] == module.lora_a_in.to_local().shape[0] == 2
        check(module, make(format), SHARES[rank])
    module = make("nvfp4", mesh=mesh)
    check(module, make("nvfp4"), SHARES[rank], forward=torch.compile(module, fullgraph=True, backend="aot_eager"))
    want = step(module, SHARES[rank])[0]
    module.merge_lora()
    assert type(module.w_in.to_local()) is torch.Tensor
    assert_near(step(module, SHARES[rank])[0], want)


@pytest.mark.versions
def test_every_format_under_expert_parallelism():
    run_ranks(2, _formats)


def _placed(rank, folder):
    mesh, own = init_device_mesh("cpu", (2,)), SHARES[rank]
    module, one = make("nvfp4", 3, mesh, slots_per_rank=3), make("nvfp4", 3)
    optimizer = torch.optim.Adam([p for p in module.parameters() if p.requires_grad], lr=0.0)
    step(module, own)
    optimizer.step()
    place_experts(module, ExpertPlacement([[2, -1, 0], [1, 2, -1]]), optimizer)
    check(module, one, own, gradients=False)
    state = module.state_dict()
    assert torch.equal(state["w_out"].full_tensor().dequantize(), one.w_out.dequantize())
    dcp.save(state, checkpoint_id=folder)
    for other, share in (
        (make("nvfp4", 3, mesh, seed=1, slots_per_rank=2), own),
        (make("nvfp4", 3, seed=1), slice(None)),
    ):
        state = other.state_dict()
        dcp.load(state, checkpoint_id=folder)
        other.load_state_dict(state)
        check(other, one, share, gradients=False)


def test_they_move_with_a_placement_and_go_through_a_distributed_checkpoint(tmp_path):
    run_ranks(2, _placed, tmp_path)


def _fsdp(rank):
    for format, experts in (("nvfp4", 4), ("int8", 2)):
        module = fully_shard(make(format, experts))
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        assert module.w_in.to_local().qdata.shape[0] == experts // 2
        for _ in range(2):
            check(module, make(format, experts), SHARES[rank])
    for block in ((32, 32), (1, -1)):
        quantize = functools.partial(ep_ops.fp8.quantize, block=block)
        sharded, one = fully_shard(adapted_model(quantize, 0).experts), adapted_model(quantize, 0).experts
        assert sharded.w_in.to_local().qdata.shape[0] == 2
        for _ in range(2):
            for got, want in zip(step(sharded), step(one), strict=True):
                assert_near(got, want)
    with pytest.raises(ValueError, match="2 ranks do not divide 3"):
        step(fully_shard(make("nf4", 3)))
    with pytest.raises(ValueError, match="Call add_lora before fully_shard"):
        fully_shard(ep_ops.nn.Experts(4, 64, 64)).add_lora(2, 2)
    with pytest.raises(ValueError, match="Pack them before fully_shard"):
        quant.quantize_experts(fully_shard(ep_ops.nn.Experts(4, 64, 64)), "nf4")


@pytest.mark.versions
def test_fsdp_gathers_the_bytes():
    run_ranks(2, _fsdp)


def adapted_model(quantize, seed, mesh=None):
    """Only the frozen weights depend on ``seed``."""
    torch.manual_seed(seed)
    weights = {name: quantize(torch.randn(4, rows, 64) / 8) for name, rows in (("w_in", 128), ("w_out", 64))}
    torch.manual_seed(0)
    model = ep_ops.nn.MoE(64, 64, 4, 2)
    for name, weight in weights.items():
        setattr(model.experts, name, torch.nn.Parameter(weight, requires_grad=False))
    model.experts.add_lora(2, 4)
    for factor in (model.experts.lora_b_in, model.experts.lora_b_out):
        init_experts_(factor, 0.3, None)
    return model if mesh is None else parallelize_module(model, mesh, ExpertParallel())


def _check_ddp(rank, model, single):
    wrapped, x = DistributedDataParallel(model), torch.randn(2, 5, 64)
    (single(x).square().sum() / 2).backward()
    wrapped(x[rank]).square().sum().backward()
    grads = [{n: whole(p.grad) for n, p in each.named_parameters() if p.requires_grad} for each in (model, single)]
    assert len(grads[0]) == 5
    assert_near(*grads)


def _ddp(rank):
    packers = [functools.partial(quant.quantize, format=format) for format in FORMATS]
    fp8 = [functools.partial(ep_ops.fp8.quantize, block=block) for block in ((128, 128), (1, -1), (1, 32))]
    for quantize in (*packers, *fp8):  # DDP gives every rank the weights of rank 0
        _check_ddp(rank, adapted_model(quantize, rank), adapted_model(quantize, 0))
    for quantize, mesh in ((packers[0], init_device_mesh("cpu", (2,))), (_torchao_int8, None)):
        model = adapted_model(quantize, 0, mesh)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, local_state_names(model))
        _check_ddp(rank, model, adapted_model(quantize, 0))


def _torchao_int8(weight):
    from torchao.quantization import Int8Tensor, PerRow

    return Int8Tensor.from_hp(weight, PerRow())


def test_ddp_trains_lora_over_quantized_experts():
    run_ranks(2, _ddp)


def _along_hidden(rank):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("ep", "tp"))
    for late in (False, True):
        check(make(None, mesh=mesh["ep"], late=late, weight_mesh=mesh), make(None), slice(None))
    with pytest.raises(ValueError, match="w_in is packed, so it is sharded by expert only"):
        make("nf4", mesh=mesh["ep"], weight_mesh=mesh)
    with pytest.raises(ValueError, match="packed weights are sharded by expert only"):
        make("nf4", mesh=mesh["ep"], late=True, weight_mesh=mesh)


def test_the_factors_shard_along_f_and_packed_weights_refuse_to():
    run_ranks(2, _along_hidden)
