"""What was derived from a weight notices each way of writing to it: sharded or not, eager or compiled."""

import copy
import functools
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.optim import optimizer as optimizers
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops import fp8
from ep_ops.parallel import ExpertParallel, ExpertPlacement, place_experts
from tests.support.gates import swiglu, unfused
from tests.support.ranks import run_ranks

E, D, F, T = 4, 8, 4, 6
IDS = torch.arange(2 * T).view(T, 2) % E
X, WEIGHTS = torch.linspace(-1, 2, T * D).view(T, D), torch.linspace(0.1, 1, 2 * T).view(T, 2)
MODIFIED = "modified by an inplace operation"


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def doubled(module):
    return {name: 2 * value for name, value in module.state_dict().items()}


def each(write, mode=torch.no_grad):
    def run(module):
        with mode():
            for parameter in module.parameters():
                write(parameter)

    return run


def step(optimizer=torch.optim.AdamW, **options):
    def run(module):
        for parameter in module.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer(module.parameters(), lr=0.1, **options).step()

    return run


def load_distributed(module, folder):
    dcp.save(doubled(module), checkpoint_id=folder, no_dist=not torch.distributed.is_initialized())
    dcp.load(module.state_dict(), checkpoint_id=folder, no_dist=not torch.distributed.is_initialized())


def average(module):
    averaged, other = AveragedModel(module, avg_fn=get_ema_avg_fn(0.5)), copy.deepcopy(module)
    averaged.module = module
    other.load_state_dict(doubled(module))
    averaged.update_parameters(other)


def writes_in_place(folder):
    return {
        "step": step(foreach=False),
        "foreach step": step(foreach=True),
        "fused step": step(fused=True),
        "mul_": each(lambda p: p.mul_(2)),
        "out=": each(lambda p: torch.add(p, p, out=p)),
        "a view": each(lambda p: p[:, 0].mul_(2)),
        "detach": each(lambda p: p.detach().mul_(2), torch.enable_grad),
        "to_local": each(lambda p: local(p).mul_(2)),
        "inference mode": each(lambda p: p.mul_(2), torch.inference_mode),
        "nn.init": each(nn.init.ones_, torch.enable_grad),
        "reset_parameters": lambda m: m.reset_parameters(),
        "state_dict": lambda m: [value.mul_(2) for value in m.state_dict().values()],
        "state_dict, to_local": lambda m: [local(value).mul_(2) for value in m.state_dict().values()],
        "load_state_dict": lambda m: m.load_state_dict(doubled(m)),
        "set_model_state_dict": lambda m: set_model_state_dict(m, doubled(m)),
        "dcp.load": functools.partial(load_distributed, folder=folder),
        "AveragedModel": average,
    }


def assign_data(parameter):
    for _ in range(2):  # the second tensor may get the address that the parameter had at first
        local(parameter).data = 2 * local(parameter).data


REPLACEMENTS = {
    "assign=True": lambda m: m.load_state_dict(doubled(m), assign=True),
    "swap_tensors": each(lambda p: torch.utils.swap_tensors(p, nn.Parameter(2 * p))),
}


def make(mesh=None, slots=None, **options):
    torch.manual_seed(0)
    experts = ep_ops.nn.Experts(E, D, F, **options)
    return experts if mesh is None else parallelize_module(experts, mesh, ExpertParallel(slots_per_rank=slots))


def caller(compiled, function=lambda experts, x: experts(x, IDS, WEIGHTS)):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=compiled) if compiled else function


def fails(y, message=MODIFIED):
    try:
        y.sum().backward()
    except RuntimeError as error:
        assert message in str(error)
        return True
    return False


def unnoticed_by_backward(build, call, writes, x=X):
    def notices(write):
        module = build()
        y = call(module, x.clone().requires_grad_())
        write(module)
        return fails(y)

    assert not notices(lambda module: module.state_dict())
    return [name for name, write in writes.items() if not notices(write)]


def _tables(rank, compiled, folder):
    mesh = None if rank is None else init_device_mesh("cpu", (2,))
    writes = writes_in_place(folder)
    assert unnoticed_by_backward(lambda: make(mesh), caller(compiled), writes) == []

    call, stale = caller(compiled), []
    for name, write in (writes | REPLACEMENTS | ({} if mesh else {".data =": each(assign_data)})).items():
        experts = make(mesh, fp8="rowwise")
        experts.refresh_fp8_cache()
        with torch.no_grad():
            before = call(experts, X)
            write(experts)
            got, want = call(experts, X), copy.deepcopy(experts)(X, IDS, WEIGHTS)  # a copy starts with no cache
        assert not torch.equal(want, before), name
        stale += [] if torch.equal(got, want) else [name]
    assert stale == []


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint")
@pytest.mark.parametrize(
    ("sharded", "compiled"),
    [
        pytest.param(False, None, marks=pytest.mark.versions),
        pytest.param(True, None, marks=pytest.mark.versions),
        (False, "inductor"),
        pytest.param(True, "aot_eager", marks=pytest.mark.versions),
        (True, "inductor"),
    ],
)
def test_backward_and_the_cache_notice_each_write(sharded, compiled, tmp_path):
    run_ranks(2, _tables, compiled, tmp_path) if sharded else _tables(None, compiled, tmp_path)


