"""All that the public functions do across ranks. ``docs/architecture.md`` has a diagram.

To follow a forward pass, read ``layer``: it plans, sends, multiplies and returns, from top to bottom.

- ``planning`` makes a plan across ranks: at once, or ``deferred`` until the tokens travel, in one or more ``chunks``.
- ``exchange`` has whole exchanges, for ``dispatch``, ``combine`` and ``shuffle``, the 2-D all-to-all.
- ``overlap`` places other work inside an exchange: the shared expert, and the weights' gradients.
- ``collectives`` sums over ranks, and ``shared_parameters`` does so for the gradients of an activation's parameters.
- ``dtensor`` turns DTensors into local tensors and back. ``buffers`` manages the one-sided transport's memory.

The ops are in ``_ops/exchange.py`` and ``_ops/collectives.py``, and the bytes are moved by ``lowering/transport``.
"""
