"""Shows which ops an integration really runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ep_ops._ops.library import arguments_of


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
        named = (
            arguments_of(torch.ops.ep_ops.exchange_reports.default)(*args)
            for args in self.calls.get("exchange_reports", ())
        )
        return {int(args.layer) for args in named if args.layer is not None}
