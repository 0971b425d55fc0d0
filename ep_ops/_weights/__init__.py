"""Weights in any format."""
