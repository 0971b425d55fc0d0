"""The ``torch.library`` ops, with their autograd and FLOP formulas. Importing this registers them all.

They are private, but exported programs store the names of one-rank ops and of their arguments. So a released schema
only gains optional arguments at its end, or stays in ``_migrations.py``.
"""

from ep_ops._ops import collectives, exchange, gemm, moe, notes, plan, routed, rows

__all__ = ["collectives", "exchange", "gemm", "moe", "notes", "plan", "routed", "rows"]
