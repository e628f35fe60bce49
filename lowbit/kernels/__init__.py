"""The runtime, which runs a recorded function over tensors: in plain PyTorch, with Numba or with Triton."""
