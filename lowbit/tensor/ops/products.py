"""Matrix products with a quantized weight. The shapes alone choose among three ways.

A few rows are multiplied by the codes themselves. Otherwise the weight is decoded for the vendor's product: whole, or a
slab at a time if it is as large as a language model's head.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.chunks import product_slab_size, slabs_of
from lowbit.kernels.library import few_rows
from lowbit.tensor.ops.layers import has_own_rows, note_layer, on_served_values, served, served_rows
from lowbit.tensor.quantized import QuantizedTensor, plain
from lowbit.tensor.transposed import in_stored_order
from lowbit.tensor.weight import QuantizedWeight

aten = torch.ops.aten


def multiply(op: compat.Op, *operands: Tensor, **options: Any) -> Tensor:
    """`mm` and `addmm`."""
    *bias, left, right = operands
    is_linear = left.dim() == right.dim() == 2 and not options and all(x.shape == right.shape[1:] for x in bias)
    if is_linear and (result := _on_codes(left, right, *bias)) is not None:
        return result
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


def multiply_each(op: compat.Op, left: Tensor, right: Tensor) -> Tensor:
    """`bmm`, as with the experts that `weight[expert_ids]` has chosen. The weights may be on either side."""
    is_on_left = isinstance(left, QuantizedTensor)
    inputs, weights = (right.mT, left.mT) if is_on_left else (left, right)
    if inputs.dim() == weights.dim() == 3 and len(inputs) == len(weights) and inputs.shape[1] <= few_rows.MOST_ROWS:
        ends = torch.arange(1, len(inputs) + 1, dtype=torch.int32, device=inputs.device) * inputs.shape[1]
        if (result := _on_codes(inputs.flatten(0, 1), weights, ends=ends)) is not None:
            result = result.unflatten(0, inputs.shape[:2])
            return (result.mT if is_on_left else result).clone(memory_format=torch.contiguous_format)
    return on_served_values(op, left, right)


def multiply_groups(op: compat.Op, tokens: Tensor, experts: Tensor, ends: Tensor | None = None, *rest: Any) -> Tensor:
    """Expert i multiplies the tokens from `ends[i - 1]` up to `ends[i]`. One that has none is not decoded."""
    if ends is None or any(each is not None for each in rest) or (tokens.dim(), experts.dim()) != (2, 3):
        return on_served_values(op, tokens, experts, ends, *rest)
    is_sound = ends.dtype == torch.int32 and ends.shape == experts.shape[:1]
    if is_sound and (result := _on_codes(tokens, experts, ends=ends)) is not None:
        return result
    is_transposed = not experts.is_contiguous()
    stored = experts.transpose(1, 2) if is_transposed else experts
    is_used = ends.diff(prepend=ends.new_zeros(1)) > 0
    # Counting them on an accelerator would wait for it. There are never more than there are tokens.
    count = int(is_used.sum()) if ends.is_cpu else min(len(tokens), len(experts))
    if count in (0, len(experts)) or not has_own_rows(stored):
        return on_served_values(op, tokens, experts, ends)
    chosen = is_used.int().topk(count).indices.sort().values
    decoded = served(served_rows(stored, chosen))
    return on_served_values(op, tokens, decoded.transpose(1, 2) if is_transposed else decoded, ends[chosen])


def _on_codes(inputs: Tensor, weight: Any, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor | None:
    """`inputs @ weight + bias`, if there are few inputs and the weight's blocks run along the sum."""
    if not isinstance(weight, QuantizedWeight) or weight.numel() < few_rows.FEWEST_ELEMENTS:
        return None
    stored, (*stack, columns, rows) = in_stored_order(weight), weight.shape
    if stored.stride() != (*[rows * columns] * len(stack), 1, columns) or stored._encoding.transposed:
        return None
    is_alike = inputs.dtype == weight.dtype and (bias is None or bias.dtype == weight.dtype)
    if not (is_alike and inputs.layout == torch.strided and inputs.shape[1] == columns and stored._window.fills_region):
        return None
    note_layer(inputs, weight)
    return few_rows.multiply(inputs, stored._served_blocks(), (math.prod(stack), rows, columns), bias, ends)


def _needs_slabs(left: Tensor, right: Tensor) -> bool:
    return (
        isinstance(right, QuantizedTensor)
        and not compat.is_traced(right.codes)
        and right.numel() > product_slab_size(right.device)
        and not isinstance(left, QuantizedTensor)
        and (left.layout, left.dtype, left.dim(), right.dim()) == (torch.strided, right.dtype, 2, 2)
        and left.shape[1] == len(right)
    )


def _multiply_in_slabs(
    result: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    note_layer(left, right)
    size, right = product_slab_size(right.device), in_stored_order(right)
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
    aten.bmm.default: multiply_each,
}
if hasattr(aten, "_grouped_mm"):  # from PyTorch 2.8
    HANDLERS[aten._grouped_mm.default] = multiply_groups
