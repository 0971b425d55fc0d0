"""From a user's function to an activation program (``translate``), and from that to a kernel's code (``derive``).

``record`` notes a callable's calls in eager mode, and ``fusion`` finds them in Dynamo's graph. ``translate`` runs those
on labels, and gives a program: ATen ops on one feature, as text, which is the op's ``activation`` argument. ``derive``
turns it and its autograd graph into straight-line code over a few primitives, which each backend's ``activation``
module emits. The reference runs the ATen ops and asks autograd, so it shares none of the later steps.
"""
