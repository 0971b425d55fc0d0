"""A whole block, router included, through each way that users call it, on the shapes of released models."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ep_ops
from bench import limits
from bench.layer import BF16, PEAK
from bench.measure import Headline, Result, Run, Suite, checked, verify
from bench.workloads import LIMITS, Shape, Workload, drawn, ours

Block = Callable[[Tensor], Tensor]
MODULE, LORA_RANK = "ep_ops, nn.MoE", 16
_BUSY_ROWS = 256  # from this many rows an expert, a step should be bound by arithmetic


class Blocks:
    """The same layer behind each interface. They share their parameters."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        work, self.shape = Workload(shape, device), shape
        self.w_in, self.w_out, self.dy = nn.Parameter(work.w_in), nn.Parameter(work.w_out), work.dy[None]
        # The logits are a token's first E features, which lie far apart. So a router in bf16 chooses as one in fp32.
        self.router = nn.Parameter(torch.eye(shape.experts, shape.dim).to(work.x))
        places = torch.rand(shape.tokens, shape.experts).argsort(1) - shape.experts / 2
        x = torch.cat([(places / 64).to(work.x), work.x.detach()[:, shape.experts :]], 1)
        self.x = x[None].requires_grad_()

    def functions(self) -> Block:
        def block(x: Tensor) -> Tensor:
            logits, ids = F.linear(x[0].float(), self.router.float()).topk(self.shape.top_k)
            return ours(ids, x[0], logits.softmax(1), self.w_in, self.w_out)[None]

        return block

    def module(self, **options: Any) -> ep_ops.nn.MoE:
        shape = self.shape
        moe = ep_ops.nn.MoE(
            shape.dim, shape.hidden, shape.experts, shape.top_k, renormalize=True, device="meta", **options
        )
        parameters = {"router.weight": self.router, "experts.w_in": self.w_in, "experts.w_out": self.w_out}
        moe.load_state_dict(parameters, assign=True)
        return moe

    def transformers(self, implementation: str) -> nn.Module:
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

        ep_ops.integrations.transformers.register()
        shape = self.shape
        config = Qwen3MoeConfig(hidden_size=shape.dim, moe_intermediate_size=shape.hidden, num_experts=shape.experts)
        config.num_experts_per_tok, config.norm_topk_prob = shape.top_k, True
        config._experts_implementation = implementation
        with torch.device("meta"):
            block = Qwen3MoeSparseMoeBlock(config)
        parameters = {"gate.weight": self.router, "experts.gate_up_proj": self.w_in, "experts.down_proj": self.w_out}
        block.load_state_dict({name: each.detach() for name, each in parameters.items()}, assign=True)
        return block

    def peft(self, implementation: str) -> nn.Module:
        import peft

        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=LORA_RANK, target_modules=[], target_parameters=names)
        return peft.inject_adapter_in_model(config, self.transformers(implementation))

    def infer(self, block: Block) -> list[Tensor]:
        with torch.no_grad():
            return [block(self.x)]

    def step(self, block: Block) -> list[Tensor]:
        """The result and the tokens' gradient. Every parameter's gradient is computed too."""
        parameters = block.parameters() if isinstance(block, nn.Module) else (self.router, self.w_in, self.w_out)
        y = block(self.x)
        dx, *_ = torch.autograd.grad(y, [self.x, *(each for each in parameters if each.requires_grad)], self.dy)
        return [y.detach(), dx]


def run(suite: Suite) -> Iterator[Result]:
    tiny = Shape(1, 64, 32, 8, 2, routing="uniform")
    yield _contest(suite, tiny, "tiny block", target=1.4)
    for tokens in [] if suite.quick else [1, 16, 256, 8192]:
        yield _contest(suite, drawn(suite, tokens, BF16, "inference"), "inference")
    for tokens, dtype in [(16, BF16)] if suite.quick else [(128, BF16), (2048, torch.float32), (8192, BF16)]:
        yield _contest(suite, drawn(suite, tokens, dtype, "training"), "training step")
    yield _contest(suite, drawn(suite, 256, BF16 if suite.torch_can_time(BF16) else torch.float32, "LoRA"), "LoRA step")


def _contest(suite: Suite, shape: Shape, work: str, target: float = 1.0) -> Result:
    torch.compiler.reset()
    blocks = Blocks(shape, suite.device)
    method, host = (
        blocks.step if "step" in work else blocks.infer,
        blocks.peft if "LoRA" in work else blocks.transformers,
    )
    makers: dict[str, Callable[[], Any]] = {
        "ep_ops, functions": blocks.functions,
        MODULE: blocks.module,
        f"ep_ops in {host.__name__}": functools.partial(host, "ep_ops"),
    }
    if "training" in work and not suite.torch_can_time(shape.dtype):  # transformers' router is such a GEMM
        del makers["ep_ops in transformers"]
    if "LoRA" in work:
        makers = {name: make for name, make in makers.items() if "peft" in name}
    elif not suite.quick:
        makers |= {
            f"{name}, compiled": lambda make=make: torch.compile(make(), dynamic=False) for name, make in makers.items()
        }
    own = list(makers)
    if suite.torch_can_time(shape.dtype) or ("step" not in work and shape.tokens <= 256):
        makers[host.__name__] = functools.partial(host, "grouped_mm")
    with ep_ops.backend("reference"):
        want = method(blocks.functions())

    def bound(make: Callable[[], Block]) -> Run:
        return functools.partial(method, make())

    result = Result("interfaces", f"{work}, {shape}", {})
    limit = LIMITS[shape.dtype]
    runs = checked(
        result, {n: functools.partial(bound, m) for n, m in makers.items()}, lambda n, got: verify(n, got, want, limit)
    )
    # Compiled code checks its guards on each call, which a tiny block's target does not allow for.
    result.goals = [
        Headline(f"{work}, {shape.brief}, {n}", n, [host.__name__], target if n == MODULE else 1.0) for n in own
    ]
    if not suite.on_gpu and "LoRA" not in work and shape.tokens * shape.top_k >= _BUSY_ROWS * shape.experts:
        runs[PEAK], result.rows[PEAK] = (
            limits.multiply_adds(shape.forward_flops * (3 if "step" in work else 1), shape.dtype),
            {},
        )
        result.goals += [Headline(f"{work}, {shape.brief}, {name}", name, [PEAK], 0.8) for name in own]
    for name, ms in suite.race(runs, 8).items():
        result.rows[name]["ms"] = ms
    return result
