"""From a user's function to an activation program, and from that to a kernel's code.

1. ``record`` traces a callable in eager mode. Under ``torch.compile``, ``fusion`` finds its ops in Dynamo's graph.
2. ``translate`` checks that those ops are pointwise, and writes them as a program: ATen ops on one feature, as text.
   That text is the ``activation`` argument of our ops.
3. ``derive`` turns the program and its autograd graph into straight-line code over the primitives of ``scalar``, with
   the elementary functions of ``functions``. Each backend's ``activation`` module emits that code.

The reference backend runs the program's ATen ops and asks autograd, so it shares nothing of the third step. To make
another pointwise op fusable, give it a row in ``derive._RULES``.
"""
