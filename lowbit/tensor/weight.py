"""Quantized weights."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import WEIGHT_FORMATS, weight_encoding
from lowbit.formats.codec import Encoding
from lowbit.formats.noise import noise_key
from lowbit.kernels.convert import FLOAT_DTYPES
from lowbit.tensor import all_gather
from lowbit.tensor.quantized import QuantizedTensor, plain


class QuantizedWeight(QuantizedTensor, kind="weight"):
    """A low-bit weight, as `quantize` and `quantize_` make. In-place updates round stochastically, so they add up.

    Example:
        >>> weight = lowbit.quantize(torch.ones(8, 128), "int8")
        >>> weight.add_(0.5).dequantize().mean()
        tensor(1.5000)
    """

    _codecs = [encoding.codec for encoding in WEIGHT_FORMATS.values()]

    fsdp_pre_all_gather = all_gather.pack_shard
    fsdp_post_all_gather = all_gather.unpack_gathered

    @classmethod
    def _from_values(cls, values: Tensor, encoding: Encoding, key: int, preserve_init: bool = False) -> QuantizedWeight:
        weight = cls._zeros(encoding, values.shape, values.dtype, values.device, key)
        if preserve_init:
            weight._payload.keep_initial_values(values.dtype)
        weight._write(values._most_exact() if isinstance(values, QuantizedTensor) else values, stochastic=False)
        return weight

    def _like_self(self, values: Tensor) -> QuantizedWeight:
        """`values`, rounded to nearest in this weight's format."""
        payload = self._payload
        weight = self._from_values(values, self._encoding, payload.noise_key, payload.initial is not None)
        weight._payload.continue_noise_of(payload)
        return weight

    def data_ptr(self) -> int:
        return self.codes.data_ptr() if compat.is_called_by(compat.Need.DISTINCT_ADDRESS) else 0

    def _replacement(self, values: Tensor) -> QuantizedWeight:
        check_weight(values, "The new data")
        if values.shape == self.shape and values.device == self.device and self._packed is not None:  # an update
            updated = cast(QuantizedWeight, self.detach().to(values.dtype, copy=True))
            updated._payload.is_shadow = self._payload.is_shadow
            return cast(QuantizedWeight, updated.copy_(values.detach()))
        return self._like_self(values)


def quantize(tensor: Tensor, format: str, *, block_size: int | None = None, seed: int = 0) -> QuantizedWeight:
    """Round one tensor to the nearest values of a weight format.

    Args:
        tensor: Finite FP32, BF16 or FP16 values. The result reports the same dtype.
        format: "int12", "int8", "fp8", "nf4" or "fp4".
        block_size: How many values share a scale: a power of two from 16 to 4096.
        seed: Selects the noise with which later updates are rounded.

    Example:
        >>> lowbit.quantize(torch.randn(8, 128), "nf4").stored_bytes
        576
    """
    encoding = weight_encoding(format, block_size)
    check_weight(tensor, "The tensor")
    check_finite(tensor, "The tensor")
    return QuantizedWeight._from_values(tensor.detach(), encoding, noise_key(seed))


def check_weight(tensor: Any, name: str) -> None:
    if not isinstance(tensor, QuantizedTensor) and not compat.is_transparent(type(tensor)):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, and only plain tensors can be quantized. "
            "Quantize after lazy modules have run once, and before sharding."
        )
    if tensor.dtype not in FLOAT_DTYPES or tensor.layout != torch.strided:
        raise TypeError(f"{name} is {tensor.layout} {tensor.dtype}. Make it dense float32, bfloat16 or float16.")
    if not compat.has_memory(tensor):
        raise ValueError(f"{name} has had its memory freed. Quantize it while it holds its values.")


def check_finite(tensor: Tensor, name: str) -> None:
    if tensor.numel() and not tensor.is_meta and not all(end.isfinite() for end in plain(tensor.detach()).aminmax()):
        raise ValueError(f"{name} holds NaN or infinity. Initialise or load it before quantizing.")


def plain_strides(weight: Tensor) -> tuple[int, ...] | None:
    """The strides that a weight has, or had before it was quantized, unless they are row-major."""
    if isinstance(weight, QuantizedTensor):
        strides = weight._payload.plain_strides
        is_whole = weight._packed is weight._payload.packed
        return strides if strides and is_whole and len(strides) == weight.dim() else None
    return None if weight.is_contiguous() else torch.empty_like(weight, device="meta").stride()


def plain_as_before(weight: Tensor) -> Tensor:
    """Codes are always row-major. This decodes them into the weight's earlier memory format, such as channels_last."""
    values, strides = plain(weight), plain_strides(weight)
    if strides is None or values is weight:
        return values
    order = sorted(range(weight.dim()), key=lambda dim: -strides[dim])
    return torch.empty_permuted(weight.shape, order, dtype=weight.dtype, device=weight.device).copy_(values)
