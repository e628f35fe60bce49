"""Arithmetic that can do better than the fallback, which serves `lerp_`, `add_`, `addcmul_` and `addcdiv_`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import AVERAGE_CODEC
from lowbit.formats.codec import Encoding
from lowbit.formats.schemes import Storage
from lowbit.tensor.ops.fallback import (
    is_tracked,
    name_of,
    note_copies,
    on_decoded_values,
    one_at_a_time,
    read_only,
    widened,
)
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.weight import QuantizedWeight

aten = torch.ops.aten

_DIFFERENCES = {"sub", "lerp"}
ELEMENTWISE = {*_DIFFERENCES, "add", "mul", "div", "addcmul", "addcdiv", "where", "clamp", "clamp_min", "clamp_max"}


def multiply_in_place(op: compat.Op, tensor: Tensor, factor: Tensor | float) -> Tensor:
    """Decay by a scalar acts on the scales alone, so weight and momentum decay need no rounding."""
    packed = tensor._packed if isinstance(tensor, QuantizedTensor) and not tensor._payload.is_full_width else None
    if isinstance(factor, Tensor) and factor.dim() == 0 and factor.is_cpu:
        factor, op = factor.item(), aten.mul_.Scalar
    is_decay = isinstance(factor, int | float) and 0 < factor <= 1
    if packed and packed.encoding.codec.proportional_to_scales and is_decay:
        packed.scales.mul_(factor)
        return tensor
    return on_decoded_values(op, tensor, factor)


def multiply_each_in_place(op: compat.Op, tensors: list[Tensor], factors: Any) -> None:
    """The same for optimizers with `foreach=True`."""
    for index, tensor in enumerate(tensors):
        tensor.mul_(factors[index] if isinstance(factors, list | tuple) else factors)
    compat.bump_versions(list(tensors))


def elementwise(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    """The result is plain. It comes from the exact values where no layer can be asking.

    That is so outside autograd, for `weight.data` and `weight.detach()`, and for the difference between a weight and
    another tensor of its shape, as in `slow += (weight - slow) / 2`.
    """
    if isinstance(args[0], list | tuple):
        return [_exactly(op, *own)[0] for own in one_at_a_time(op, args, kwargs)]
    return _exactly(op, args, kwargs)


def _exactly(op: compat.Op, args: Any, kwargs: Any) -> Any:
    tensors, name = compat.tensors_in((args, kwargs)), name_of(op)
    floats = [each for each in tensors if each.is_floating_point() and each.dim()]
    weights = [each for each in floats if isinstance(each, QuantizedWeight) and not compat.is_traced(each.codes)]
    is_difference = name in _DIFFERENCES and len(floats) > 1 and floats[0].shape == floats[1].shape
    if is_difference:
        note_copies(floats)
    are_detached = not any(each.requires_grad or isinstance(each, torch.nn.Parameter) for each in weights)
    # The first step of an average is often `decay * copy`.
    is_decay = name == "mul" and len(floats) == 1
    averages = [each for each in weights if each._payload.is_average or (is_decay and each._payload.is_copy)]
    has_more = bool(averages) or any(each._payload.knows_more for each in weights)
    is_exact = has_more and (is_difference or are_detached or bool(averages)) and not is_tracked(tensors)
    if not is_exact and not (name == "lerp" and floats):  # optimizers compute a new moment with it, and store it later
        return read_only(op, *args, **kwargs)
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in floats))

    def read(tensor: Tensor) -> Tensor:
        return widened(tensor if is_exact or not isinstance(tensor, QuantizedTensor) else _shown(tensor))

    def narrow(result: Tensor) -> Tensor:
        if is_exact and averages and dtype.itemsize == 2:  # 16 bits would round an average's step away
            storage = Storage(Encoding(AVERAGE_CODEC, averages[0]._encoding.block_size))
            return QuantizedWeight._from_values(result, storage, 0, 0).to(dtype)
        return result.to(dtype)

    args, kwargs = compat.map_tensors(read, (args, kwargs))
    return compat.map_tensors(narrow, op(*args, **kwargs))


def _shown(tensor: QuantizedTensor) -> Tensor:
    return tensor.dequantize(torch.promote_types(tensor.dtype, torch.float32))


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.mul_.Tensor: multiply_in_place,
    aten.mul_.Scalar: multiply_in_place,
    aten._foreach_mul_.Scalar: multiply_each_in_place,
    aten._foreach_mul_.ScalarList: multiply_each_in_place,
    aten._foreach_mul_.Tensor: multiply_each_in_place,
}
