"""FP8 numbers and casts. The GEMMs that multiply them are in ``gemm``.

``numbers`` converts values and computes scales. ``quantize`` casts whole tensors in blocks of any shape. ``rows`` casts
grouped rows as it computes them.

A new element type goes into ``numbers``, and a new way to multiply into ``gemm/loops.py`` and ``target.Method``.
"""
