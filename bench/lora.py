"""A training step with LoRA, beside a full one and beside PEFT on transformers' default experts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import ep_ops
from bench.measure import Result, Suite, reason, saved_mib, verify
from bench.workloads import LIMITS, Shape, Workload, ours
from ep_ops._weights.base import PartedTensor, parts_of

RANK, SCALE = 16, 2.0
BF16 = torch.bfloat16
# The forward pass, and the parameters that it trains and that it leaves frozen.
Trainee = tuple[Callable[[], Tensor], Sequence[Tensor], Sequence[Tensor]]


def run(suite: Suite) -> Iterator[Result]:
    cpu = [Shape(2048, 1024, 512), Shape(256, 1024, 512, dtype=BF16)]
    gpu = [Shape(16384, 2048, 768, 128, dtype=BF16, routing="uniform")]
    for shape in suite.pick(quick=[Shape(32, 64, 64)], cpu=cpu, gpu=gpu):
        yield _contest(suite, Workload(shape, suite.device))


def _factors(work: Workload) -> list[Tensor]:
    shapes = [
        each for e, out, width in (work.w_in.shape, work.w_out.shape) for each in ((e, RANK, width), (e, out, RANK))
    ]
    return [(0.3 * torch.randn(each) / each[2] ** 0.5).to(work.x).detach().requires_grad_() for each in shapes]


def _adapted(work: Workload, factors: list[Tensor], format: str | None) -> Trainee:
    pair = [w.detach() if format is None else ep_ops.quant.quantize(w, format) for w in (work.w_in, work.w_out)]
    lora = ep_ops.LoRA(factors[0], factors[1], factors[2], factors[3], SCALE)
    parts = [part for w in pair for part in (parts_of(w) if isinstance(w, PartedTensor) else [w])]
    return functools.partial(ours, work.ids, work.x, work.weights, *pair, lora=lora), factors, parts


def _peft(work: Workload, factors: list[Tensor]) -> Trainee:
    import peft
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    shape = work.shape
    config = Qwen3MoeConfig(hidden_size=shape.dim, moe_intermediate_size=shape.hidden, num_experts=shape.experts)
    config._experts_implementation = "auto"
    experts: Any = Qwen3MoeExperts(config)
    experts.load_state_dict({"gate_up_proj": work.w_in.detach(), "down_proj": work.w_out.detach()}, assign=True)
    given = {"gate_up_proj": factors[:2], "down_proj": factors[2:]}
    options = peft.LoraConfig(r=RANK, lora_alpha=RANK * SCALE, target_modules=[], target_parameters=list(given))
    model = peft.inject_adapter_in_model(options, torch.nn.ModuleDict({"experts": experts}))
    for wrapper in model.modules():
        if hasattr(wrapper, "parameter_name"):
            a, b = given[wrapper.parameter_name]
            wrapper.lora_A.default.weight.data = a.detach().flatten(0, 1)
            wrapper.lora_B.default.weight.data = b.detach().permute(1, 2, 0).flatten(1)
    trained = [each for each in model.parameters() if each.requires_grad]
    return functools.partial(model.experts, work.x, work.ids, work.weights), trained, (work.w_in, work.w_out)


def _step(work: Workload, trainee: Trainee) -> list[Tensor]:
    y = trainee[0]()
    return [y.detach(), *torch.autograd.grad(y, (work.x, work.weights, *trainee[1]), work.dy)]


def _contest(suite: Suite, work: Workload) -> Result:
    result, factors = Result("lora", f"training step, rank {RANK}, {work.shape}", {}), _factors(work)
    trainees: dict[str, Trainee] = {
        "ep_ops, all weights": (functools.partial(work.forward, ours), (work.w_in, work.w_out), ()),
        "ep_ops, LoRA": _adapted(work, factors, None),
        "ep_ops, LoRA on nf4": _adapted(work, factors, "nf4"),
    }
    limit, wanted = LIMITS[work.shape.dtype], {}
    for name, trainee in trainees.items():
        with ep_ops.backend("reference"):
            want = _step(work, trainee)
        verify(name, _step(work, trainee), want, limit)
        wanted[name] = want[:3]  # PEFT orders the factors' gradients in its own way
    try:
        theirs = _peft(work, factors)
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
