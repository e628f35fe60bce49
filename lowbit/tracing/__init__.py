"""Proxy tensors, which record elementwise aten operators on a tape so that one kernel can run them."""
