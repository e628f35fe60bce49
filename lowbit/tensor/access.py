"""What the layers above may do with the inside of a quantized tensor. Each takes this rank's shard, not a DTensor."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region
from lowbit.kernels.job import Operand
from lowbit.kernels.packed import Packed
from lowbit.tensor.gradient import QuantizedGradient
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.weight import QuantizedWeight, plain_strides

Quantized = TypeVar("Quantized", bound=QuantizedTensor)

CONTENT_ATTRIBUTES = ("_payload", "_window", "_packed")  # those that are lowbit's, not the user's

# The blocks of a quantized tensor, or None if it is a view that shares them with other elements or reorders them.
blocks_of: Callable[[Any], Packed | None] = operator.attrgetter("_packed")


def operand_of(tensor: Tensor) -> Operand:
    """A plain tensor, a whole quantized one, or the start of one, as kernels take it."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    # After the last element of an FSDP2 shard there is only padding, which may share its block.
    return tensor._packed or tensor._payload.packed.region(Region(0, 0, Layout.of(tensor.shape)))


def gradient_operand(gradient: Tensor) -> Operand:
    """A gradient as kernels take it. A view into another quantized tensor is read through copies."""
    return (isinstance(gradient, QuantizedTensor) and gradient._packed) or gradient


def encoding_of(tensor: Any) -> Encoding | None:
    return tensor._encoding if isinstance(tensor, QuantizedTensor) else None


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


def assign(tensor: QuantizedTensor, values: Tensor) -> None:
    """Round plain values to nearest, where `copy_` may round stochastically."""
    tensor._write(values, stochastic=False)


def new_weight(values: Tensor, encoding: Encoding, noise_key: int, preserve_init: bool) -> QuantizedWeight:
    """Round to nearest, and remember the memory format for `plain_as_before`."""
    weight = QuantizedWeight._from_values(values.detach(), encoding, noise_key, preserve_init)
    weight._payload.plain_strides = plain_strides(values)
    return weight


def new_gradient(values: Tensor, encoding: Encoding, noise_key: int) -> QuantizedGradient:
    """Round stochastically."""
    return QuantizedGradient._from_values(values, encoding, noise_key)


def in_format_of(weight: QuantizedWeight, values: Tensor) -> QuantizedWeight:
    """`values`, rounded to nearest, continuing the weight's stream of noise."""
    return weight._like_self(values)


def initial_values(tensor: Tensor) -> Tensor | None:
    """The flat buffer of unrounded values that `preserve_init` keeps, if there is one."""
    return tensor._payload.initial if isinstance(tensor, QuantizedTensor) else None


def drop_initial_values(tensor: Tensor) -> None:
    if isinstance(tensor, QuantizedTensor):
        tensor._payload.initial = None


def set_master(tensor: Tensor, master: Tensor | None) -> None:
    """Tell a weight that an optimizer trains it, and which FP32 master it has. The master is not kept alive."""
    if isinstance(tensor, QuantizedTensor):
        tensor._payload.master = None if master is None else weakref.ref(master)
        tensor._payload.is_shadow = False


def most_exact(tensor: QuantizedTensor, device: torch.device | None = None) -> Tensor:
    """A plain copy of the unrounded initial values while they are kept, and otherwise of the values in FP32."""
    return tensor._most_exact(device)
