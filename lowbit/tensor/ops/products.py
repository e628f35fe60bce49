"""Matrix products with a very large weight, such as a language model's head, which is decoded a slab at a time.

A chunked loss multiplies by the head once for each chunk. A whole decoded copy would be larger than a chunk's logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.chunks import chunk_size, slabs_of
from lowbit.tensor.ops.layers import note_layer, on_served_values, served
from lowbit.tensor.quantized import QuantizedTensor, plain
from lowbit.tensor.transposed import in_stored_order

aten = torch.ops.aten

_SLABS_PER_PRODUCT = 4  # a product needs more elements than elementwise work does to run at full speed


def multiply(op: compat.Op, *operands: Tensor, **options: Any) -> Tensor:
    """`mm` and `addmm`."""
    *bias, left, right = operands
    if not _needs_slabs(left, right):
        return on_served_values(op, *operands, **options)
    return _multiply_in_slabs(left.new_empty(len(left), right.shape[1]), left, right, *bias, **options)


def multiply_into(op: compat.Op, *operands: Tensor, **options: Any) -> Tensor:
    """`addmm_`, and the forms with `out=`."""
    *bias, left, right = operands
    result = options.get("out", operands[0])
    is_ready = not isinstance(result, QuantizedTensor) and result.dtype == left.dtype
    if not (is_ready and _needs_slabs(left, right) and result.shape == (len(left), right.shape[1])):
        return on_served_values(op, *operands, **options)
    options.pop("out", None)
    return _multiply_in_slabs(result, left, right, *bias, **options)


def _needs_slabs(left: Tensor, right: Tensor) -> bool:
    return (
        isinstance(right, QuantizedTensor)
        and not compat.is_traced(right.codes)
        and right.numel() > _SLABS_PER_PRODUCT * chunk_size(right.device)
        and not isinstance(left, QuantizedTensor)
        and (left.layout, left.dtype, left.dim(), right.dim()) == (torch.strided, right.dtype, 2, 2)
        and left.shape[1] == len(right)
    )


def _multiply_in_slabs(
    result: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    note_layer(left, right)
    size, right = _SLABS_PER_PRODUCT * chunk_size(right.device), in_stored_order(right)
    bias = None if bias is None else plain(bias).expand_as(result)
    if right.stride(0) < right.stride(1):  # transposed, as in a forward pass: each slab gives some of the columns
        for part in slabs_of(right.t(), size):
            decoded = served(right[:, part])
            result[:, part] = (
                left @ decoded if bias is None else bias[:, part].addmm(left, decoded, beta=beta, alpha=alpha)
            )
        return result
    total = torch.zeros_like(result, dtype=torch.promote_types(result.dtype, torch.float32))
    for part in slabs_of(right, size):
        total.add_(left[:, part] @ served(right[part]), alpha=alpha)
    return result.copy_(total.add_(bias, alpha=beta) if bias is not None and beta else total)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.mm.default: multiply,
    aten.addmm.default: multiply,
    aten.mm.out: multiply_into,
    aten.addmm.out: multiply_into,
    aten.addmm_.default: multiply_into,
}
