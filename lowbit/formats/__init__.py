"""What the bits mean: codecs, the block layout and the rounding noise."""
