"""``python -m ep_ops train``: one rank's training loop, and what it prints."""

import argparse
import collections
import contextlib
import dataclasses
import math
import random
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.optim import Optimizer

from ep_ops.cli import UsageError, checkpoints, ranks
from ep_ops.cli.checkpoints import Checkpoint
from ep_ops.cli.model import ModelShape, Transformer
from ep_ops.lowering import select
from ep_ops.lowering.cpu import build
from ep_ops.parallel import ExpertParallel, clip_grad_norm_, measure_load

_WARMUP_STEPS = 10


def model_shape(args: argparse.Namespace) -> ModelShape:
    return ModelShape(**{field.name: getattr(args, field.name) for field in dataclasses.fields(ModelShape)})


def train(device: torch.device, args: argparse.Namespace, text: bytes, source: str, resume: Checkpoint | None) -> int:
    world = args.ep * args.fsdp
    shape, data = model_shape(args), torch.frombuffer(bytearray(text), dtype=torch.uint8)
    torch.manual_seed(args.seed)
    model = Transformer(shape, args.fp8).to(device)
    if resume is not None:
        for moe in model.moe_layers():
            moe.router.renormalize = resume.renormalize
    _print_job(model, args, device, f"{len(text):,} bytes from {source}")
    _distribute(model, args, device)
    plain = [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]
    sharded = [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]
    # One group each: an optimizer's batched update cannot mix plain tensors and DTensors.
    optimizer = torch.optim.AdamW([{"params": group} for group in (plain, sharded) if group], lr=args.lr)
    if resume is not None:
        _resume(resume, model, optimizer, args, device)
    done, last = resume.step if resume else 0, resume

    def backward(step: int) -> tuple[Tensor, Tensor]:
        """Leave the clipped gradients of ``step`` in the model. Returns its loss and their norm."""
        batch = _batch(data, args, step).chunk(world)[ranks.rank()].to(device)
        with _printing_kernels() if step == done + 1 else contextlib.nullcontext():
            with torch.autocast(device.type, torch.bfloat16, enabled=args.dtype == "bf16"):
                loss, balance = model(batch)
            (loss + balance).backward()
        if world > 1 and plain:
            _average_gradients(plain)
        return loss.detach(), clip_grad_norm_(model.parameters(), 1.0)

    ahead = None  # the next step's loss and norm, if a checkpoint has already run its backward pass
    logged_step, logged_time = done, time.perf_counter()
    for step in range(done + 1, args.steps + 1):
        loss, _ = ahead or backward(step)
        ahead = None
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(step / _WARMUP_STEPS, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        saving = args.checkpoint_dir and (step % args.checkpoint_every == 0 or step == args.steps)
        if saving or step % args.log_every == 0 or step in (done + 1, args.steps):
            mean_loss, load = _collect(model, loss, args)
            now = time.perf_counter()
            speed = (step - logged_step) * args.batch * args.seq_len / (now - logged_time)
            logged_step, logged_time = step, now
            count = f"{step:>{len(str(args.steps))}}/{args.steps}"
            ranks.say(f"step {count}  loss {mean_loss:.5f}  {speed:>9,.0f} tokens/s  {load}")
            if not math.isfinite(mean_loss):
                return _diverged("The loss is", last)
        if saving:
            # Finite weights can be too large to compute with, so they must first get through the next step's batch.
            ahead = backward(step + 1)
            if not _finite([*ahead, *_state(model, optimizer)], device):
                return _diverged(f"Step {step} is not saved: its weights, or what they compute, are", last)
            last = checkpoints.save(args.checkpoint_dir, step, shape, model, optimizer)
    return 0


def _resume(
    saved: Checkpoint, model: Transformer, optimizer: Optimizer, args: argparse.Namespace, device: torch.device
) -> None:
    checkpoints.load(saved, model, optimizer)
    if not _finite(_state(model, optimizer), device):
        advice = checkpoints.MOVE_AWAY.format(saved.path.name)
        raise UsageError(f"{saved.path} holds weights or moments that are not finite. {advice}")
    ranks.say(f"resumed from {saved.path}" + (", which has reached --steps" if saved.step >= args.steps else ""))
    if saved.renormalize and args.top_k == 1:
        ranks.say("in that model every routing weight is 1, so only the balance loss trains the routers")
    if not saved.has_checksums:
        ranks.say(f"{saved.path} has no checksums: only its files' sizes and its tensors' CRCs were checked")


def _state(model: torch.nn.Module, optimizer: Optimizer) -> list[Tensor]:
    return [*model.parameters(), *(value for moments in optimizer.state.values() for value in moments.values())]


@torch.no_grad()
def _finite(tensors: list[Tensor], device: torch.device) -> bool:
    """Whether ``tensors`` are finite on every rank."""
    shards = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    finite = torch.stack([shard.isfinite().all().to(device) for shard in shards]).all().int()
    if dist.is_initialized():
        dist.all_reduce(finite, dist.ReduceOp.MIN)
    return bool(finite)


def _distribute(model: Transformer, args: argparse.Namespace, device: torch.device) -> None:
    """Shard the experts, compile, then shard the rest."""
    world = args.ep * args.fsdp
    if world > 1:
        mesh = init_device_mesh(device.type, (args.fsdp, args.ep), mesh_dim_names=("fsdp", "ep"))
    if args.ep > 1:
        max_tokens = args.batch // world * args.seq_len if args.capacity_factor else None
        levels = {"chunks": args.chunks, "ranks_per_node": args.ranks_per_node}
        style = ExpertParallel(args.capacity_factor, max_tokens, args.transport, **levels)
        for moe in model.moe_layers():
            parallelize_module(moe, mesh["ep"], style)
    if not args.eager:
        # fullgraph cannot cross FSDP's hooks, so under FSDP each block's forward is one graph between them.
        for module in [model] if args.fsdp == 1 else model.blocks:
            module.forward = torch.compile(module.forward, fullgraph=True)
    if args.fsdp > 1:
        # The experts have a mesh of their own, so each block's FSDP unit holds only those.
        for block, moe in zip(model.blocks, model.moe_layers(), strict=True):
            dense = set(block.parameters()) - set(moe.experts.parameters())
            fully_shard(block, mesh=mesh["fsdp"], ignored_params=dense)
        fully_shard(model, mesh=init_device_mesh(device.type, (world,), mesh_dim_names=("all",)))


def _batch(data: Tensor, args: argparse.Namespace, step: int) -> Tensor:
    """``[batch, seq_len + 1]``. It depends on the seed and the step alone, so any ranks can resume at any step."""
    draw = random.Random(f"{args.seed} {step}")
    starts = [draw.randrange(len(data) - args.seq_len) for _ in range(args.batch)]
    return data[torch.tensor(starts)[:, None] + torch.arange(args.seq_len + 1)].long()


def _average_gradients(parameters: list[torch.nn.Parameter]) -> None:
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flat = torch.cat([grad.flatten() for grad in grads])
    dist.all_reduce(flat)
    flat /= dist.get_world_size()
    for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(mean.view_as(grad))


def _diverged(subject: str, last: Checkpoint | None) -> int:
    """Say so, and return the exit status."""
    way_back = f" The job then resumes from {last.path}, or if you move that away, from earlier." if last else ""
    ranks.say(f"{subject} no longer finite. Lower --lr.{way_back}")
    return 1


def _print_job(model: Transformer, args: argparse.Namespace, device: torch.device, data: str) -> None:
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    precision = args.dtype + (f", experts in FP8 ({args.fp8})" if args.fp8 else "")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    ranks.say(f"data     {data}")
    ranks.say(f"model    {millions:.2f}M parameters, {args.layers} layers, top {args.top_k} of {args.experts} experts")
    ranks.say(f"ranks    {args.ep * args.fsdp} on {name} (ep {args.ep}, fsdp {args.fsdp}), {precision}")
    if not args.eager:
        ranks.say("compiling with fullgraph=True; the first time takes a minute or two")


@contextlib.contextmanager
def _printing_kernels() -> Iterator[None]:
    """Print the kernels that the block selects."""
    ops = collections.defaultdict(set)
    with select.observe(lambda choice: ops[choice.backend].add(choice.op)):
        yield
    for backend, names in ops.items():
        how = f" (compiled C++, {build.host_isa()})" if backend == "cpu" else ""
        ranks.say(f"kernels  {backend}: {', '.join(sorted(names))}{how}")
    if not ops:
        ranks.say("kernels  triton, already selected and inlined in the cached graph")


def _collect(model: Transformer, loss: Tensor, args: argparse.Namespace) -> tuple[float, str]:
    """The mean ``loss`` of all ranks, and a description of the experts' load since the last call."""
    world, layers = args.ep * args.fsdp, [moe.experts for moe in model.moe_layers()]
    load = torch.stack([each.by_expert for each in measure_load(model).values()]).float()
    totals = torch.stack([loss.float() / world, torch.stack([experts.dropped for experts in layers]).sum().float()])
    if world > 1:
        dist.all_reduce(totals)
    for experts in layers:
        experts.reset_counts()
    (mean_loss, dropped), relative = totals.tolist(), load / load.mean(1, keepdim=True)
    words = f"expert load {relative.min():.2f} to {relative.max():.2f} x mean"
    return mean_loss, words + (f"  dropped {dropped / (dropped + load.sum()):.1%}" if args.capacity_factor else "")
