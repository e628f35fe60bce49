"""The tables of `gpu_report`, and what can be learnt about GPU kernels without a GPU."""
