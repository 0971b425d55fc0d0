"""The grouped GEMMs, in every precision.

``launcher`` says what is to be computed, and starts ``kernel`` on it. That kernel is one persistent walk over the
tiles. For each tile it runs an inner loop (``loops`` or ``packed_loop``), and then an epilogue (``epilogues`` or
``fp8_epilogues``). The weight gradients have kernels of their own, in ``wgrad``, which are not persistent, because
their work grows with a group's length.

To add a kind of operand, write its inner loop and a function that gives its arguments, and call them from ``kernel``
and ``launcher``. To add a step to the epilogue, give ``Epilogue`` a field and ``kernel`` a parameter. An argument that
is left out is None, and its code is compiled away.
"""
