"""What ep_ops promises under ``torch.compile``, with Inductor, forward and backward."""

import contextlib
import functools
import io
import logging
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ep_ops
from tests.support.oracle import GPT_OSS, assert_near, composed, fused, make_case

both_forms = pytest.mark.parametrize("layer", [fused, composed])
fused_on_every_version = pytest.mark.parametrize("layer", [pytest.param(fused, marks=pytest.mark.versions), composed])
PLAN = {"align": 4}


@pytest.fixture(autouse=True)
def _no_stray_warnings():
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("torch", "torch._dynamo", "torch._inductor", "torch._functorch")]
    for logger in loggers:
        logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        warnings.simplefilter("ignore", DeprecationWarning)  # torch's own, which Python hides by default
        yield
    for logger in loggers:
        logger.removeHandler(handler)
    # torch says the first of every selective checkpoint, and its CUDA build the second on a machine with no GPU.
    records = [text for text in records if "context_fn is passed" not in text and "No CUDA runtime" not in text]
    assert records + [str(w.message) for w in caught] == []


def counted(function, **options):
    counter = CompileCounterWithBackend("inductor")
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


@fused_on_every_version
def test_five_routings_make_one_graph(layer):
    compiled, counter = counted(layer)
    for seed in range(5):
        case = make_case(bias=True, seed=seed)
        case.ids = case.ids.clamp(max=seed - 1)  # from no route at all to every expert
        assert_near(case.run(compiled, plan=PLAN), case.expected())
    assert counter.frame_count == 1


@pytest.mark.versions
@both_forms
def test_any_number_of_tokens_makes_one_dynamic_graph(layer):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    # Not a count of the backend's calls: on a cold cache, torch 2.11 restarts its first trace to fix a float.
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (13, 2, 4, 24, 300):
            case = make_case(T=tokens, bias=True)
            assert_near(case.run(compiled, plan=PLAN), case.expected())


@pytest.mark.versions
def test_an_activation_with_numbers_under_dynamic_shapes():
    case = make_case(activation=GPT_OSS)
    assert_near(case.run(torch.compile(fused, fullgraph=True, dynamic=True)), case.expected())


@fused_on_every_version
def test_plans_pass_out_of_and_into_compiled_regions(layer, monkeypatch):
    make, made = counted(functools.partial(ep_ops.make_plan, num_experts=4, **PLAN))
    plans = [(case := make_case(bias=True, seed=seed), make(case.ids)) for seed in range(2)]
    plans.append((case, ep_ops.make_plan(case.ids, 4, **PLAN)))
    monkeypatch.setattr(ep_ops, "make_plan", lambda plan, *args: plan)  # so the layer takes a plan in place of ids
    compiled, used = counted(layer)
    for case, plan in plans:
        assert isinstance(plan, ep_ops.Plan) and torch.equal(plan.kept, case.ids >= 0)
        want, case.ids, ids = case.expected(), plan, case.ids
        assert_near(case.run(compiled), want)
        case.ids = ids
    assert made.frame_count == used.frame_count == 1


def _save_products(ctx, op, *args, **kwargs):
    saved = "mm" in str(op) or "moe_forward" in str(op)
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


def saved_bytes(case, layer):
    """Checks the layer, and returns the size of what it keeps for backward beside its inputs."""
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        got = case.run(layer, plan=PLAN)
    assert_near(got, case.expected())
    inputs = {tensor.data_ptr() for tensor in (case.ids, *case.tensors.values())}
    return sum(size for address, size in saved.items() if address not in inputs)


@pytest.mark.long
@fused_on_every_version
def test_checkpointing_and_the_memory_budget_keep_less(layer):
    case = make_case(bias=True)

    def checkpointed(**options):
        return torch.compile(lambda *a, **k: checkpoint(layer, *a, use_reentrant=False, **options, **k), fullgraph=True)

    plain = saved_bytes(case, torch.compile(layer, fullgraph=True))
    selective = saved_bytes(
        case, checkpointed(context_fn=functools.partial(create_selective_checkpoint_contexts, _save_products))
    )
    assert saved_bytes(case, checkpointed()) == 0 < selective <= plain
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert saved_bytes(case, torch.compile(layer, fullgraph=True)) < plain


@pytest.mark.versions
def test_the_compiled_fused_layer_keeps_only_the_pre_activation_and_indices():
    case = make_case(T=32, F=64, bias=True, holes=False)
    pre_activation = ep_ops.make_plan(case.ids, 4, **PLAN).num_rows * 2 * 64 * 4
    assert pre_activation <= saved_bytes(case, torch.compile(fused, fullgraph=True)) <= 1.05 * pre_activation


