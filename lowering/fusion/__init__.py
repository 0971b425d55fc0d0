"""Rewrites of Dynamo's graph, before autograd and before any cache key is made.

``layer`` turns separate ops into the fused layer, and ``partial`` does what it can for the rest.
"""
