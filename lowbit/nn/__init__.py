"""Low-bit weights in modules."""
