"""What runs when a gradient is complete: stepping in backward, its clipping, and offloading."""
