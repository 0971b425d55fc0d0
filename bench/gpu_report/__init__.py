"""``make gpu-report``: all that a GPU can tell about ep_ops in ten minutes, on one page.

Each stage runs in processes of its own, so one that fails or hangs costs only its own seconds, and the page is
rewritten as they print. ``python -m bench`` has more shapes, compiles the peers, and lets Liger tune itself.
"""
