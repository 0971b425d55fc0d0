"""The kernels that plan where rows go, and move them there. None multiplies matrices.

``sort`` makes a plan on one rank, and ``exchange_plan`` one across ranks. ``rows`` gathers and sums rows, on one
device or in the memory of others. To make a new kernel an op's, list it in the parent's ``KERNELS``.
"""
