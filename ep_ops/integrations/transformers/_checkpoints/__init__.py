"""Loads quantized checkpoints with their experts packed, and saves packed experts.

``files.py`` sorts a checkpoint's tensors into weights. A ``Layout`` says which tensors make one quantized weight, and
rearranges their bits into a ``PackedTensor``. ``experts.py`` joins those into a module's parameter, ``load.py`` and
``hooks.py`` fit that into ``from_pretrained``, and ``save.py`` goes the other way.

To read another kind of checkpoint, write a ``Layout``, and add its ``quant_method`` to ``LAYOUTS`` in ``hooks.py``.
"""
