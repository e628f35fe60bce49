"""The particular kernels: conversions, residuals and masters, shared scales, products and Muon's iteration."""
