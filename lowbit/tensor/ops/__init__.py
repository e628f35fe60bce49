"""The aten operators of quantized tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowbit import compat
from lowbit.tensor.gradient import QuantizedGradient
from lowbit.tensor.ops import (
    arithmetic,
    collectives,
    copies,
    eight_bit,
    fallback,
    layers,
    on_gradients,
    products,
    views,
)
from lowbit.tensor.quantized import QuantizedTensor

_HANDLERS = arithmetic.HANDLERS | collectives.HANDLERS | copies.HANDLERS | layers.HANDLERS
_HANDLERS |= eight_bit.HANDLERS | products.HANDLERS | views.HANDLERS


@functools.cache
def handler_for(op: compat.Op) -> Callable[..., Any]:
    if op in _HANDLERS:
        return _HANDLERS[op]
    if op.namespace == "c10d":
        return collectives.communicate
    if compat.is_composite(op):
        return type(op).decompose
    if compat.is_view(op):
        return views.view
    if torch.Tag.inplace_view in op.tags:
        return views.refuse_reshaping_in_place
    if layers.is_layer(op):
        return layers.on_served_values
    if compat.may_write(op):
        return fallback.on_decoded_values
    return arithmetic.elementwise if fallback.name_of(op) in arithmetic.ELEMENTWISE else fallback.read_only


QuantizedTensor._handler_for = handler_for
QuantizedGradient._handler_for = on_gradients.handler_for
