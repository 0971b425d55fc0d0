"""Every private name of torch that ep_ops uses, but for those of process groups, which are in ``transport``.

``compat`` has the dispatcher's, ``dynamo`` and ``inductor`` the compiler's, ``functorch`` those of ``torch.func``, and
``versions`` those of version counters. ``patches`` is the table of all that ep_ops replaces in torch and Triton.
"""
