"""Quantized weights as tensors, and the operands that they give a GEMM.

``base.py`` holds the base class of ``QuantizedTensor`` (``fp8.py``) and ``PackedTensor`` (``packed.py``), and
``aten.py`` the aten ops that both support. ``operand.py`` turns any weight into an operand, torchao's included.
A new weight format needs no code here: it is a row in ``meta/packing.py``.
"""
