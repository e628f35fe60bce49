"""Train PyTorch models with 8-bit, FP8 and 4-bit optimizer state and weights."""

from lowbit import optim
from lowbit.checkpoint.plain import dequantize_state_dict
from lowbit.tensor import QuantizedState, QuantizedTensor

__version__ = "0.1.0"
__all__ = ["QuantizedState", "QuantizedTensor", "dequantize_state_dict", "optim"]