FEW = {"foreach step": step(foreach=True), "mul_": each(lambda p: p.mul_(2))}


def _variants(rank):
    mesh, call = init_device_mesh("cpu", (2,)), caller(None)

    def moved():
        experts = make().to("meta")
        parallelize_module(experts, mesh, ExpertParallel()).to_empty(device="cpu").reset_parameters()
        return experts

    builds = {
        "spare slots": lambda: make(mesh, slots=3),
        "recompute": lambda: make(mesh, recompute=True, bias=True),
        "a callable": lambda: make(mesh, activation=swiglu),
        "an unfused callable": lambda: make(mesh, activation=unfused(swiglu)),
        "fp8": lambda: make(mesh, fp8="rowwise"),
        "frozen": lambda: make(mesh).requires_grad_(False),
        "to_empty": moved,
        "deepcopy": lambda: copy.deepcopy(make(mesh)),
    }
    for name, build in builds.items():
        assert unnoticed_by_backward(build, call, {"mul_": FEW["mul_"]} if name == "frozen" else FEW) == [], name

    # Under autocast too, backward holds the weights themselves.
    assert unnoticed_by_backward(lambda: make(mesh), torch.autocast("cpu")(call), FEW) == []

    for forward in (torch.autocast("cpu")(call), functools.partial(checkpoint, call, use_reentrant=False)):
        experts = make(mesh)
        y = forward(experts, X.clone().requires_grad_())
        place_experts(experts, ExpertPlacement([[2, 1], [0, 3]]))
        assert fails(y, "experts have moved since this forward pass")


def test_sharded_variants_and_placements():
    run_ranks(2, _variants)


def _other_dtensors(rank, compiled):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    offsets = torch.tensor([2, T], dtype=torch.int32)

    def weight():
        return nn.ParameterList([distribute_tensor(torch.randn(2, F, D), mesh, [Shard(1)])])

    call = caller(compiled, lambda weights, x: ep_ops.grouped_mm(x, weights[0].mT, offsets))
    # Compiled, a function cannot tell optimizers about its weights, so it misses their foreach steps as F.linear does.
    writes = {"to_local": each(lambda p: local(p).mul_(2))}
    assert unnoticed_by_backward(weight, call, writes if compiled else writes | FEW) == []

    def replicated(name):
        moe = ep_ops.nn.MoE(D, F, E, 2, shared_hidden_dim=F)
        return distribute_module(getattr(moe, name), mesh)

    for name, forward in (("router", lambda m, x: m(x).topk_weights), ("shared", lambda m, x: m(x))):
        assert unnoticed_by_backward(functools.partial(replicated, name), caller(compiled, forward), FEW) == [], name


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [None, "aot_eager"])
def test_grouped_mm_and_replicated_parameters(compiled):
    run_ranks(2, _other_dtensors, compiled)


def _tokens(rank):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    moe = parallelize_module(ep_ops.nn.MoE(D, F, E, 2), mesh, ExpertParallel())
    for placement in (Shard(0), Replicate()):
        for forward in (moe, lambda x: moe.router(x).topk_weights):
            x = 2 * distribute_tensor(X, mesh, [placement]).requires_grad_()
            y = forward(x)
            x += 1
            assert fails(y.to_local(), "inplace")
    x, ids, weights = (distribute_tensor(value, mesh, [Replicate()]) for value in (X, IDS, WEIGHTS))
    y = moe.experts(x, ids, weights)
    weights.mul_(2)
    assert fails(y.to_local(), "inplace")


def test_dtensor_tokens_and_routing_weights():
    run_ranks(2, _tokens)


def _quantized(rank, compiled):
    mesh = None if rank is None else init_device_mesh("cpu", (2,))

    def frozen():
        experts = make()
        for name, weight in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(fp8.quantize(weight, (128, 128)), requires_grad=False))
        return experts if mesh is None else parallelize_module(experts, mesh, ExpertParallel())

    writes = {
        "copy_": each(lambda p: p.copy_(torch.zeros_like(p))),
        "a view": each(lambda p: local(p)[0].copy_(local(p)[1])),
        "state_dict": lambda m: [value.copy_(torch.zeros_like(value)) for value in m.state_dict().values()],
        "load_state_dict": lambda m: m.load_state_dict(frozen().state_dict()),
    }
    assert unnoticed_by_backward(frozen, caller(compiled), writes) == []

    def cached():
        experts = make(mesh, fp8="rowwise")
        experts.refresh_fp8_cache()
        return experts

    refreshes = {"a step": lambda m: (step()(m), m.refresh_fp8_cache()), "a reset": lambda m: m.reset_parameters()}
    assert unnoticed_by_backward(cached, caller(compiled), refreshes) == []


