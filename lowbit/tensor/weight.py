"""Quantized weights."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import FP32_CODEC, WEIGHT_CODECS
from lowbit.formats.codec import Encoding
from lowbit.formats.noise import noise_key
from lowbit.formats.schemes import BlockSize, Storage, WeightFormat
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.tensor import all_gather, writes
from lowbit.tensor.quantized import QuantizedTensor, plain


class QuantizedWeight(QuantizedTensor, kind="weight"):
    """A low-bit weight, as `quantize` and `quantize_` make.

    Layers and `dequantize()` see the served value, which is in its format. Everything else sees the exact value. From
    the first gradient on, that has `residual_bits` more bits, in which small updates add up.

    Example:
        >>> weight = torch.nn.Parameter(lowbit.quantize(torch.randn(8, 128), "int8"))
        >>> weight.sum().backward()
        >>> weight.stored_bytes, weight.data.add_(weight.grad, alpha=-0.001).stored_bytes
        (1088, 1600)
    """

    _codecs = WEIGHT_CODECS
    _has_hooks = False

    fsdp_pre_all_gather = all_gather.pack_shard
    fsdp_post_all_gather = all_gather.unpack_gathered

    @classmethod
    def _from_values(
        cls, values: Tensor, storage: Storage, key: int, residual_bits: int, preserve_init: bool = False
    ) -> QuantizedWeight:
        """Rounded to nearest. It has a residual only if `values` is a weight that knows more than its codes."""
        weight = cls._zeros(storage.encoding, values.shape, values.dtype, values.device, key)
        payload, source = weight._payload, values if isinstance(values, QuantizedTensor) else None
        payload.residual_bits, payload.grid = residual_bits, storage.grid
        has_more = source is not None and source._payload.has_exact_value
        is_same = source is not None and source._storage == storage and source._packed is not None
        if is_same:
            payload.packed.copy_(cast(Any, source)._packed)
            payload.scales_need_sync = storage.grid is not None
        if is_same and not (preserve_init or has_more):
            return weight
        exact = values if source is None else source._exact()
        if not is_same:
            weight._write(exact, stochastic=False)
        if preserve_init:
            writes.watch_optimizers()
            kept = torch.empty(exact.shape, dtype=exact.dtype, device="meta" if exact.is_meta else "cpu")
            payload.set_master(compat.copy_across(kept, exact).view(-1))
        elif has_more:
            payload.set_master(exact.flatten())
            payload.cut_to_residual(stochastic=False)
        return weight

    @classmethod
    def _unrounded(cls, served: Tensor, dtype: torch.dtype, exact: Tensor | None = None) -> QuantizedWeight:
        """A result that appears as `dtype` and holds FP32. The two tensors must be dense, with equal strides."""
        weight = cls._zeros(Encoding(FP32_CODEC, 256), served.shape, dtype, served.device)
        weight._payload.write(weight._payload.whole, served.as_strided([served.numel()], [1]), stochastic=False)
        weight._payload.set_master(None if exact is None else exact.as_strided([exact.numel()], [1]))
        return cls(weight._payload, served.shape, dtype, served.stride())

    @property
    def residual_bits(self) -> int:
        """How many bits it holds below its format once it is trained, unless it has a master."""
        return self._payload.residual_bits

    def data_ptr(self) -> int:
        if compat.is_called_by(compat.Need.NO_ADDRESS):
            raise TypeError(
                "A Triton kernel was given a quantized weight, whose values do not lie in memory. Leave that layer "
                "plain with a filter_fn, or turn off the fused kernel that reads it."
            )
        return self.codes.data_ptr() if compat.is_called_by(compat.Need.DISTINCT_ADDRESS) else 0

    def _note_use(self) -> None:
        if not (self._has_hooks and self._payload.has_had_gradient) and self.requires_grad and self.is_leaf:
            self._payload.has_had_gradient |= self.grad is not None
            if not self._has_hooks:  # a move replaces a parameter's attributes, and leaves its hooks behind
                compat.reattach_gradient_hooks(self)
                writes.watch_optimizers()
                self._has_hooks = True

    def _update(self, values: Tensor, stochastic: bool) -> None:
        writes.update(self._payload, self._window.region, self._in_region(values), stochastic)

    def _load(self, values: Tensor) -> None:
        values = values if values.dtype in FLOAT_DTYPES else values.float()
        writes.load(self._payload, self._window.region, self._in_region(values))

    def _like_self(self, values: Tensor, is_trainable: bool = False) -> QuantizedWeight:
        """A new weight in this one's format, with `values` loaded into it. A master or an average stays whole."""
        own, source = self._payload, values.detach()
        is_whole = isinstance(source, compat.MarkedTensor)
        exact = source.as_subclass(Tensor) if is_whole else source
        if isinstance(source, QuantizedTensor):
            exact, is_whole = source._exact(), source._payload.master is not None or source.format == "fp32"
        weight = self._zeros_like_self(
            exact.shape, values.dtype if values.is_floating_point() else self.dtype, exact.device
        )
        payload = weight._payload
        payload.continue_noise_of(own)
        if self._packed and self.shape == exact.shape and not self.is_meta:
            payload.packed.copy_(self._packed)
        if is_whole:
            payload.start_master(exact.dtype, exact.device)
        elif own.master is not None:
            payload.start_master(exact.dtype if exact.dtype in FLOAT_DTYPES else torch.float32, own.master.device)
        elif own.with_residual or (isinstance(source, QuantizedTensor) and source._payload.has_exact_value):
            payload.start_residual()
        elif is_trainable and exact.dtype == torch.float32 and own.packed.encoding.codec.keeps_scales:
            payload.start_residual()  # once its scales have grown, a trained weight's values look like any others
        weight._load(exact)
        return weight

    def _replacement(self, values: Tensor) -> QuantizedWeight:
        check_weight(values, "The new data")
        if values.shape != self.shape or values.device != self.device or self._packed is None:
            return self._like_self(values)
        updated = cast(QuantizedWeight, self.detach().to(values.dtype, copy=True))
        updated._payload.has_had_gradient = self._payload.has_had_gradient
        return cast(QuantizedWeight, updated.copy_(values.detach()))


