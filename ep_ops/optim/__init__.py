"""Optimizers for stacked and sharded expert weights."""

from ep_ops.optim._muon import Muon

__all__ = ["Muon"]

Muon.__module__ = __name__  # the name that pickles store
