"""Arithmetic that can do better than the fallback, which serves `lerp_`, `add_`, `addcmul_` and `addcdiv_`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.entry import ShardEntry, StateDictEntry
from lowbit.tensor.ops.fallback import is_tracked, name_of, on_decoded_values, one_at_a_time, read_only
from lowbit.tensor.quantized import QuantizedTensor, widened
from lowbit.tensor.weight import QuantizedWeight

aten = torch.ops.aten

ELEMENTWISE = {"sub", "lerp", "add", "mul", "div", "addcmul", "addcdiv", "where", "clamp", "clamp_min", "clamp_max"}


def multiply_in_place(op: compat.Op, tensor: Tensor, factor: Tensor | float) -> Tensor:
    """Decay by a scalar acts on the scales alone, so weight and momentum decay need no rounding."""
    packed = tensor._packed if isinstance(tensor, QuantizedTensor) and tensor._payload.master is None else None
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
    """Computed from the exact values in FP32, and rounded once."""
    if isinstance(args[0], list | tuple):
        return [_exactly(op, *own)[0] for own in one_at_a_time(op, args, kwargs)]
    result = _exactly(op, args, kwargs)
    is_average = any(isinstance(each, StateDictEntry) and _has_no_gradient(each) for each in args)
    return compat.MarkedTensor.of(result) if is_average else result  # or `load_state_dict` would round its step away


def _exactly(op: compat.Op, args: Any, kwargs: Any) -> Any:
    tensors = compat.tensors_in((args, kwargs))
    floats = [each for each in tensors if each.is_floating_point() and each.dim()]
    weights = [each for each in floats if isinstance(each, QuantizedWeight) and not compat.is_traced(each.codes)]
    for weight in weights:
        weight._note_use()
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in floats), floats[0].dtype) if floats else None
    # 16 bits would round away the step of `decay * average + (1 - decay) * weight`. So a multiple of a weight that has
    # no gradient stays in FP32, and so does what is computed from one that holds FP32.
    is_multiple = name_of(op) == "mul" and len(floats) == 1
    wide = [
        x
        for x in weights
        if _has_no_gradient(x) and (is_multiple or x._payload.master is not None or x.format == "fp32")
    ]
    is_whole = not is_tracked(tensors) and all(each.shape == floats[0].shape for each in floats)
    is_shard = any(isinstance(each, ShardEntry) and _has_no_gradient(each) for each in weights)
    stays_wide = is_whole and (is_shard or any(each.itemsize == 2 and each.dtype == dtype for each in wide))
    # Optimizers compute a new moment with `lerp`, and store it later.
    if not (stays_wide or any(each._payload.has_exact_value for each in weights) or (name_of(op) == "lerp" and dtype)):
        return read_only(op, *args, **kwargs)
    assert dtype is not None
    args, kwargs = compat.map_tensors(widened, (args, kwargs))
    narrow = (ShardEntry if is_shard else QuantizedWeight)._unrounded if stays_wide else Tensor.to
    return compat.map_tensors(lambda result: narrow(result, dtype), op(*args, **kwargs))


def _has_no_gradient(weight: QuantizedWeight) -> bool:
    own = weight._payload
    return not own.has_had_gradient and (weight._window.region == own.whole or own.is_padded)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.mul_.Tensor: multiply_in_place,
    aten.mul_.Scalar: multiply_in_place,
    aten._foreach_mul_.Scalar: multiply_each_in_place,
    aten._foreach_mul_.ScalarList: multiply_each_in_place,
    aten._foreach_mul_.Tensor: multiply_each_in_place,
}
