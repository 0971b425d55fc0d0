"""``make gpu-report``: all that a GPU can tell about ep_ops in ten minutes, on one page."""
