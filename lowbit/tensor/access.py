"""What the layers above may do with the inside of a quantized tensor. Each takes this rank's shard, not a DTensor."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import RESIDUAL_CODECS, residual_bits_for
from lowbit.formats.codec import Encoding
from lowbit.formats.dtypes import dtype_name
from lowbit.formats.layout import Layout, Region
from lowbit.formats.schemes import Storage
from lowbit.kernels.job import Noise, Operand
from lowbit.kernels.library.residuals import with_residual
from lowbit.kernels.packed import Packed
from lowbit.tensor import writes
from lowbit.tensor.entry import StateDictEntry
from lowbit.tensor.gradient import QuantizedGradient
from lowbit.tensor.ops import copies
from lowbit.tensor.payload import Payload
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.weight import QuantizedWeight, plain_strides

Quantized = TypeVar("Quantized", bound=QuantizedTensor)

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


def encodings_of(weight: QuantizedTensor) -> tuple[Encoding, Encoding]:
    """The one that layers see, and the one that holds its updates once it is trained without a master."""
    served, bits = weight._encoding, weight._payload.residual_bits
    return served, served._replace(codec=RESIDUAL_CODECS.get((served.codec, bits), served.codec))


def format_of(tensor: Tensor) -> str:
    return tensor.format if isinstance(tensor, QuantizedTensor) else dtype_name(tensor.dtype)


def storage_of(tensor: Any) -> Storage:
    return tensor._storage


def share_scales(tensor: Tensor) -> None:
    """After a kernel has updated a weight."""
    if isinstance(tensor, QuantizedTensor):
        tensor._payload.share_scales(is_update=True)


def stored_blocks(tensor: QuantizedTensor) -> Packed:
    """All of them, even if this is a view."""
    return tensor._payload.packed


def replace_blocks(weight: QuantizedTensor, packed: Packed) -> None:
    """Give it these codes and scales, in place. They are its exact value too."""
    weight._payload.copy_from(weight._payload.whole, Payload(packed), weight._payload.whole)
    compat.bump_versions([weight])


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
    return model._zeros_like_self(shape, torch.float32, model.device)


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


def appearing_as(weight: QuantizedWeight, dtype: torch.dtype, cls: Any = QuantizedWeight) -> QuantizedWeight:
    """An alias, where `to` would make a copy."""
    return cls(weight._payload, weight.shape, dtype, weight.stride(), int(weight.storage_offset()))


def as_entry(weight: QuantizedWeight, cls: Any = StateDictEntry) -> QuantizedWeight:
    """For a state dict. It appears as FP32, so that a saver or a collective gets all of the exact value."""
    weight._note_use()
    with torch.inference_mode(weight.is_inference()):
        return appearing_as(weight, torch.promote_types(weight.dtype, torch.float32), cls)


def served_alias(weight: QuantizedWeight, dtype: torch.dtype, cls: Any = QuantizedWeight) -> QuantizedWeight:
    """It shares the codes and scales, and has no residual or master."""
    weight._payload.share_scales()
    payload = Payload(weight._payload.packed, grid=weight._payload.grid)
    return cls(payload, weight.shape, dtype, weight.stride(), int(weight.storage_offset()))


def load(tensor: QuantizedTensor, values: Tensor) -> None:
    """Round plain values to nearest, where `copy_` might take a master to hold them."""
    tensor._load(values)


def round_into(tensor: QuantizedTensor, values: Tensor) -> None:
    """The same, stochastically."""
    tensor._write(values, stochastic=True)


def take_master(weight: QuantizedWeight) -> Tensor:
    """Return its exact values, and leave it only the served ones."""
    values = weight._exact()
    weight._payload.set_master(None)
    return values


def give_master(weight: QuantizedWeight, values: Tensor) -> None:
    """Make these its exact values, and leave the served ones as they are."""
    weight._payload.start_master(values.dtype, values.device)
    weight._payload.write_master(weight._window.region, weight._in_region(values))


def new_weight(
    values: Tensor, storage: Storage, noise_key: int, residual_bits: int, preserve_init: bool
) -> QuantizedWeight:
    """Round to nearest, and remember the memory format for `plain_as_before`."""
    weight = QuantizedWeight._from_values(values.detach(), storage, noise_key, residual_bits, preserve_init)
    weight._payload.plain_strides = plain_strides(values)
    return weight


def weight_over(packed: Packed, shape: Sequence[int], dtype: torch.dtype) -> QuantizedWeight:
    return QuantizedWeight(Payload(packed, residual_bits=residual_bits_for(packed.encoding.codec)), shape, dtype)


def new_gradient(values: Tensor, encoding: Encoding, noise_key: int) -> QuantizedGradient:
    """Round stochastically."""
    return QuantizedGradient._from_values(values, encoding, noise_key)


def in_format_of(weight: QuantizedWeight, values: Tensor, is_trainable: bool = False) -> QuantizedWeight:
    """`values`, rounded to nearest, continuing the weight's stream of noise."""
    return weight._like_self(values, is_trainable)


