"""FP8 numbers and casts. The GEMMs that multiply them are in ``gemm``.

``numbers`` converts values and computes scales, and ``dots`` multiplies one step of a GEMM. ``quantize`` casts whole
tensors in blocks of any shape. ``rows`` casts grouped rows as it computes them, into the layouts of ``operands``.

A new element type goes into ``numbers``, and a new way to multiply into ``dots`` and ``target.Method``.
"""
