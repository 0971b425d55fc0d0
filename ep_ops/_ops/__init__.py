"""The ``torch.library`` ops: schemas and autograd formulas. Their names and schemas are private."""

from ep_ops._ops import flops

__all__ = ["flops"]
