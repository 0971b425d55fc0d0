"""Times ep_ops beside its peers. Run ``python -m bench`` from a checkout; it is not installed."""
