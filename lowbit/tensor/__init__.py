"""Tensor subclasses that hold low-bit data and implement the aten operators."""

from lowbit.tensor import access, linear, ops
from lowbit.tensor.gradient import QuantizedGradient
from lowbit.tensor.pickling import rebuild
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.state import QuantizedState
from lowbit.tensor.weight import QuantizedWeight

__all__ = [
    "QuantizedGradient",
    "QuantizedState",
    "QuantizedTensor",
    "QuantizedWeight",
    "access",
    "linear",
    "ops",
    "rebuild",
]
