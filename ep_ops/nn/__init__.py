"""Modules: the experts, a router, and the layer that joins them."""

from ep_ops.nn._experts import Experts
from ep_ops.nn._moe import MoE
from ep_ops.nn._router import Router, Routing

__all__ = ["Experts", "MoE", "Router", "Routing"]
