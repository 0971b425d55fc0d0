"""A callable activation in an eager call: it is fused if it can be, and behaves as written either way."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import ep_ops
from tests.conftest import kernels, on_backend
from tests.support.gates import fusions, normed, separate, soft_capped, swiglu
from tests.support.oracle import assert_near, fused, make_case

pytestmark = pytest.mark.versions


def outcome(function, **options):
    """Compares with the separate ops, and returns the program or the obstacle."""
    case = make_case(activation=function, bias=True)
    got, [(_, _, why)] = fusions(case.run, fused, **options)
    assert_near(got, case.run(separate))
    return why


def _in_place(pre):
    gate, up = pre.clone()[:, :20], pre[:, 20:] + 0
    up *= 2
    return F.silu(gate, inplace=True) * up


@pytest.mark.parametrize(
    ("function", "program"),
    [
        (swiglu, "stacked: silu(gate) * up"),
        (lambda pre: swiglu(pre.float()).to(pre.dtype), "stacked: silu(gate) * up"),
        (lambda pre: F.silu(pre[..., : pre.size(-1) // 2]) * pre[..., pre.shape[1] // 2 :], "stacked: silu(gate) * up"),
        (lambda pre: F.dropout(swiglu(pre), training=False), "stacked: silu(gate) * up"),
        (lambda pre: F.silu(pre[:, 20:]) * pre[:, :20], "stacked: silu(up) * gate"),
        (lambda pre: torch.mul(*pre.view(pre.shape[0], -1, 2).unbind(2)), "interleaved: gate * up"),
        (lambda pre: torch.mul(*pre.relu().reshape(-1, 2, 20).unbind(1)), "stacked: relu(gate) * relu(up)"),
        (torch.nn.GLU(), "stacked: gate * sigmoid(up)"),
        (_in_place, "stacked: silu(gate) * ((up + 0) * 2)"),
    ],
)
def test_spellings(function, program):
    assert outcome(function) == program


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (normed, "rms_norm: it is not a pointwise op"),
        (lambda pre: pre[:, :20] * pre[:, 1:21], "__mul__: it mixes different features"),
        (lambda pre: swiglu(pre.double()).float(), "double: it computes in float64"),
        (lambda pre: swiglu(pre).bfloat16().float(), "bfloat16: it computes in bfloat16"),
        (lambda pre: pre[:, : torch.tensor(20)].relu(), "__getitem__: it slices by a tensor"),
        (lambda pre: swiglu(pre).add(9).lgamma(), "the kernels have no lgamma"),
        (lambda pre: swiglu(pre) * (1 if pre.sum() > 0 else -1), "sum: it is not a pointwise op"),
        (
            lambda pre: swiglu(pre) * torch.ones(pre.shape[0], 1),
            "__mul__: it takes a tensor that differs from row to row",
        ),
        (lambda pre: swiglu(pre) + (pre[:, :20] * 2).detach_(), "detach_: it changes a tensor's graph in place"),
        (lambda pre: swiglu(pre) * torch.no_grad()(torch.tanh)(pre[:, :20]), "it changes the grad mode"),
        (
            lambda pre: swiglu(pre) * swiglu(pre).abs().log10().floor(),
            "it rounds or compares around a function whose last digit in the kernels is not torch's",
        ),
        (lambda pre: checkpoint(normed, pre, use_reentrant=False), None),
        (torch.vmap(lambda row: F.silu(row[:20]) * row[20:]), None),
        (torch.compile(swiglu, backend="eager", fullgraph=True), None),
    ],
)
def test_obstacles(function, obstacle):
    for _ in range(2):
        why = outcome(function)
        assert why == obstacle if obstacle else ": silu" not in why


@pytest.mark.parametrize("forward", [lambda x: x, lambda x: x * 1, lambda x: x.relu()])
def test_a_custom_backward_is_kept(forward):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-0.1, 0.1)

    assert "silu" not in outcome(lambda pre: swiglu(Clipped.apply(pre)))


def test_a_custom_tangent_is_kept_without_grad_mode():
    class Rounded(torch.autograd.Function):
        forward, jvp = staticmethod(lambda ctx, x: x.round()), staticmethod(lambda ctx, tangent: tangent)

    case = make_case(activation=lambda pre: swiglu(Rounded.apply(pre)))
    with torch.no_grad(), forward_ad.dual_level():
        tensors = case.tensors | {"x": forward_ad.make_dual(case.tensors["x"], torch.ones_like(case.tensors["x"]))}
        got, want = (layer(case.ids, **tensors, activation=case.activation) for layer in (fused, separate))
        assert_near(forward_ad.unpack_dual(got).tangent, forward_ad.unpack_dual(want).tangent)


def test_a_cast_to_the_layers_dtype_and_back_still_rounds():
    def error(pre):
        exact = swiglu(pre.float())
        return (exact - exact.bfloat16().float()).bfloat16()

    case = make_case(activation=error, dtype=torch.bfloat16)
    assert_near(case.run(fused)["y"], case.run(separate)["y"])


def test_a_changed_attribute_closure_or_branch_is_never_stale():
    class Gate(torch.nn.Module):
        limit, function = 0.5, staticmethod(F.silu)

        def forward(self, pre):
            gate, up = pre.chunk(2, 1)
            return self.function(gate).clamp(max=self.limit) * (up if self.training else up + shift)

    gate, shift = Gate(), 1
    assert outcome(gate) == "stacked: clamp(silu(gate), None, 0.5) * up"
    gate.limit = 0.25
    assert outcome(gate) == "stacked: clamp(silu(gate), None, 0.25) * up"
    gate.eval()
    assert outcome(gate) == "stacked: clamp(silu(gate), None, 0.25) * (up + 1)"
    gate.function, shift = torch.tanh, 2
    assert outcome(gate) == "stacked: clamp(tanh(gate), None, 0.25) * (up + 2)"


def test_a_function_that_reads_other_state_is_never_stale():
    limits = [0.5]

    def gate(pre):
        return F.glu(pre) * limits[0]

    assert outcome(gate) == "stacked: gate * sigmoid(up) * 0.5"
    limits[0] = 0.0
    assert outcome(gate) == "stacked: gate * sigmoid(up) * 0.0"
    limits[0] = -0.0
    assert outcome(gate) == "stacked: gate * sigmoid(up) * -0.0"


def test_a_mode_sees_a_function_that_has_run_before():
    class Swapped(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return torch.tanh(*args) if function is F.silu else function(*args, **(kwargs or {}))

    assert outcome(swiglu) == "stacked: silu(gate) * up"
    with Swapped():
        assert outcome(swiglu) == "stacked: tanh(gate) * up"


def test_a_number_that_keeps_changing_is_captured_and_not_compiled(monkeypatch):
    monkeypatch.setattr("ep_ops.lowering.programs.record._FLOAT_VALUES", 1)
    programs = [outcome(lambda pre, step=step: swiglu(pre) * (1 + step / 10)) for step in range(5)]
    assert programs == ["stacked: silu(gate) * up * 1.0", *["stacked: silu(gate) * up * c0"] * 4]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_number_that_keeps_changing_keeps_its_digits_where_the_callable_runs_as_written(dtype):
    case, seen = make_case(dtype=dtype), []

    def gate(pre):
        seen.append((torch.ones_like(pre) * scale).double()[0, 0].item())
        return swiglu(pre)

    for scale in (0.02 * step for step in range(1, 12)):
        fused(case.ids, **case.tensors, activation=gate)
        assert seen[-1] == torch.tensor(scale, dtype=dtype).item()


def test_the_number_of_rows_is_the_true_one():
    for tokens in (13, 7):
        case = make_case(T=tokens, activation=lambda pre: F.glu(pre) * (pre.shape[0] / 16))
        assert_near(case.run(fused), case.run(separate))


@pytest.mark.parametrize(("function", "times"), [(swiglu, 1), (normed, 2), (lambda pre: pre[:, :20] * pre[:, 1:21], 2)])
def test_it_is_called_once_if_it_is_fused_and_twice_if_not(function, times):
    calls = []
    case = make_case(activation=lambda pre: (calls.append(tuple(pre.shape)), function(pre))[1])
    for _ in range(2):
        case.run(fused)
    assert calls == [(26, 40)] * 2 * times


def test_tracing_stops_at_the_first_op_that_cannot_be_fused():
    reached = []

    def gate(pre):
        hidden = normed(pre)
        reached.append(type(hidden))
        return hidden

    make_case(activation=gate).run(fused)
    assert reached == [torch.Tensor]


def test_a_module_is_fused_again_once_its_obstacle_is_gone():
    gate = torch.nn.Sequential(torch.nn.GLU(), torch.nn.Dropout())
    case = make_case(activation=gate)
    assert fusions(case.run, fused)[1][0][1] == "unfused"
    assert outcome(gate.eval()) == "stacked: gate * sigmoid(up)"


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("rows", [1, 26])
def test_a_callable_that_is_called_again_draws_its_random_numbers_once(rows, recompute):
    case = make_case(activation=lambda pre: torch.rand(rows, 20) * normed(pre), holes=False)

    def results(layer, **options):
        torch.manual_seed(1)
        return case.run(layer, **options) | {"next": torch.rand(4)}

    assert_near(results(fused, recompute=recompute), results(separate))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_forward_hook_runs_once_on_tensors_with_values_and_a_graph(recompute):
    def results(layer, **options):
        kept, module = [], torch.nn.Sequential(torch.nn.GLU())
        module[0].register_forward_hook(lambda _, inputs, hidden: kept.extend([*inputs, hidden]))
        case = make_case(activation=module, holes=False)
        run = lambda *args, **kwargs: layer(*args, **kwargs) + kept[1].square().mean()  # noqa: E731
        found = case.run(run, **options)
        assert type(kept[0]) is torch.Tensor and (recompute or len(kept) == 2)
        return found | {"pre": kept[0], "hidden": kept[1]}

    for _ in range(2):
        assert_near(results(fused, recompute=recompute), results(separate))


def test_a_tensor_that_it_keeps_last_has_values_and_a_graph():
    kept = []
    case = make_case(activation=lambda pre: (kept.append(swiglu(pre)), kept[-1])[1], holes=False)

    def results(layer):
        return case.run(lambda *args, **kwargs: layer(*args, **kwargs) + kept[-1].square().mean())

    for _ in range(2):
        got, [(_, _, why)] = fusions(results, fused)
        assert why == "it keeps one of its tensors"
        assert_near(got, results(separate))
    proxy, *others = kept  # only the first call was traced
    assert [type(each) for each in others] == [torch.Tensor] * 4
    with pytest.raises(RuntimeError, match="This tensor has no values"):
        proxy.sum()
    with pytest.raises(RuntimeError, match="This tensor has no values"):
        make_case(activation=lambda pre: swiglu(pre) * proxy).run(fused)


def test_a_hook_on_its_input_sees_the_whole_gradient():
    def gradient(layer):
        grads = []
        make_case(activation=lambda pre: (swiglu(pre), pre.register_hook(grads.append))[0]).run(layer)
        return grads[0]

    assert_near(gradient(fused), gradient(separate))


@pytest.mark.parametrize("exported", [False, True])
def test_a_module_that_is_called_again_advances_its_state_once(exported):
    class Rounded(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.round()), staticmethod(lambda ctx, grad: grad)

    class Annealed(torch.nn.Module):
        def forward(self, pre):
            self.calls += not exported
            self.scale.mul_(2)
            return swiglu(Rounded.apply(pre)) * self.scale

    experts, inputs = ep_ops.nn.Experts(2, 8, 4), (5 * torch.randn(5, 8), torch.randint(2, (5, 2)), torch.rand(5, 2))
    experts.activation = lambda pre: swiglu(pre.round()) * 2
    want, experts.activation = experts(*inputs), Annealed()
    experts.activation.calls, experts.activation.scale = 0, torch.nn.Buffer(torch.ones(()))
    layer = torch.export.export(experts, inputs, strict=False).module() if exported else experts
    assert_near(layer(*inputs), want)
    assert experts.activation.calls == (not exported)


def test_its_own_error_reaches_the_caller():
    with pytest.raises(RuntimeError, match="must match the size"):
        make_case(activation=lambda pre: pre[:, :20] * pre[:, 21:]).run(fused)
    with pytest.raises(ZeroDivisionError):
        make_case(activation=lambda pre: swiglu(pre) * (1 / 0)).run(fused)
    assert outcome(swiglu) == "stacked: silu(gate) * up"


@pytest.mark.parametrize("method", [None, "plain", "forward", "normed"])
def test_a_recorded_module_is_freed_with_its_parameters_and_its_class(method):
    def recorded():
        class Gate(torch.nn.Module):  # parametrize and FSDP2 make classes on the fly
            def plain(self, pre):
                return F.glu(pre) * self.limit

            def forward(self, pre):
                return swiglu(pre) * self.weight

            def normed(self, pre):
                return F.rms_norm(swiglu(pre), (20,), self.weight)

        gate, case = Gate(), make_case()
        gate.limit, gate.weight = 0.5, torch.nn.Parameter(torch.ones(20))
        fused(case.ids, **case.tensors, activation=getattr(gate, method) if method else gate)
        return [weakref.ref(held) for held in (gate, gate.weight, Gate)]

    references = recorded()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_threads_record_apart():
    meet, found = threading.Barrier(2), {}

    def work(function):
        def waiting(pre):
            gate, up = pre.chunk(2, 1)
            meet.wait(60)
            return function(gate) * up

        found[function] = make_case(activation=waiting).run(fused)

    threads = [threading.Thread(target=work, args=(function,)) for function in (F.silu, F.gelu)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert_near(found[F.silu], make_case(activation="swiglu").expected())
    assert_near(found[F.gelu], make_case(activation="geglu").expected())


def test_in_inference_mode_first_and_then_in_training():
    case = make_case(activation=lambda pre: swiglu(pre).atan())
    with torch.inference_mode():
        y, notes = fusions(fused, case.ids, **case.tensors, activation=case.activation)
    assert notes[0][1] == "fused"
    assert_near(y, case.expected()["y"])
    assert_near(case.run(fused), case.expected())


@kernels
@pytest.mark.parametrize("fp8", [None, "blockwise"])
def test_a_function_that_is_infinite_at_zero_does_not_see_the_padding(backend, fp8):
    case = make_case(activation=lambda pre: (pre[:, :20] ** 2).log() * pre[:, 20:])
    with on_backend(backend):
        got, want = (case.run(fused, fp8=fp8, plan={"align": align}) for align in (16, 1))
    assert all(each.isfinite().all() for each in got.values())
    assert_near(got, want if fp8 else case.expected(), torch.float16)


def saved(activation, layer=fused, **options):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.append(t.shape), t)[1], lambda t: t):
        make_case(activation=activation).run(layer, **options)
    return shapes


@pytest.mark.parametrize("recompute", [False, True])
def test_it_saves_what_a_named_activation_saves(recompute):
    assert saved(soft_capped, recompute=recompute) == saved("swiglu", recompute=recompute)


def test_around_a_norm_no_rows_of_the_tokens_width_are_saved():
    assert (26, 24) in saved(normed, separate) and (26, 24) not in saved(normed)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("activation", "fp8"), [(soft_capped, None), (soft_capped, "rowwise"), (normed, None)])
def test_the_tokens_may_be_written_before_backward(activation, fp8, compiled):
    def block(ids, x, in_place, **others):
        x = 2 * x
        y = fused(ids, x, fp8=fp8, **others)
        return x.add_(y) if in_place else x + y

    case = make_case(D=32, F=16, activation=activation)
    layer = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    got, notes = fusions(case.run, layer, in_place=True)
    assert notes[0][1] == ("fused" if activation is soft_capped else "unfused")
    assert_near(got, case.run(block, in_place=False))


@pytest.mark.parametrize("tracer", ["real", "fake", "symbolic", "export"])
@pytest.mark.parametrize("keeps", [False, True])
def test_a_tracer_gets_an_unfused_callable_as_written(keeps, tracer):
    kept = []

    def gate(pre):
        kept.extend([pre] * keeps)
        return swiglu(pre) if keeps else normed(pre)

    experts = ep_ops.nn.Experts(4, 8, 4, activation=gate)
    inputs = torch.randn(5, 8), torch.randint(4, (5, 2)), torch.rand(5, 2)
    if tracer == "export":
        got = torch.export.export(experts, inputs, strict=False).module()(*inputs)
    else:
        arguments = (
            {name: each.clone() for name, each in (*experts.named_parameters(), *experts.named_buffers())},
            inputs,
        )
        call = lambda *arguments: torch.func.functional_call(experts, *arguments)  # noqa: E731
        got = make_fx(call, tracing_mode=tracer)(*arguments)(*arguments)
    assert_near(got, experts(*inputs))


def test_export_takes_a_module_that_turns_out_not_to_be_pointwise():
    activation = torch.nn.Sequential(torch.nn.GLU(), torch.nn.RMSNorm(4))
    moe, x = ep_ops.nn.MoE(8, 4, 4, 2, activation=activation), torch.randn(5, 8)
    assert_near(torch.export.export(moe, (x,), strict=False).module()(x), moe(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_holds_its_program_and_trains(strict, tmp_path):
    moe, x = ep_ops.nn.MoE(8, 4, 4, 2, activation=soft_capped), torch.randn(5, 8, requires_grad=True)
    program = torch.export.export(moe, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict)
    torch.export.save(program, tmp_path / "moe.pt2")
    x = torch.randn(9, 8, requires_grad=True)
    loaded = torch.export.load(tmp_path / "moe.pt2")
    assert "stacked: tanh(gate / 4)" in str(loaded.graph) and "note_" not in str(loaded.graph)
    got, want = (torch.autograd.grad(module(x).sum(), x)[0] for module in (loaded.module(), moe))
    assert_near(got, want)
