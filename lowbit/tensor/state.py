"""Quantized optimizer state."""

from __future__ import annotations

import torch
from torch import Tensor

from lowbit.formats.catalog import STATE_FORMATS, state_encoding
from lowbit.formats.noise import noise_key
from lowbit.tensor.quantized import QuantizedTensor


class QuantizedState(QuantizedTensor, kind="state"):
    """Optimizer state in "8bit", "fp8" or "4bit" form. In-place arithmetic rounds stochastically.

    Example:
        >>> lowbit.QuantizedState.from_tensor(torch.rand(8, 128), "4bit", signed=False).stored_bytes
        576
    """

    _codecs = [codec for format in STATE_FORMATS.values() for codec in format.codecs.values()]

    @classmethod
    def from_tensor(
        cls, tensor: Tensor, format: str, *, signed: bool | None = True, block_size: int | None = None, seed: int = 0
    ) -> QuantizedState:
        """Round `tensor` to nearest.

        Args:
            tensor: Dense floating-point values.
            format: "8bit", "fp8" or "4bit".
            signed: False is for values such as second moments. It spends the sign bit on precision, and never rounds
                a positive value to zero. None decides that for each block.
            block_size: How many values share their scales: a power of two from 16 to 4096.
            seed: Selects the noise of later stochastic roundings.
        """
        encoding = state_encoding(format, signed, block_size)
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            raise TypeError(f"Only dense floating-point tensors can be quantized, not {tensor.layout} {tensor.dtype}.")
        state = cls._zeros(encoding, tensor.shape, tensor.dtype, tensor.device, noise_key(seed, encoding.codec.name))
        state._write(tensor.dequantize(torch.float32) if isinstance(tensor, QuantizedTensor) else tensor, False)
        return state

    @property
    def signed(self) -> bool | None:
        codecs = STATE_FORMATS[self.format].codecs
        return next(signed for signed, codec in codecs.items() if codec is self._encoding.codec)

    def _replacement(self, values: Tensor) -> QuantizedState:
        state = self.from_tensor(values, self.format, signed=self.signed, block_size=self.block_size)
        state._payload.continue_noise_of(self._payload)
        return state

    def _details(self) -> list[str]:
        return [f"signed={self.signed}"]