def quantize(
    tensor: Tensor,
    format: str,
    *,
    block_size: BlockSize = None,
    zero_point: bool = False,
    residual_bits: int | None = None,
    seed: int = 0,
) -> QuantizedWeight:
    """Round one tensor to the nearest values of a weight format.

    Args:
        tensor: Finite FP32, BF16 or FP16 values. The result reports the same dtype.
        format: "int12", "int8", "fp8", "mxfp8", "int4", "mxfp4", "nvfp4", "nf4", "fp4", "bnb-fp4", or one of
            GGUF's, such as "q4_k".
        block_size: How many values share a scale: a power of two from 16 to 4096. int4, int8 and fp8 also take
            "row", "tensor", or a tile such as (128, 128).
        zero_point: Give int4 or int8 a zero point beside each scale.
        residual_bits: 0, 4 or 8 more bits for each value, from its first update on. None makes 12 in all.
        seed: Selects the noise with which later updates are rounded.

    Example:
        >>> lowbit.quantize(torch.randn(8, 128), "nf4").stored_bytes
        576
    """
    chosen = WeightFormat(format, block_size, zero_point, residual_bits)
    storage = checked_storage(chosen, tensor, "The tensor")
    return QuantizedWeight._from_values(tensor.detach(), storage, noise_key(seed), chosen.residual_bits)


def checked_storage(format: WeightFormat, tensor: Tensor, name: str) -> Storage:
    check_weight(tensor, name)
    check_finite(tensor, name)
    try:
        return format.storage(tensor.shape, tensor.dtype)
    except ValueError as error:
        raise ValueError(f"{name} cannot have this block_size: {error}. Choose another, or leave it plain.") from None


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


def plain_as_before(weight: Tensor, exact: bool = False) -> Tensor:
    """Codes are always row-major. This decodes them into the weight's earlier memory format, such as channels_last."""
    values = weight.dequantize() if isinstance(weight, QuantizedTensor) and not exact else plain(weight)
    strides = plain_strides(weight)
    if strides is None or values is weight:
        return values
    order = sorted(range(weight.dim()), key=lambda dim: -strides[dim])
    return torch.empty_permuted(weight.shape, order, dtype=weight.dtype, device=weight.device).copy_(values)
