"""Rewrites Dynamo's graph, before autograd and before any cache key is made.

``patterns`` is the table of rewrites. To add one, write its function with the helpers of ``graph``, and add a row to
that table. ``layer`` turns separate ops into the fused layer, and ``partial`` fuses what it can of a layer that does
not fuse whole. The marker ops of ``_ops/notes.py`` have Dynamo call all this.
"""