@fused_on_every_version
def test_autocast(layer):
    case = make_case()
    with torch.autocast("cpu", torch.bfloat16):
        got = case.run(torch.compile(layer, fullgraph=True))
    assert got["y"].dtype == torch.bfloat16 and got["w_in"].dtype == torch.float32
    assert_near(got, case.expected(), torch.bfloat16)


@fused_on_every_version
def test_inference_mode(layer):
    case = make_case()
    with torch.inference_mode():
        y = torch.compile(layer, fullgraph=True)(case.ids.clone(), **{k: v.clone() for k, v in case.tensors.items()})
    assert_near(y, case.expected()["y"])


class Layer(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.experts = layer, ep_ops.nn.Experts(4, 24, 20)

    def forward(self, ids, x, weights):
        if self.layer is fused:
            return self.experts(x, ids, weights)
        return composed(ids, x, weights, self.experts.w_in, self.experts.w_out, plan=PLAN)


def check_module(module, run, tokens=13):
    case = make_case(T=tokens)
    case.tensors |= {name.removeprefix("experts."): value for name, value in module.named_parameters()}
    want = case.expected()
    module.zero_grad()
    y = run(case.ids, case.tensors["x"], case.tensors["weights"])
    y.backward(case.dy)
    assert_near(y, want["y"])
    assert_near(case.tensors["w_in"].grad, want["w_in"])


@fused_on_every_version
def test_a_module_built_on_the_meta_device(layer):
    with torch.device("meta"):
        module = Layer(layer)
        y = module(torch.empty(5, 2, dtype=torch.int64), torch.empty(5, 24), torch.empty(5, 2))
        y.sum().backward()
    assert y.shape == (5, 24) and module.experts.w_in.grad.is_meta
    module.to_empty(device="cpu").experts.reset_parameters()
    check_module(module, torch.compile(module, fullgraph=True))


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # torch's loader, for any program
        return torch.export.load(file).module()


@fused_on_every_version
@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(layer, strict):
    case, tokens = make_case(), {0: torch.export.Dim.DYNAMIC}
    inputs = (case.ids, case.tensors["x"], case.tensors["weights"])
    loaded = reloaded(torch.export.export(Layer(layer), inputs, dynamic_shapes=(tokens,) * 3, strict=strict))
    dynamic = True if torch.__version__ < "2.12" else None  # a limit that docs/compile.md states
    check_module(loaded, loaded if strict else torch.compile(loaded, fullgraph=True, dynamic=dynamic), tokens=7)


@pytest.mark.versions
def test_export_takes_and_returns_a_plan():
    class Step(torch.nn.Module):
        def forward(self, x, plan, ids):
            return ep_ops.dispatch(x, plan), ep_ops.make_plan(ids, 4)

    x, ids = torch.randn(5, 3), torch.randint(4, (5, 2))
    loaded = reloaded(torch.export.export(Step(), (x, ep_ops.make_plan(ids, 4), ids)))
    plan = ep_ops.make_plan(3 - ids, 4)
    rows, made = loaded(x, plan, 3 - ids)
    assert torch.equal(rows, ep_ops.dispatch(x, plan)) and torch.equal(made.offsets, plan.offsets)


@pytest.mark.versions
def test_padding():
    def round_trip(rows, offsets):
        padded, padded_offsets = ep_ops.pad_groups(rows, offsets, 4)
        return ep_ops.unpad_groups(padded * 2, offsets, 4, rows.shape[0]), padded_offsets

    compiled, counter = counted(round_trip, dynamic=True)
    for count in (9, 14):
        rows = torch.randn(count, 5, requires_grad=True)
        back, padded_offsets = compiled(rows, torch.tensor([1, 1, count]))
        back.sum().backward()
        assert torch.equal(back, rows * 2) and (rows.grad == 2).all()
        assert padded_offsets.tolist() == [4, 4, 4 + -(-(count - 1) // 4) * 4]
    assert counter.frame_count == 1


@pytest.mark.versions
def test_a_change_of_backend_recompiles(monkeypatch):
    case = make_case()
    compiled, counter = counted(fused)
    for context, frames in (
        (contextlib.nullcontext(), 1),
        (ep_ops.backend("reference"), 2),
        (contextlib.nullcontext(), 2),
    ):
        with context:
            assert_near(case.run(compiled), case.expected())
        assert counter.frame_count == frames
    monkeypatch.setenv("EP_OPS_BACKEND", "cpu")
    case.run(compiled)
    assert counter.frame_count == 3


@pytest.mark.versions
def test_a_bad_id_raises_the_eager_error():
    case = make_case()
    case.ids[3, 1] = 4
    with pytest.raises(ValueError, match=r"topk_ids\[3, 1\] is 4"):
        case.run(torch.compile(fused, fullgraph=True))
