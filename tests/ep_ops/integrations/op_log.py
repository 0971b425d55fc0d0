"""Shows which ops an integration really runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class OpLog(TorchDispatchMode):
    """Records the ep_ops ops that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ep_ops":
            self.calls.setdefault(op.name().removeprefix("ep_ops::"), []).append(args)
        return op(*args, **kwargs or {})

    def layers(self):
        """The numbers by which dropless plans have named their layers to the other ranks."""
        return {int(args[-1]) for args in self.calls.get("exchange_reports", ())}
