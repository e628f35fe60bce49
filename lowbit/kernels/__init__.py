"""Runs codecs and update rules over tensors: with plain PyTorch anywhere, and fused on CPUs."""
