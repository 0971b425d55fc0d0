"""The per-token fp64 loop that results are held to, the inputs that tests share, and the one error measure."""

import dataclasses

import torch
import torch.nn.functional as F

import ep_ops

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}
GPT_OSS = ep_ops.Activation("swiglu", alpha=1.702, limit=1.0, up_bias=1.0, interleaved=True)


def relative_error(got, want):
    got, want = got.detach().double(), want.detach().double()
    return ((got - want).norm() / want.norm().clamp(min=1e-30)).item()


def assert_near(got, want, dtype=None, name=""):
    """``got`` and ``want`` are tensors, or dicts of them."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_near(got[key], want[key], dtype, key)
        return
    assert got.shape == want.shape, f"{name}: shape {got.shape}, not {want.shape}"
    error, limit = relative_error(got, want), TOLERANCE[dtype or got.dtype]
    assert error <= limit, f"{name}: relative error {error:.3g} exceeds {limit}"


def activate(pre, activation):
    """One token's activation, written apart from the library's."""
    if callable(activation):
        return activation(pre[None])[0]
    a = ep_ops.Activation(activation) if isinstance(activation, str) else activation
    if a.name == "relu2":
        return pre.relu() ** 2
    if a.name == "gelu":
        return F.gelu(pre, approximate=a.approximate)
    gate, up = (pre[0::2], pre[1::2]) if a.interleaved else (pre[: len(pre) // 2], pre[len(pre) // 2 :])
    if a.limit is not None:
        gate, up = gate.clamp(max=a.limit), up.clamp(-a.limit, a.limit)
    curve = gate * torch.sigmoid(a.alpha * gate) if a.name == "swiglu" else F.gelu(gate, approximate=a.approximate)
    return curve * (up + a.up_bias)


def per_token(ids, x, weights, w_in, w_out, b_in=None, b_out=None, activation="swiglu"):
    y = torch.zeros_like(x)
    for token, slot in (ids >= 0).nonzero().tolist():
        expert = ids[token, slot]
        hidden = activate(w_in[expert] @ x[token] + (0 if b_in is None else b_in[expert]), activation)
        y[token] += weights[token, slot] * (w_out[expert] @ hidden + (0 if b_out is None else b_out[expert]))
    return y


def fused(
    ids, x, weights, w_in, w_out, b_in=None, b_out=None, activation="swiglu", *, experts=None, plan=None, **options
):
    plan = ep_ops.make_plan(ids, experts or w_in.shape[0], **(plan or {}))
    return ep_ops.fused_moe(x, plan, weights, w_in, w_out, activation=activation, b_in=b_in, b_out=b_out, **options)


def composed(ids, x, weights, w_in, w_out, b_in=None, b_out=None, activation="swiglu", *, experts=None, plan=None):
    """The separate ops. Given a view of the offsets, the compiler leaves them separate too."""
    assert activation == "swiglu"
    plan = ep_ops.make_plan(ids, experts or w_in.shape[0], **(plan or {}))
    offsets = plan.offsets.view(-1)
    gate, up = ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in.mT, offsets, bias=b_in).chunk(2, 1)
    return ep_ops.combine(ep_ops.grouped_mm(F.silu(gate) * up, w_out.mT, offsets, bias=b_out), plan, weights)


@dataclasses.dataclass
class Case:
    """One layer's inputs, and the gradient of its output."""

    ids: torch.Tensor
    tensors: dict
    dy: torch.Tensor
    activation: object = "swiglu"

    def run(self, layer, **options):
        """``{"y": output, name: gradient, ...}`` of ``layer(ids, **tensors)``."""
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in self.tensors.items()}
        y = layer(self.ids, **leaves, activation=self.activation, **options)
        grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
        if y.requires_grad or layer is not per_token:
            grads = torch.autograd.grad(y, list(leaves.values()), self.dy.to(y.dtype))
        return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}

    def expected(self):
        wide = {name: tensor.double() for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, tensors=wide).run(per_token)


def make_case(T=13, D=24, F=20, E=4, K=2, *, dtype=torch.float32, activation="swiglu", bias=False, holes=True, seed=0):
    """With ``holes``, some slots are -1 and carry a NaN weight. Ids may repeat within a token."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, fan_in=1):
        return (torch.randn(shape, generator=generator) / max(fan_in, 1) ** 0.5).to(dtype)

    name = getattr(activation, "name", activation)
    wide = F if name in ("relu2", "gelu") else 2 * F
    ids = torch.randint(-1 if holes else 0, E, (T, K), generator=generator)
    weights = torch.rand(T, K, generator=generator).to(torch.promote_types(dtype, torch.float32))
    tensors = {
        "x": normal(T, D),
        "weights": weights.masked_fill(ids < 0, torch.nan),
        "w_in": normal(E, wide, D, fan_in=D),
        "w_out": normal(E, D, F, fan_in=F),
    }
    if bias:
        tensors |= {"b_in": normal(E, wide), "b_out": normal(E, D)}
    return Case(ids, tensors, normal(T, D), activation)
