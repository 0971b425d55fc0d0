"""The layer across ranks."""
