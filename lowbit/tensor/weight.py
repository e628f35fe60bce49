"""Quantized weights."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import WEIGHT_CODECS, residual_bits_for
from lowbit.formats.layout import Layout
from lowbit.formats.noise import noise_key
from lowbit.formats.schemes import BlockSize, Storage, WeightFormat
from lowbit.kernels.convert import FLOAT_DTYPES, convert, decode
from lowbit.kernels.packed import Packed
from lowbit.kernels.residuals import fit_residual, with_residual, without_residual
from lowbit.notices import warn_once
from lowbit.tensor import all_gather
from lowbit.tensor.quantized import FOLLOWING_BLOCKS, QuantizedTensor, plain

_LAST_BIT = 3e-7  # a scale that is fitted again may differ by this much


class QuantizedWeight(QuantizedTensor, kind="weight"):
    """A low-bit weight, as `quantize` and `quantize_` make.

    Layers and `dequantize()` see its format. From its first update on it also has `residual_bits` more, in which
    small updates add up. Arithmetic in place acts on that exact value, and copies of the weight carry it.

    Example:
        >>> weight = lowbit.quantize(torch.randn(8, 128), "int8")
        >>> weight.stored_bytes, weight.add_(0.001).stored_bytes
        (1088, 1600)
    """

    _codecs = WEIGHT_CODECS
    _packed = FOLLOWING_BLOCKS

    fsdp_pre_all_gather = all_gather.pack_shard
    fsdp_post_all_gather = all_gather.unpack_gathered

    @classmethod
    def _from_values(
        cls,
        values: Tensor,
        storage: Storage,
        key: int,
        residual_bits: int,
        preserve_init: bool = False,
        over: Packed | None = None,
    ) -> QuantizedWeight:
        """Rounded to nearest, under the scales of `over` if they fit. Only a trained weight's copy gets a residual."""
        encoding = storage.encoding
        weight = cls._zeros(encoding, values.shape, values.dtype, values.device, key)
        payload = weight._payload
        payload.residual_bits, payload.grid = residual_bits, storage.grid
        same = values._packed if isinstance(values, QuantizedTensor) and values._storage == storage else None
        if over := same or over:
            payload.packed.copy_(over)
        if same and not (preserve_init or cast(QuantizedTensor, values)._payload.knows_more):
            payload.may_have_parted = storage.grid is not None
            return weight
        exact = values._most_exact() if isinstance(values, QuantizedTensor) else values
        if preserve_init:
            payload.keep_unrounded(exact.dtype)
        weight._write(exact, stochastic=False)
        if isinstance(values, QuantizedTensor) and values._payload.is_trained:
            if values._storage == storage and values._packed:  # a value halfway between two levels keeps its own
                payload.packed.copy_(values._packed)
            if residual_bits:
                payload.with_residual = with_residual(payload.packed, residual_bits)
                fit_residual(payload.with_residual, exact.float())
        return weight

    @property
    def residual_bits(self) -> int:
        """How many bits it holds below its format once it is trained, unless it has a master."""
        return self._payload.residual_bits

    def data_ptr(self) -> int:
        if compat.Need.NO_ADDRESS in (needs := compat.needs_of_caller()):
            raise TypeError(
                "A Triton kernel was given a quantized weight, whose values do not lie in memory. Leave that layer "
                "plain with a filter_fn, or turn off the fused kernel that reads it."
            )
        return self.codes.data_ptr() if compat.Need.DISTINCT_ADDRESS in needs else 0

    def _note_gradient(self) -> None:
        payload = self._payload
        if not payload.has_had_gradient and (self.requires_grad or isinstance(self, torch.nn.Parameter)):
            payload.is_trainable = self.requires_grad
            if self.is_leaf and self.grad is not None:
                payload.is_trainable, payload.has_had_gradient, payload.is_copy = True, True, False

    def _before_update(self, accumulates: bool, blends: bool) -> bool:
        self._note_gradient()
        payload = self._payload
        if compat.is_traced(payload.packed.codes):
            return False
        if compat.is_within(compat.Need.ROUNDING_NOTICE):
            warn_once(
                f"lowbit rounds {self.format} weights again when an adapter is merged into them, which adds noise and "
                "cannot be undone. Use lowbit.merge_adapter, call lowbit.dequantize_(model) first, or keep it apart."
            )
        elif payload.is_copy and blends:
            payload.widen()
        elif payload.has_had_gradient and accumulates:
            payload.start_training()
        else:
            return accumulates and bool(payload.residual_bits) and not (payload.knows_more or payload.is_average)
        return False

    def _write_first_sum(self, values: Tensor) -> None:
        """A frozen weight's average with itself is still on its levels, and must cost nothing."""
        if values.is_meta or self._are_levels(values, tolerance=1e-5):
            self._write(values, stochastic=False)
        else:
            change = values - self.dequantize(values.dtype)
            self._payload.start_residual()
            self._write(change.add_(self._most_exact()), stochastic=True)

    def _assign(self, values: Tensor) -> None:
        if self._packed is None or compat.is_traced(self.codes):
            self._write(values, stochastic=False)
        else:
            torch.ops.aten.copy_(self.detach(), self._like_self(values.expand(self.shape), self.device))

    def _like_self(self, values: Tensor, device: torch.device | None = None) -> QuantizedWeight:
        """`values`, rounded to nearest, and held as exactly as this weight's are. Levels need no more than codes."""
        own, is_quantized = self._payload, isinstance(values, QuantizedTensor)
        values = (values if values.dtype in FLOAT_DTYPES else values.float()).detach().to(device)
        over = self._packed if not is_quantized and self._were_under_own_scales(values) else None
        weight = self._from_values(values, self._storage, own.noise_key, own.residual_bits, over=over)
        payload = weight._payload
        payload.continue_noise_of(own)
        payload.widened_from = own.widened_from
        may_be_trained = own.residual_bits and values.dtype == torch.float32 and not is_quantized
        if values.is_meta or own.is_average or not (own.knows_more or may_be_trained):
            if own.unrounded is not None:
                payload.keep_unrounded(own.unrounded.dtype)
            return weight
        exact = values._most_exact() if isinstance(values, QuantizedTensor) else values
        if _holds(payload.packed, exact):
            return weight
        if own.residual_bits and not is_quantized:
            fine = with_residual(payload.packed.map(Tensor.clone), own.residual_bits)
            convert(fine, exact)
            # A trained weight's exact values, as plain checkpoints and broadcasts have them, bring its residual back.
            if _holds(fine, exact) or (own.with_residual and not own.is_full_width):
                payload.packed, payload.with_residual = without_residual(fine), fine
                return weight
        if own.is_full_width:
            payload.with_residual = None
            payload.keep_unrounded(exact.dtype)
            compat.copy_across(payload.unrounded_in(payload.whole).view(exact.shape), exact)
        return weight

    def _were_under_own_scales(self, values: Tensor) -> bool:
        """Whether most are levels of this weight's scales, as an earlier or a later state of it has in a plain file."""
        if not self._encoding.codec.keeps_scales or not self._packed or values.shape != self.shape:
            return False
        if values.is_meta or self.is_meta or not self._packed.scales.any():
            return False
        fine = self._packed.map(lambda buffer: buffer.to(values.device, copy=True))
        fine = with_residual(fine, self.residual_bits) if self.residual_bits else fine
        convert(fine, values)
        is_served = decode(without_residual(fine), values.dtype).view(values.shape) == values
        is_exact = decode(fine, torch.float32).view(values.shape) == values
        return bool(2 * ((is_served | is_exact) & (values != 0)).sum() > values.count_nonzero())

    def _rounded(self, values: Tensor) -> Packed:
        packed = Packed.zeros(self._encoding, Layout.of(values.shape), values.device)
        if self._encoding.codec.keeps_scales and self._packed:
            packed.copy_(self._packed)
        convert(packed, values)
        return packed

    def _are_levels(self, values: Tensor, tolerance: float = _LAST_BIT) -> bool:
        """Under its own scales if it is a part of a weight, and otherwise under any."""
        if self._packed is None:
            return torch.allclose(values, self.dequantize(values.dtype), rtol=tolerance, atol=0)
        return _holds(self._rounded(values), values, tolerance)

    def _replacement(self, values: Tensor) -> QuantizedWeight:
        check_weight(values, "The new data")
        if values.shape == self.shape and values.device == self.device and self._packed is not None:  # an update
            updated = cast(QuantizedWeight, self.detach().to(values.dtype, copy=True))
            updated._payload.take_place_of(self._payload)
            return cast(QuantizedWeight, updated.copy_(values.detach()))
        return self._like_self(values)


