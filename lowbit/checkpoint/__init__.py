"""Saving, loading and export."""
