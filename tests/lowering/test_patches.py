"""The patches of torch reach the graphs that have to do with ep_ops, and leave all others as they would be."""

import pkgutil
import uuid

import pytest
import torch
import torch.nn.functional as F
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache, config
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx

import ep_ops
from ep_ops.lowering.torch_private import inductor, patches

pytestmark = pytest.mark.versions

_library = torch.library.Library("test_patches", "DEF")
_library.define("hidden(Tensor x, Tensor w, Tensor offsets) -> Tensor")
_library.impl("hidden", lambda *args: ep_ops.grouped_mm(*args), "CompositeImplicitAutograd")


def operands():
    return torch.ones(3, 4, requires_grad=True), torch.ones(2, 4, 4), torch.tensor([1, 3], dtype=torch.int32)


def unrelated(x, w, offsets):
    return x @ w[0]


@pytest.fixture
def keys_of(monkeypatch):
    """Runs a compiled step, and gives the keys that it looked up: AOTAutograd's, then Inductor's two."""
    keys = []

    def watch(module, name):
        plain = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (keys.append((found := plain(*args))[0]), found)[1])

    def keys_of(function):
        keys.clear()
        torch.compiler.reset()
        with fresh_cache():
            torch.compile(function, fullgraph=True)(*operands()).backward(torch.ones(3, 4))
        assert len(keys) == 3
        return keys.copy()

    watch(autograd_cache, "autograd_cache_key")
    watch(codecache, "compiled_fx_graph_hash")
    return keys_of


@pytest.fixture
def patched():
    """The compiler's patches are applied, as they are once it has traced an op."""
    import torch._inductor.compile_fx

    torch.compile(ep_ops.grouped_mm, backend="eager", fullgraph=True)(*operands())


def upgrade(monkeypatch):
    monkeypatch.setattr(inductor, "source_hash", lambda version=uuid.uuid4().hex: version)  # noqa: B008


def test_a_graph_without_our_ops_has_the_keys_that_it_has_without_ep_ops(keys_of, patched, monkeypatch):
    assert "ep_ops" not in str(config.save_config_portable(ignore_private_configs=False))
    with_patches = keys_of(unrelated)
    details = codecache.FxGraphHashDetails
    monkeypatch.setattr(details, "__init__", details.__init__.__wrapped__)
    assert keys_of(unrelated) == with_patches


def hidden_from_dynamo(x, w, offsets):
    return torch.ops.test_patches.hidden(x, w, offsets)


def not_in_backward(x, w, offsets):
    return torch.addmm(ep_ops.grouped_mm(x.detach(), w, offsets), x, w[0])


@pytest.mark.parametrize("function", [ep_ops.grouped_mm, hidden_from_dynamo, not_in_backward])
def test_every_key_of_a_graph_with_our_op_follows_the_version(keys_of, monkeypatch, function):
    before = keys_of(function)
    assert keys_of(function) == before
    upgrade(monkeypatch)
    assert set(keys_of(function)).isdisjoint(before)


def test_a_graph_that_was_traced_elsewhere_is_known_by_its_nodes():
    ours, other = (make_fx(lambda *args, fn=fn: fn(*args))(*operands()) for fn in (ep_ops.grouped_mm, unrelated))
    assert patches._is_ours(ours) and not patches._is_ours(other)


def test_a_frame_with_our_code_but_none_of_our_ops_is_ours():
    found = []

    def backend(graph, inputs):
        found.append(patches._is_ours(graph))
        return graph

    shared_expert = ep_ops.nn.MoE(4, 4, 2, 1, shared_hidden_dim=4).shared
    for module in (shared_expert, torch.nn.Linear(4, 4)):
        torch.compile(lambda module, x: module(x), backend=backend, fullgraph=True)(module, torch.ones(3, 4))
    assert found == [True, False]


@pytest.mark.long
def test_a_float_that_an_op_needs_as_a_number_is_never_stale_in_our_graphs(monkeypatch):
    def layer(x, w, offsets, scale):
        return F.rms_norm(ep_ops.grouped_mm(x, w, offsets) * scale, (4,), eps=scale + 1)

    upgrade(monkeypatch)  # so that no earlier run has filled the cache
    compiled = torch.compile(layer, fullgraph=True)
    with torch.no_grad():
        for scale in (0.25, 1.5, 0.7):
            torch.testing.assert_close(compiled(*operands(), scale), layer(*operands(), scale))


@pytest.mark.parametrize("name", patches.PATCHES)
def test_each_patch_names_something_that_exists(name):
    patch = patches.PATCHES[name]
    if patch.fixed_in is None or torch.__version__ < patch.fixed_in:
        assert callable(getattr(pkgutil.resolve_name(patch.owner), patch.attribute))


def test_without_the_cache_key_it_warns_and_inlines_no_kernel(monkeypatch):
    monkeypatch.setitem(patches.PATCHES, "cache key", patches.PATCHES["cache key"]._replace(attribute="moved"))
    monkeypatch.setattr(patches, "_apply", patches._apply.__wrapped__)
    monkeypatch.setattr(patches, "_apply_or_warn", patches._apply_or_warn.__wrapped__)
    monkeypatch.setattr(patches, "on_trace", lambda key: None)  # which would apply the others a second time
    plan = ep_ops.make_plan(torch.tensor([[0], [1], [0]]), 2)
    with pytest.warns(UserWarning, match="cannot apply its patch 'cache key'"):
        graphs = ep_ops.testing.capture(ep_ops.dispatch, torch.ones(3, 4), plan, stage="lowered")
    assert graphs.forward == "ep_ops.gather\n"
