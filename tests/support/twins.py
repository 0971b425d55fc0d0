"""An ``MoE`` beside a plain PyTorch model of it. Each method does one thing to both, and ``check`` compares them.

Every rank has its own plain model, which sees the tokens of all ranks and knows nothing of slots. Once a value has
passed a comparison, the plain model takes it over. So rounding never adds up, and what only moves must keep its bits.
"""

import copy
import functools
import itertools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import ep_ops
from ep_ops.parallel import ExpertParallel, ExpertPlacement, measure_load, place_experts, rebalance
from tests.support import wrappers
from tests.support.oracle import TOLERANCE, assert_near, relative_error

D, HIDDEN, K, TOKENS = 32, 16, 2, 6
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.02),
    "fused": functools.partial(torch.optim.AdamW, lr=0.02, fused=True),
}
WRAPPERS = {
    "plain": lambda optimizer: optimizer,
    "forwarding": wrappers.Forwarding,
    "proxy": wrappers.Proxy,
    "container": wrappers.Container,
    "lookahead": wrappers.Lookahead,
    "sharing": wrappers.SharingLookahead,
}
MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
# FP8 rounds the rows of a weight gradient with a scale that all of them share, and replicas divide those rows.
FP8_GRADIENT = 0.1
_folders = itertools.count()


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Plain:
    def __init__(self, state, fp8, ranks):
        self.selection_bias, self.fp8 = state.pop("router.selection_bias").clone(), fp8
        self.weights = {name: torch.nn.Parameter(value.clone()) for name, value in state.items()}
        self.chosen = torch.zeros(ranks, len(self.selection_bias), dtype=torch.int64)  # by rank and expert
        self.served = torch.zeros_like(self.chosen)

    def state_dict(self):
        return {name: p.detach() for name, p in self.weights.items()} | {"router.selection_bias": self.selection_bias}

    def forward(self, x, rank, training):
        router, w_in, w_out, b_in, b_out = self.weights.values()
        wide = torch.promote_types(x.dtype, torch.float32)
        logits = F.linear(x.to(wide), router.to(wide))
        ids = (logits.softmax(1) + self.selection_bias).topk(K).indices
        gates = logits.gather(1, ids).softmax(1)  # to the bit as the router's, or FP8 may round a gradient another way
        routes = ids.flatten().bincount(minlength=len(router))
        self.served[rank] += routes
        self.chosen[rank] += routes * training
        if self.fp8:
            plan = ep_ops.make_plan(ids, len(router))
            return ep_ops.fused_moe(x, plan, gates, w_in, w_out, b_in=b_in, b_out=b_out, fp8=self.fp8)
        gate, up = (torch.einsum("tkfd,td->tkf", w_in.double()[ids], x.double()) + b_in.double()[ids]).chunk(2, -1)
        rows = torch.einsum("tkdf,tkf->tkd", w_out.double()[ids], F.silu(gate) * up) + b_out.double()[ids]
        return (rows * gates[..., None]).sum(1)


