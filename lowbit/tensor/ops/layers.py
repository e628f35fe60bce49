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


def embedding(op: compat.Op, table: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """Decodes only the rows that are looked up."""
    packed = table._packed if isinstance(table, QuantizedTensor) else None
    if packed is None or packed.layout != table.shape or compat.is_traced(packed.codes):
        return on_decoded_values(op, table, indices, *options)
    buffers = (part.index_select(0, indices.flatten()) for part in packed.buffers)
    rows = Packed(packed.encoding, packed.layout._replace(rows=indices.numel()), *buffers)
    return decode(rows, table.dtype).view(*indices.shape, table.shape[1])


def convolve(op: compat.Op, *args: Any, **kwargs: Any) -> Any:
    """A convolution chooses its kernel, and its output's memory format, by its weight's."""
    return op(*compat.map_tensors(plain_as_before, args), **kwargs)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.embedding.default: embedding,
    aten.convolution.default: convolve,
    aten.convolution_backward.default: convolve,
}
