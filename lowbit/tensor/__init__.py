"""Tensor subclasses that hold low-bit data and implement the aten operators."""

from lowbit.tensor import ops
from lowbit.tensor.quantized import QuantizedTensor, rebuild
from lowbit.tensor.state import QuantizedState

__all__ = ["QuantizedState", "QuantizedTensor", "ops", "rebuild"]
