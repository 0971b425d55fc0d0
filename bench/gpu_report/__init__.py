"""``make gpu-report``: all that a GPU can tell about ep_ops, on one page.

A stage has parts, and each runs in a process of its own, so one that fails or hangs costs only its own seconds. What
they print is saved as they go, and a later run does only the parts that are left.

To add a stage, list it in ``plan.py``, and give ``stages.Stages`` a method of its name.
"""
