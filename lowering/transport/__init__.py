"""How tokens cross ranks."""