class Twins:
    def __init__(self, folder, experts, slots, fp8, optimizer, wrapper):
        """``slots`` is the number on each rank, or None for a model without ``ExpertParallel``."""
        self.folder, self.experts, self.fp8, self.dtype = folder, experts, fp8, torch.float32
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # The two models batch an expert's rows differently, and FP8 can turn a sum's last bit into a whole step.
        torch.use_deterministic_algorithms(fp8 is not None)
        self.kind, self.wrapper = OPTIMIZERS[optimizer], wrapper
        self.generator = torch.Generator().manual_seed(0)
        self.model, self.placement = self._build(), None
        self.plain = Plain(self.model.state_dict(), fp8, self.ranks)
        if slots is not None:
            parallelize_module(self.model, _mesh(), ExpertParallel(slots_per_rank=slots))
            self.placement = ExpertPlacement.in_order(experts, self.ranks, slots)
        self._new_optimizer()
        self.plain_optimizer = self._optimizer(list(self.plain.weights.values()))
        if wrapper in ("lookahead", "sharing"):  # the wrappers that change the numbers
            self.plain_optimizer = wrappers.Lookahead(self.plain_optimizer)

    def forward(self, mode, training):
        self.model.train(training)
        batch = torch.randn(self.ranks, TOKENS, D, generator=self.generator).to(self.dtype)
        inputs = [x.clone().requires_grad_() for x in (*batch, batch[self.rank])]
        with MODES[mode]():
            got = self.model(inputs[-1])
        want = [self.plain.forward(inputs[rank], rank, training) for rank in range(self.ranks)]
        assert got.dtype == self.dtype
        assert_near(got, want[self.rank], self.dtype, "the output")
        return got, want, inputs

    def backward(self):
        got, want, inputs = self.forward("grad", True)
        dy = torch.randn(self.ranks, TOKENS, D, generator=self.generator).to(self.dtype)
        got.backward(dy[self.rank])
        (torch.stack(want) * dy / self.ranks).sum().backward()
        assert_near(inputs[-1].grad / self.ranks, inputs[self.rank].grad, self.dtype, "the gradient of x")
        dist.all_reduce(self.model.router.weight.grad.div_(self.ranks))  # as DDP would
        for name, parameter in self.model.named_parameters():
            got, want = self._logical(parameter.grad), self.plain.weights[name].grad
            limit = FP8_GRADIENT if self.fp8 and ".w_" in name else TOLERANCE[self.dtype]
            assert relative_error(got, want) <= limit, f"the gradient of {name} is {relative_error(got, want):.3g} off"
            want.copy_(got)

    def step(self):
        self.backward()
        for optimizer in (self.optimizer, self.plain_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        got, want = self._saved(self.model, self.optimizer), self._saved(self.plain, self.plain_optimizer)
        assert_near(got, want)
        for name, value in want.items():
            value.copy_(got[name])

    def update_bias(self):
        self.model.router.update_bias(0.0625)
        load = self.plain.chosen.sum(0).double()
        self.plain.selection_bias += 0.0625 * (load.mean() - load).sign()
        self.plain.chosen.zero_()

    def load(self, how):
        new = {
            name: (0.2 * torch.randn(value.shape, generator=self.generator)).to(value.dtype)
            for name, value in self.plain.state_dict().items()
        }
        for name, value in self.plain.state_dict().items():
            value.copy_(new[name])
        if how == "dcp":
            folder, state = f"{self.folder}/{next(_folders)}", self.model.state_dict()
            dcp.save(new, checkpoint_id=folder)
            dcp.load(state, checkpoint_id=folder)
            if self.placement is not None and sum(self.placement.slots, ()) != tuple(range(self.experts)):
                self.model.load_state_dict(state)  # its entries were copies
            return
        state = {name: self._sharded(value) if "experts" in name else value for name, value in new.items()}
        self.model.load_state_dict(state, assign=how == "assign")
        if how == "assign":  # the parameters are new ones
            self.plain_optimizer.zero_grad()
            self.load_optimizer(fresh=True)

    def load_optimizer(self, fresh):
        saved = copy.deepcopy(self.plain_optimizer.state_dict())
        for index, state in saved["state"].items():
            state.update({key: self._sharded(value) for key, value in state.items() if index and value.dim()})
        if fresh:
            self._new_optimizer()
        self.optimizer.load_state_dict(saved)

    def cast(self, dtype):
        self.dtype = getattr(torch, dtype)
        self.model.to(self.dtype)
        for parameter in self.plain.weights.values():
            grad, parameter.grad = parameter.grad, None
            parameter.data = parameter.data.to(self.dtype)
            parameter.grad = None if grad is None else grad.to(self.dtype)
        for optimizer in (self.optimizer, self.plain_optimizer):
            optimizer.load_state_dict(optimizer.state_dict())  # which casts the state

    def refresh_cache(self, after_each_step):
        if after_each_step:
            ep_ops.fp8.cache_weights(self.model, self.optimizer)
        else:
            self.model.refresh_fp8_cache()

    def place(self, slots, passing):
        given = {"outer": self.optimizer, "inner": self.inner, "both": [self.inner, self.optimizer], "neither": ()}
        if slots is None:
            rebalance(self.model, given[passing], min_gain=0)
            self.placement = measure_load(self.model)["experts"].placement
        else:
            self.placement = ExpertPlacement(slots)
            place_experts(self.model, self.placement, given[passing])
        self.plain.served.zero_()

    def reset(self, seed):
        """The counts alone, or with a ``seed`` everything."""
        self.plain.served.zero_()
        if seed is None:
            return self.model.experts.reset_counts()
        fresh = self._build().to(self.dtype)
        for model in (self.model, fresh):
            torch.manual_seed(seed)
            model.router.reset_parameters()
            model.experts.reset_parameters()
        for name, parameter in fresh.named_parameters():
            self.plain.weights[name].detach().copy_(parameter)
        self.plain.selection_bias.zero_()
        self.plain.chosen.zero_()

    def check(self):
        same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
        same(self._saved(self.model, self.optimizer), self._saved(self.plain, self.plain_optimizer))
        for name, parameter in self.model.named_parameters():
            want = self.plain.weights[name]
            same({name: self._logical(parameter)}, {name: want})
            same({f"{name}.grad": self._logical(parameter.grad)}, {f"{name}.grad": want.grad})
        same({"counts": self.model.router.counts}, {"counts": self.plain.chosen[self.rank]})
        served = self.model.experts.recv_counts
        if self.placement is not None:
            by_slot = DTensor.from_local(served, _mesh(), [Shard(0)]).full_tensor()
            served = torch.stack([by_slot[self._slots() == expert].sum(0) for expert in range(self.experts)])
        same({"recv_counts": served}, {"recv_counts": self.plain.served.T})
        assert self.model.experts.dropped == 0
        self.forward("no_grad", False)

    def _build(self):
        torch.manual_seed(0)
        return ep_ops.nn.MoE(D, HIDDEN, self.experts, K, bias=True, selection_bias=True, fp8=self.fp8)

    def _optimizer(self, parameters):
        # The router has a group of its own, because a fused step cannot mix DTensors with plain tensors.
        return self.kind([{"params": parameters[:1]}, {"params": parameters[1:]}])

    def _new_optimizer(self):
        self.inner = self._optimizer(list(self.model.parameters()))
        self.optimizer = WRAPPERS[self.wrapper](self.inner)

    def _sharded(self, value):
        return value if self.placement is None else distribute_tensor(value, _mesh(), [Shard(0)], src_data_rank=None)

    def _slots(self):
        return torch.tensor(self.placement.slots).flatten()

    @torch.no_grad()
    def _logical(self, tensor):
        """One row for each expert. Its replicas must be equal."""
        if not isinstance(tensor, DTensor):
            return tensor
        slots, rows = self._slots(), tensor.full_tensor()
        logical = rows[[slots.tolist().index(expert) for expert in range(self.experts)]]
        assert torch.equal(rows[slots >= 0], logical[slots[slots >= 0]]), "replicas differ"
        return logical

    def _saved(self, model, optimizer):
        state = dict(model.state_dict())
        for index, entries in optimizer.state_dict()["state"].items():
            state |= {f"state {index}.{key}": value for key, value in entries.items()}
        return {name: whole(value) for name, value in state.items()}
