"""Checkpoints of other libraries: loading, exporting, saving and merging. Importing this imports none of them."""
