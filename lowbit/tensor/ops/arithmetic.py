"""Arithmetic that can do better than the fallback, which serves `lerp_`, `add_`, `addcmul_` and `addcdiv_`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.masters import master_part
from lowbit.tensor.ops.fallback import on_decoded_values, widened
from lowbit.tensor.quantized import QuantizedTensor

aten = torch.ops.aten


def multiply_in_place(op: compat.Op, tensor: Tensor, factor: Tensor | float) -> Tensor:
    """Decay by a scalar acts on the scales alone, so weight and momentum decay need no rounding."""
    packed = tensor._packed if isinstance(tensor, QuantizedTensor) and tensor._payload.initial is None else None
    if isinstance(factor, Tensor) and factor.dim() == 0 and factor.is_cpu:
        factor, op = factor.item(), aten.mul_.Scalar
    is_decay = isinstance(factor, int | float) and 0 < factor <= 1
    if packed and packed.encoding.codec.proportional_to_scales and is_decay and not master_part(tensor):
        packed.scales.mul_(factor)
        return tensor
    return on_decoded_values(op, tensor, factor)


def multiply_each_in_place(op: compat.Op, tensors: list[Tensor], factors: Any) -> None:
    """The same for optimizers with `foreach=True`."""
    for index, tensor in enumerate(tensors):
        tensor.mul_(factors[index] if isinstance(factors, list | tuple) else factors)
    compat.bump_versions(list(tensors))


def lerp(op: compat.Op, start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """Needed by optimizers that compute a new moment before they store it. The result is plain."""
    result = op(*compat.map_tensors(widened, (start, end, weight)))
    return result.to(torch.promote_types(start.dtype, end.dtype))


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.mul_.Tensor: multiply_in_place,
    aten.mul_.Scalar: multiply_in_place,
    aten._foreach_mul_.Scalar: multiply_each_in_place,
    aten._foreach_mul_.ScalarList: multiply_each_in_place,
    aten._foreach_mul_.Tensor: multiply_each_in_place,
    aten.lerp.Scalar: lerp,
    aten.lerp.Tensor: lerp,
}
