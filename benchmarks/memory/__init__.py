"""Peaks of memory, and bytes that are stored or sent."""
