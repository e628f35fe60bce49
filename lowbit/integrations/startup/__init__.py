"""A folder for PYTHONPATH. It must hold no other module."""
