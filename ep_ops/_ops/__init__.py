"""The ``torch.library`` ops: schemas and autograd formulas. Their names and schemas are private."""
