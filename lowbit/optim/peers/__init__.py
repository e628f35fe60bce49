"""The options and the saved state of torchao and bitsandbytes. Neither is ever imported."""
