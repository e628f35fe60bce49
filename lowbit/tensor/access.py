"""What the layers above may do with the inside of a quantized tensor. Each takes this rank's shard, not a DTensor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import RESIDUAL_CODECS
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region
from lowbit.formats.schemes import Storage
from lowbit.kernels.job import Noise, Operand
from lowbit.kernels.packed import Packed
from lowbit.tensor.gradient import QuantizedGradient
from lowbit.tensor.ops import copies
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.weight import QuantizedWeight, plain_strides

Quantized = TypeVar("Quantized", bound=QuantizedTensor)

CONTENT_ATTRIBUTES = ("_payload", "_window", "_attached")  # those that are lowbit's, not the user's

# The blocks of a quantized tensor, or None if it is a view that shares them with other elements or reorders them.
blocks_of: Callable[[Any], Packed | None] = operator.attrgetter("_packed")


def operand_of(tensor: Tensor) -> Operand:
    """A plain tensor, a whole quantized one, or the start of one, as kernels take it. A residual is part of it."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    payload, blocks = tensor._payload, tensor._packed
    if blocks is payload.packed:
        return payload.with_residual or blocks
    # After the last element of an FSDP2 shard there is only padding, which may share its block.
    region = tensor._window.region if blocks else Region(0, 0, Layout.of(tensor.shape))
    return payload.exact.region(region) if tensor.numel() or not blocks else blocks


def gradient_operand(gradient: Tensor) -> Operand:
    """A gradient as kernels take it. A view into another quantized tensor is read through copies."""
    return (isinstance(gradient, QuantizedTensor) and gradient._packed) or gradient


def encoding_of(tensor: Any) -> Encoding | None:
    return tensor._encoding if isinstance(tensor, QuantizedTensor) else None


def encodings_of(weight: QuantizedTensor) -> tuple[Encoding, Encoding]:
    """The one that layers see, and the one that holds its updates once it is trained without a master."""
    served, bits = weight._encoding, weight._payload.residual_bits
    return served, served._replace(codec=RESIDUAL_CODECS.get((served.codec, bits), served.codec))


def storage_of(tensor: Any) -> Storage:
    return tensor._storage


def share_scales(tensor: Tensor) -> None:
    """After a kernel has updated a weight."""
    if isinstance(tensor, QuantizedTensor):
        tensor._payload.share_scales(is_update=True)


def stored_blocks(tensor: QuantizedTensor) -> Packed:
    """All of them, even if this is a view."""
    return tensor._payload.packed


def has_memory(tensor: Tensor) -> bool:
    """`compat.has_memory`, for a quantized tensor too."""
    return all(
        map(compat.has_memory, stored_blocks(tensor).buffers if isinstance(tensor, QuantizedTensor) else [tensor])
    )


def zeros(cls: type[Quantized], encoding: Encoding, shape: Sequence[int], device: torch.device | str) -> Quantized:
    """It appears as FP32."""
    return cls._zeros(encoding, shape, torch.float32, device)


def zeros_like(model: Quantized, shape: Sequence[int]) -> Quantized:
    """It appears as FP32."""
    new = zeros(type(model), model._encoding, shape, model.device)
    new._payload.residual_bits, new._payload.grid = model._payload.residual_bits, model._payload.grid
    return new


def with_buffers(tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    """The same state, in the memory that `copy` gives each of its buffers."""
    return copies.with_buffers(tensor, copy) if isinstance(tensor, QuantizedTensor) else copy(tensor)


def copy_of_rows(tensor: Tensor, start: int, count: int, device: torch.device | str) -> Tensor:
    """Up to `count` rows, in the bits that FSDP2 would give a shard of this tensor."""
    rows = tensor[start : start + count]
    if not isinstance(tensor, QuantizedTensor):
        return rows.to(device, copy=True, memory_format=torch.contiguous_format)
    shard = copies.zeros_in_format_of(tensor, rows.shape, tensor.dtype, device)
    return shard.copy_(rows) if len(rows) else shard


def appearing_as(tensor: Quantized, dtype: torch.dtype) -> Quantized:
    """An alias, where `to` would make a copy."""
    return type(tensor)(tensor._payload, tensor.shape, dtype, tensor.stride(), int(tensor.storage_offset()))


def assign(tensor: QuantizedTensor, values: Tensor) -> None:
    """Round plain values to nearest, where `copy_` may take them for an update."""
    tensor._assign(values)


def new_weight(
    values: Tensor, storage: Storage, noise_key: int, residual_bits: int, preserve_init: bool
) -> QuantizedWeight:
    """Round to nearest, and remember the memory format for `plain_as_before`."""
    weight = QuantizedWeight._from_values(values.detach(), storage, noise_key, residual_bits, preserve_init)
    weight._payload.plain_strides = plain_strides(values)
    return weight


def new_gradient(values: Tensor, encoding: Encoding, noise_key: int) -> QuantizedGradient:
    """Round stochastically."""
    return QuantizedGradient._from_values(values, encoding, noise_key)


def in_format_of(weight: QuantizedWeight, values: Tensor) -> QuantizedWeight:
    """`values`, rounded to nearest, continuing the weight's stream of noise."""
    return weight._like_self(values)


def unrounded_values(tensor: Tensor) -> Tensor | None:
    """The flat buffer of them, as `preserve_init` keeps it, if there is one."""
    return tensor._payload.unrounded if isinstance(tensor, QuantizedTensor) else None


def has_residual(tensor: Tensor) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._payload.with_residual is not None


def is_full_width(tensor: Tensor) -> bool:
    """Whether a quantized weight has unrounded values or a master."""
    return isinstance(tensor, QuantizedTensor) and tensor._payload.is_full_width


def takes_as_it_is(weight: QuantizedWeight, value: Tensor) -> bool:
    """Whether `value` is in the weight's format, or is an average and the weight a copy that may become one."""
    if not isinstance(value, QuantizedWeight):
        return False
    return value._storage == weight._storage or (value._payload.is_average and weight._payload.is_copy)


def start_residual(weight: QuantizedTensor, noise: Noise | None = None) -> None:
    weight._payload.start_residual(noise)


def start_training(weight: QuantizedTensor, noise: Noise, is_captured: bool) -> None:
    """An optimizer without masters is about to update the weight."""
    weight._payload.unlink()
    weight._payload.start_training(noise)
    weight._payload.is_captured |= is_captured


def move_into_master(weight: QuantizedTensor, master: Tensor) -> None:
    """Bring the master up to date with the weight, and link the two."""
    weight._payload.move_into(master)


def link_master(weight: QuantizedTensor, master: Tensor) -> None:
    """The master replaces the weight's residual, and arithmetic on the weight updates it. It is not kept alive."""
    weight._payload.link(master)


def unlink_master(weight: QuantizedTensor) -> None:
    """The weight keeps the master's values until its next update."""
    weight._payload.unlink()


def most_exact(tensor: QuantizedTensor, device: torch.device | None = None) -> Tensor:
    """A plain copy of the exact values, in FP32 or in the dtype of the unrounded ones."""
    return tensor._most_exact(device)
