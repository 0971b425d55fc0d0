"""The ways in which libraries wrap an optimizer."""

import torch
from torch.optim import Optimizer


class Forwarding(Optimizer):
    """Subclasses ``Optimizer`` without its ``__init__``, and forwards by name, as accelerate's does."""

    def __init__(self, inner):
        self.inner = inner

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)
    defaults = property(lambda self: self.inner.defaults)

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)


class ForwardingAll(Forwarding):
    """Also forwards the hook tables, as Lightning's does."""

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Proxy:
    """No ``Optimizer`` at all."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class SlottedProxy:
    __slots__ = ("inner",)
    __init__, __getattr__ = Proxy.__init__, Proxy.__getattr__


class Container(Optimizer):
    """A whole ``Optimizer`` whose own state is empty, as torchtitan's is."""

    def __init__(self, inner):
        super().__init__([p for group in inner.param_groups for p in group["params"]], {})
        self.optimizers = [inner]

    def step(self, closure=None):
        self.optimizers[0].step()

    def state_dict(self):
        return self.optimizers[0].state_dict()

    def load_state_dict(self, state_dict):
        self.optimizers[0].load_state_dict(state_dict)


def parameters(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


@torch.no_grad()
def pull_back(parameter, slow):
    parameter.copy_(slow.lerp_(parameter, 0.5))


class Lookahead(Forwarding):
    """Keeps its slow weights in the inner optimizer's state, as timm's does."""

    def step(self, closure=None):
        self.inner.step()
        for p in parameters(self):
            pull_back(p, self.state[p].setdefault("slow", p.detach().clone()))


class SharingLookahead(Optimizer):
    """A whole ``Optimizer`` that shares the inner one's state, so that the hooks of both see it."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state = inner, inner.state

    step = Lookahead.step

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.inner.state, self.inner.param_groups = self.state, self.param_groups


class SeparateLookahead(Optimizer):
    """A whole ``Optimizer`` with state of its own, which it makes from the weights at once."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner
        for p in parameters(self):
            self.state[p]["slow"] = p.detach().clone()

    def step(self, closure=None):
        self.inner.step()
        for p in parameters(self):
            pull_back(p, self.state[p]["slow"])


class MasterWeights(Proxy):
    """Steps float64 copies of the weights, and writes those back, as mixed-precision wrappers do."""

    def __init__(self, kind, weights):
        self.pairs = [(weight, weight.detach().double().requires_grad_()) for weight in weights]
        super().__init__(kind([master for _, master in self.pairs]))

    @torch.no_grad()
    def step(self):
        for weight, master in self.pairs:
            master.grad, weight.grad = weight.grad.double(), None
        self.inner.step()
        for weight, master in self.pairs:
            weight.copy_(master)


class ListLookahead(Proxy):
    """Keeps its slow weights where nothing says whose they are."""

    def __init__(self, inner):
        super().__init__(inner)
        self.slow = [p.detach().clone() for p in parameters(inner)]
