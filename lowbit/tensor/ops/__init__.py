"""The aten operators of quantized tensors."""

from typing import Any

import torch

from lowbit import compat
from lowbit.tensor.ops import arithmetic, collectives, copies, fallback, layers, views
from lowbit.tensor.quantized import QuantizedTensor

_HANDLERS = arithmetic.HANDLERS | collectives.HANDLERS | copies.HANDLERS | layers.HANDLERS


def dispatch(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    if op in _HANDLERS:
        return _HANDLERS[op](op, *args, **kwargs)
    if op.namespace == "c10d":
        return collectives.communicate(op, *args, **kwargs)
    if compat.is_composite(op):
        return op.decompose(*args, **kwargs)
    if compat.is_view(op):
        return views.view(op, *args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return views.refuse_reshaping_in_place(op, *args, **kwargs)
    return fallback.on_decoded_values(op, *args, **kwargs)


QuantizedTensor._dispatch = dispatch
