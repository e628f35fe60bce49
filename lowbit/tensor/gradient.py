"""Quantized gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowbit.formats.catalog import FP32_CODEC, GRADIENT_FORMATS
from lowbit.formats.codec import Encoding
from lowbit.kernels.library.conversions import accumulate, convert
from lowbit.kernels.packed import Packed
from lowbit.tensor.quantized import QuantizedTensor, plain

# Each sum adds its rounding error. After this many, a gradient is held in FP32 until it is zeroed.
MOST_ROUNDED_SUMS = 32


class QuantizedGradient(QuantizedTensor, kind="gradient"):
    """What `quantize_gradients_` puts in `p.grad`. Sums round stochastically, and scaling does not round at all.

    A sum of more than 32 micro-batches is held in FP32.
    Optimizers make their state from gradients, so every copy of one is a plain tensor, and so is a saved one.

    Example:
        >>> handle = lowbit.quantize_gradients_(model, "8bit")
        >>> model(torch.randn(4, 256)).sum().backward()
        >>> model[0].weight.grad.stored_bytes
        66560
    """

    _codecs = ()  # none that a file may hold
    _chooses_handlers = True

    @property
    def _packed(self) -> Packed | None:
        """Any of its views may have changed the payload's codec."""
        return self._payload.packed.region(self._window.region) if self._window.is_region else None

    @_packed.setter
    def _packed(self, blocks: Packed | None) -> None:
        pass

    @property
    def _first_encoding(self) -> Encoding:
        return self._encoding._replace(codec=GRADIENT_FORMATS["8bit"].codec)

    @classmethod
    def _from_values(cls, values: Tensor, encoding: Encoding, key: int) -> QuantizedGradient:
        """Added to zeros, so that both kinds of `zero_grad` give the same bits."""
        gradient = cls._zeros(encoding, values.shape, values.dtype, values.device, key)
        gradient._add(values)
        return gradient

    def _add(self, values: Tensor) -> None:
        payload = self._payload
        if payload.roundings >= MOST_ROUNDED_SUMS and self._encoding.codec is not FP32_CODEC:
            wide = Packed.zeros(self._encoding._replace(codec=FP32_CODEC), payload.packed.layout, self.device)
            convert(wide, payload.packed)
            payload.packed = wide
        values = plain(values.detach() if values.requires_grad else values)
        values = values.float() if values.dtype == torch.float64 else values
        accumulate(payload.packed.region(self._window.region), values, self._payload.next_noise(self._window.region))

    def _replacement(self, values: Tensor) -> QuantizedGradient:
        return self._from_values(values, self._first_encoding, self._payload.noise_key)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)
