"""Runs any optimizer in low bit, by showing its own `step` FP32 copies of the weights and the state."""

from lowbit.optim.converted.conversion import Converted, _blank_converted, quantize_optimizer_

__all__ = ["Converted", "_blank_converted", "quantize_optimizer_"]
