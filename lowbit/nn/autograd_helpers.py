"""What lowbit's autograd functions share."""

import torch
from torch import Tensor


def product_dtype(left: Tensor, right: Tensor) -> torch.dtype:
    """A product of nothing has the dtype that autocast would give, and raises what the real one would."""
    return (left.new_empty(0, 0) @ left.new_empty(0, 0, dtype=right.dtype)).dtype


def refuse_second_derivative(feature: str) -> None:
    """For `backward`. PyTorch's `once_differentiable` would let `autograd.grad` take the derivative for zero."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"lowbit's {feature} has no second derivative. Leave out create_graph=True, or {feature}.")