def _holds(packed: Packed, values: Tensor, tolerance: float = _LAST_BIT) -> bool:
    """Whether it decodes to these values."""
    return torch.allclose(decode(packed, values.dtype).view(values.shape), values, rtol=tolerance, atol=0)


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
        format: "int12", "int8", "fp8", "mxfp8", "int4", "mxfp4", "nvfp4", "nf4", "fp4" or "bnb-fp4".
        block_size: How many values share a scale: a power of two from 16 to 4096. int4, int8 and fp8 also take
            "row", "tensor", or a tile such as (128, 128).
        zero_point: Give int4 or int8 a zero point beside each scale.
        residual_bits: 0, 4 or 8 more bits for each value, from its first update on. None makes 12 in all.
        seed: Selects the noise with which later updates are rounded.

    Example:
        >>> lowbit.quantize(torch.randn(8, 128), "nf4").stored_bytes
        576
    """
    chosen = WeightFormat(format, block_size, zero_point)
    residual_bits = residual_bits_for(chosen.codec, residual_bits)
    storage = checked_storage(chosen, tensor, "The tensor")
    return QuantizedWeight._from_values(tensor.detach(), storage, noise_key(seed), residual_bits)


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
    values = weight._most_exact().to(weight.dtype) if exact and isinstance(weight, QuantizedTensor) else plain(weight)
    strides = plain_strides(weight)
    if strides is None or values is weight:
        return values
    order = sorted(range(weight.dim()), key=lambda dim: -strides[dim])
    return torch.empty_permuted(weight.shape, order, dtype=weight.dtype, device=weight.device).copy_(values)
