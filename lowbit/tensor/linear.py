"""The short way from `F.linear` to a kernel.

PyTorch would break the call into a transpose and a product, and send each through `__torch_dispatch__`, in forward and
again in backward. That takes longer than a small layer's arithmetic. Unusual calls still go that way, with the same
result.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lowbit import compat
from lowbit.kernels.chunks import product_slab_size
from lowbit.kernels.library import few_rows
from lowbit.kernels.library.conversions import FLOAT_DTYPES, decode
from lowbit.tensor.access import appearing_as
from lowbit.tensor.ops.layers import note_layer
from lowbit.tensor.weight import QuantizedWeight

_PLAIN = (Tensor, torch.nn.Parameter)
_RUN_BACKWARD = (torch.autograd.grad, torch.autograd.backward)


def _torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if len(types) > 1 and (
        others := tuple(each for each in types if each is not Tensor and not issubclass(each, QuantizedWeight))
    ):
        return others[0].__torch_function__(function, others, args, kwargs or {})  # as if a weight had no such method
    if function in _RUN_BACKWARD:  # which may run checkpointed layers again
        return compat.without_own_dispatch(function)(*args, **(kwargs or {}))
    with compat.without_subclass_functions():
        if function is linear and not kwargs and not torch.compiler.is_compiling():
            return _linear(*args)
        return function(*args, **(kwargs or {}))


compat.never_compile_alone(_torch_function)
QuantizedWeight.__torch_function__ = classmethod(_torch_function)


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    is_usual = type(input) in _PLAIN and type(weight) is QuantizedWeight and (bias is None or type(bias) in _PLAIN)
    if not (is_usual and not compat.is_transformed() and _fits(input, weight, bias)):
        return linear(input, weight, bias)
    if dtype := compat.autocast_dtype(input):
        input, bias = input.to(dtype), bias if bias is None else bias.to(dtype)
    elif input.dtype != weight.dtype or (bias is not None and bias.dtype != weight.dtype):
        return linear(input, weight, bias)
    note_layer(input, weight)
    return (_apply if torch.is_grad_enabled() else _product)(input, weight, bias)


def _fits(input: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> bool:
    """Whether the weight is a whole matrix and the others are dense and beside it."""
    packed, shape = weight._payload.packed, weight.shape
    if (
        type(packed.codes) is not Tensor
        or weight._packed is not packed
        or packed.encoding.transposed
        or len(shape) != 2
        or weight._payload.plain_strides
    ):
        return False
    if input.layout != torch.strided or input.is_nested or input.shape[-1:] != shape[1:]:
        return False
    is_alike = input.dtype in FLOAT_DTYPES and weight.dtype in FLOAT_DTYPES and input.device == packed.device
    fits_bias = bias is None or (bias.shape == shape[:1] and bias.dtype in FLOAT_DTYPES)
    return is_alike and fits_bias and packed.layout.numel > 0


def _product(input: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if weight._payload.packed.layout.numel >= few_rows.FEWEST_ELEMENTS and not compat.has_dispatch_mode():
        result = few_rows.multiply(input, weight._served_blocks(), (1, *weight.shape), bias)  # type: ignore[arg-type]
        if result is not None:
            return result
    return linear(input, _factor(weight, input.dtype), bias)


def _factor(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Decoded, unless it is so large that the product decodes it in slabs, or a mode is to see it."""
    packed, shape = weight._served_blocks(), weight.shape
    if packed.layout.numel > product_slab_size(packed.device) or compat.has_dispatch_mode():
        return appearing_as(weight, dtype)
    return decode(packed, dtype, (shape, (shape[1], 1)))


class _Linear(torch.autograd.Function):
    """It holds the weight itself. Checkpointing and offloading have nothing to gain from a saved copy."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        ctx.weight, ctx.version, ctx.shape = weight, compat.version_of(weight), input.shape
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(input)
        output = _product(input, weight, bias)
        return output.detach() if compat.is_a_view(output) else output  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, needs = ctx.weight, ctx.needs_input_grad
        inputs = ctx.saved_tensors  # a checkpoint may run forward again here, and that must take the same way
        with compat.without_subclass_functions():
            rows, columns = weight.shape
            upstream, for_input, for_weight = upstream.reshape(-1, rows), None, None
            if needs[0] and compat.version_of(weight) != ctx.version:
                raise RuntimeError(
                    "A weight that is needed for gradient computation has been modified by an inplace operation. "
                    "Call backward() before the optimizer's step."
                )
            if needs[0]:
                has_graph = torch.is_grad_enabled()  # for a second derivative
                for_input = upstream.mm(weight.to(upstream.dtype) if has_graph else _factor(weight, upstream.dtype))
                for_input = for_input.view(ctx.shape)
            if needs[1]:
                for_weight = upstream.t().mm(inputs[0].reshape(-1, columns))
            return for_input, for_weight, upstream.sum(0) if needs[2] else None


_apply = compat.bare_apply(_Linear)