@pytest.mark.long
@pytest.mark.parametrize("compiled", [None, pytest.param("aot_eager", marks=pytest.mark.versions)])
@pytest.mark.parametrize("sharded", [False, True])
def test_saved_bytes(sharded, compiled):
    run_ranks(2, _quantized, compiled) if sharded else _quantized(None, compiled)


def _functions(rank):
    mesh = init_device_mesh("cpu", (2,))

    def layer(experts, x):
        return ep_ops.fused_moe(x, ep_ops.make_plan(IDS, E, group=mesh), WEIGHTS, experts[0], experts[1])

    def weights():
        return nn.ParameterList([distribute_tensor(w.detach(), mesh, [Shard(0)]) for w in make().parameters()])

    assert unnoticed_by_backward(weights, layer, FEW) == []

    x, ids, routing = (distribute_tensor(value, mesh, [Replicate()]) for value in (X, IDS, WEIGHTS))
    plan = ep_ops.make_plan(ids, E)
    y = ep_ops.combine(ep_ops.dispatch(x.requires_grad_(), plan), plan, routing)
    routing.mul_(2)
    assert fails(y.to_local(), "inplace")


def test_fused_moe_and_combine():
    run_ranks(2, _functions)


@pytest.mark.parametrize("activation", [swiglu, unfused(swiglu)])
def test_bytes_that_a_recomputation_reads(activation):
    experts = make(fp8="rowwise", activation=activation, recompute=True)
    experts.refresh_fp8_cache()
    assert unnoticed_by_backward(lambda: experts, caller(None), {"a reset": lambda m: m.reset_parameters()}) == []


def lines_run_by(function):
    """How many lines of ep_ops a call runs."""
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_globals.get("__name__", "").startswith("ep_ops") else None)
    try:
        function()
    finally:
        sys.settrace(before)
    return len(lines)


def _global_hooks(rank):
    mesh = init_device_mesh("cpu", (1,))
    weights = [nn.Parameter(X.clone()), nn.Parameter(distribute_tensor(X.clone(), mesh, [Shard(0)]))]
    unrelated = torch.optim.SGD([{"params": [weight]} for weight in weights], foreach=True)
    for weight in weights:
        weight.grad = torch.ones_like(weight)

    experts = make(mesh, slots=5, fp8="rowwise")
    own = torch.optim.SGD(experts.parameters())
    fp8.cache_weights(experts, own)
    place_experts(experts, ExpertPlacement([[3, 2, -1, 1, 0]]), own)
    tables = [table for module in (optimizers, nn.modules.module) for table in vars(module).values()]
    hooks = [hook for table in tables if isinstance(table, dict) for hook in table.values()]
    assert sum(getattr(hook, "__module__", "").startswith("ep_ops") for hook in hooks if callable(hook)) == 1

    unrelated.step()
    own.step()
    version, few = weights[1]._local_tensor._version, [lines_run_by(each.step) for each in (unrelated, own)]
    copies, interval = [], sys.getswitchinterval()
    thread = threading.Thread(target=lambda: copies.extend(copy.deepcopy(experts) for _ in range(100)))
    sys.setswitchinterval(1e-5)
    thread.start()
    while thread.is_alive():
        unrelated.step()
    sys.setswitchinterval(interval)
    assert len(copies) == 100 and [lines_run_by(each.step) for each in (unrelated, own)] == few
    assert weights[1]._local_tensor._version == version and not unrelated._optimizer_step_post_hooks


def test_there_is_one_global_hook_and_its_work_follows_the_optimizers_parameters():
    run_ranks(1, _global_hooks)


def test_a_fused_step_on_a_parameter_that_a_loader_put_in_unseen():
    def loaded():
        experts = make()
        experts._parameters.update({name: nn.Parameter(p.detach()) for name, p in experts.named_parameters()})
        return experts

    assert unnoticed_by_backward(loaded, caller(None), {"fused step": step(fused=True)}) == []


def test_a_step_leaves_other_tensors_alone():
    linear, experts = nn.Linear(D, D), make()
    y = experts(linear(X.clone().requires_grad_()), IDS, WEIGHTS)
    for parameter in linear.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.SGD([*linear.parameters(), *experts.parameters()], fused=True).step()  # the experts have no gradient
    assert not fails(y)
