"""Layers that need only some of a weight. The rest decode it in the fallback, once forward and once backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.convert import decode
from lowbit.kernels.packed import Packed
from lowbit.tensor.ops.fallback import on_decoded_values
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.weight import plain_as_before

aten = torch.ops.aten


def _has_own_rows(weight: Tensor) -> bool:
    """Whether each index of dimension 0 has blocks of its own, so that it can be decoded alone."""
    packed = weight._packed if isinstance(weight, QuantizedTensor) else None
    return packed is not None and packed.layout.rows == len(weight) > 1 and not compat.is_traced(packed.codes)


def _rows(weight: Any, indices: Tensor) -> Tensor:
    if weight._payload.may_have_parted:
        weight._payload.share_scales()
    packed = weight._packed
    buffers = (part.index_select(0, indices.flatten()) for part in packed.buffers)
    rows = Packed(packed.encoding, packed.layout._replace(rows=indices.numel()), *buffers)
    return decode(rows, weight.dtype).view(*indices.shape, *weight.shape[1:])


def embedding(op: compat.Op, table: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """Decodes only the rows that are looked up."""
    if table.dim() == 2 and _has_own_rows(table):
        return _rows(table, indices)
    return on_decoded_values(op, table, indices, *options)


def index(op: compat.Op, weight: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Fused experts are chosen as `weight[expert_ids]`. Only those are decoded."""
    chosen = indices[0] if len(indices) == 1 else None
    if chosen is None or chosen.dtype not in (torch.int32, torch.int64) or not (weight.dim() and _has_own_rows(weight)):
        return on_decoded_values(op, weight, indices)
    return _rows(weight, torch.where(chosen < 0, chosen + len(weight), chosen).to(weight.device))


def index_select(op: compat.Op, weight: Tensor, dim: int, chosen: Tensor) -> Tensor:
    if dim == 0 and chosen.dim() == 1 and weight.dim() and _has_own_rows(weight):
        return _rows(weight, chosen)
    return on_decoded_values(op, weight, dim, chosen)


def grouped_product(op: compat.Op, tokens: Tensor, experts: Tensor, ends: Tensor | None = None, *rest: Any) -> Tensor:
    """Expert i multiplies the tokens from `ends[i - 1]` up to `ends[i]`. One that has none is not decoded."""
    is_transposed = experts.dim() == 3 and not experts.is_contiguous()
    stored = experts.transpose(1, 2) if is_transposed else experts
    has_bias = bool(rest) and rest[0] is not None
    if ends is None or has_bias or (tokens.dim(), experts.dim()) != (2, 3) or not _has_own_rows(stored):
        return on_decoded_values(op, tokens, experts, ends, *rest)
    is_used = ends.diff(prepend=ends.new_zeros(1)) > 0
    # Counting them on an accelerator would wait for it. There are never more than there are tokens.
    count = int(is_used.sum()) if ends.is_cpu else min(len(tokens), len(experts))
    if count in (0, len(experts)):
        return on_decoded_values(op, tokens, experts, ends, *rest)
    chosen = is_used.int().topk(count).indices.sort().values
    decoded = _rows(stored, chosen)
    return on_decoded_values(op, tokens, decoded.transpose(1, 2) if is_transposed else decoded, ends[chosen], *rest)


def convolve(op: compat.Op, *args: Any, **kwargs: Any) -> Any:
    """A convolution chooses its kernel, and its output's memory format, by its weight's."""
    return op(*compat.map_tensors(plain_as_before, args), **kwargs)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.embedding.default: embedding,
    aten.index.Tensor: index,
    aten.index_select.default: index_select,
    aten.convolution.default: convolve,
    aten.convolution_backward.default: convolve,
}
if hasattr(aten, "_grouped_mm"):  # from PyTorch 2.8
    HANDLERS[aten._grouped_mm.default] = grouped_product
