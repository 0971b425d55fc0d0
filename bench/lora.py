"""A training step with LoRA, beside a full one and beside PEFT on transformers' default experts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import ep_ops
from bench.measure import Result, Suite, reason, saved_mib, verify
from bench.workloads import LIMITS, Shape, Workload, ours
from ep_ops._weights.base import PartedTensor, parts_of
from ep_ops.meta.operands import factors_of

RANK, SCALE = 16, 2.0
BF16 = torch.bfloat16


class Trainee(NamedTuple):
    forward: Callable[[], Tensor]
    trained: Sequence[Tensor]
    frozen: Sequence[Tensor]


def run(suite: Suite) -> Iterator[Result]:
    cpu = [Shape(2048, 1024, 512), Shape(256, 1024, 512, dtype=BF16)]
    gpu = [Shape(16384, 2048, 768, 128, dtype=BF16, routing="uniform")]
    for shape in suite.pick(quick=[Shape(32, 64, 64)], cpu=cpu, gpu=gpu):
        yield _contest(suite, Workload(shape, suite.device))


def _lora(work: Workload) -> ep_ops.LoRA:
    def factor(height: int, width: int) -> Tensor:
        return (0.3 * torch.randn(work.shape.experts, height, width) / width**0.5).to(work.x).requires_grad_()

    dim, hidden = work.shape.dim, work.shape.hidden
    return ep_ops.LoRA(factor(RANK, dim), factor(2 * hidden, RANK), factor(RANK, hidden), factor(dim, RANK), SCALE)


def _adapted(work: Workload, lora: ep_ops.LoRA, format: str | None) -> Trainee:
    pair = [w.detach() if format is None else ep_ops.quant.quantize(w, format) for w in (work.w_in, work.w_out)]
    parts = [part for w in pair for part in (parts_of(w) if isinstance(w, PartedTensor) else [w])]
    factors = [factor for factor in factors_of(lora) if factor is not None]
    return Trainee(functools.partial(ours, work.ids, work.x, work.weights, *pair, lora=lora), factors, parts)


def _peft(work: Workload, lora: ep_ops.LoRA) -> Trainee:
    import peft
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    shape = work.shape
    config = Qwen3MoeConfig(hidden_size=shape.dim, moe_intermediate_size=shape.hidden, num_experts=shape.experts)
    config._experts_implementation = "auto"
    experts = Qwen3MoeExperts(config)
    experts.load_state_dict({"gate_up_proj": work.w_in.detach(), "down_proj": work.w_out.detach()}, assign=True)
    given = {"gate_up_proj": (lora.a_in, lora.b_in), "down_proj": (lora.a_out, lora.b_out)}
    options = peft.LoraConfig(r=RANK, lora_alpha=RANK * SCALE, target_modules=[], target_parameters=list(given))
    model = peft.inject_adapter_in_model(options, torch.nn.ModuleDict({"experts": experts}))
    for wrapper in model.modules():
        if hasattr(wrapper, "parameter_name"):
            a, b = given[wrapper.parameter_name]
            assert a is not None and b is not None
            wrapper.lora_A.default.weight.data = a.detach().flatten(0, 1)
            wrapper.lora_B.default.weight.data = b.detach().permute(1, 2, 0).flatten(1)
    trained = [each for each in model.parameters() if each.requires_grad]
    return Trainee(functools.partial(model.experts, work.x, work.ids, work.weights), trained, (work.w_in, work.w_out))


def _step(work: Workload, trainee: Trainee) -> list[Tensor]:
    y = trainee.forward()
    return [y.detach(), *torch.autograd.grad(y, (work.x, work.weights, *trainee.trained), work.dy)]


def _contest(suite: Suite, work: Workload) -> Result:
    result, lora = Result("lora", f"training step, rank {RANK}, {work.shape}", {}), _lora(work)
    trainees = {
        "ep_ops, all weights": Trainee(functools.partial(work.forward, ours), (work.w_in, work.w_out), ()),
        "ep_ops, LoRA": _adapted(work, lora, None),
        "ep_ops, LoRA on nf4": _adapted(work, lora, "nf4"),
    }
    limit, wanted = LIMITS[work.shape.dtype], {}
    for name, trainee in trainees.items():
        with ep_ops.backend("reference"):
            want = _step(work, trainee)
        verify(name, _step(work, trainee), want, limit)
        wanted[name] = want[:3]  # y and the gradients of x and the weights. PEFT lays out the factors differently
    try:
        if not suite.torch_can_time(work.shape.dtype):
            raise RuntimeError("this processor has no bf16 instructions")
        theirs = _peft(work, lora)
        verify("PEFT", _step(work, theirs)[:3], wanted["ep_ops, LoRA"], limit)
        trainees["PEFT on transformers"] = theirs
    except Exception as error:
        result.skipped["PEFT on transformers"] = reason(error)
    steps = {name: functools.partial(_step, work, trainee) for name, trainee in trainees.items()}
    for name, ms in suite.race(dict(steps), 60, steady=True).items():
        forward, trained, frozen = trainees[name]
        saved = saved_mib(forward, (*trained, *frozen))
        result.rows[name] = {"ms": ms, "saved MiB": saved, "peak MiB": suite.peak_mib(steps[name])}
    return result