def master_of(tensor: Tensor) -> Tensor | None:
    """A quantized weight's flat buffer of exact values, if it has one."""
    return tensor._payload.master if isinstance(tensor, QuantizedTensor) else None


def has_residual(tensor: Tensor) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._payload.with_residual is not None


def has_same_format(weight: QuantizedWeight, value: Tensor) -> bool:
    return isinstance(value, QuantizedWeight) and value._storage == weight._storage


def start_residual(weight: QuantizedTensor, noise: Noise | None = None) -> None:
    weight._payload.start_residual(noise)


def start_training(weight: QuantizedTensor, noise: Noise, is_captured: bool) -> None:
    """An optimizer without masters is about to update the weight."""
    weight._payload.cut_to_residual(stochastic=True)
    weight._payload.start_residual(noise)
    weight._payload.has_had_gradient = True
    weight._payload.is_captured |= is_captured


def place_residual(weight: QuantizedTensor, place: Callable[[Tensor], Tensor]) -> None:
    """`place` returns the residual's buffer, or a copy on the host or beside the codes."""
    payload = weight._payload
    if payload.with_residual and (moved := place(held := payload.with_residual.buffers[-1])) is not held:
        payload.with_residual = with_residual(payload.packed, payload.residual_bits, moved)


def share_master(weight: QuantizedTensor, master: Tensor, is_loaded: bool = False) -> None:
    """Make an optimizer's contiguous FP32 tensor the weight's exact value. The weight keeps it afterwards."""
    writes.watch_optimizers()
    weight._payload.share_master(master, is_loaded)


def offer_master(weight: QuantizedTensor, master: Tensor) -> None:
    """The same, once the weight is loaded."""
    weight._payload.offered_master = weakref.ref(master)


def without_shared_master(weight: QuantizedWeight) -> QuantizedWeight:
    """For a file that is saved beside an optimizer's, which has that master. A residual stands in for it."""
    if not weight._payload.shares_master:
        return weight
    payload = dataclasses.replace(weight._payload)
    payload.cut_to_residual(stochastic=False)
    return type(weight)(payload, weight.shape, weight.dtype, weight.stride(), int(weight.storage_offset()))


def has_as_master(weight: Any, master: Tensor | None) -> bool:
    """Whether a quantized weight's master lies in this memory. With None, whether it has none."""
    own = weight._payload.master
    return own is master if own is None or master is None else own.data_ptr() == master.data_ptr()


def is_stepped_with(weight: Any, master: Tensor | None) -> bool:
    """Whether a step can go ahead. It cannot after a load, or after the weight has got another master."""
    return has_as_master(weight, master) and not weight._payload.master_is_new


def exact_values(tensor: QuantizedTensor, device: torch.device | None = None) -> Tensor:
    """A plain copy, in FP32 or in the master's dtype."""
    return tensor._exact(device)
