"""Linear layers whose products run on 8-bit operands.

A product can take a scale for each row of its left side and each column of its right, as both come out of the sum. A
scale that varies along the sum cannot, so it is first multiplied into the other side, which is rounded afterwards.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.kernels.library.row_rounding import CODE_DTYPES
from lowbit.nn import filters
from lowbit.nn.autograd_helpers import product_dtype, refuse_second_derivative
from lowbit.notices import warn_once
from lowbit.tensor import QuantizedWeight

_ops = torch.ops.lowbit


def check_matmul(matmul: object) -> None:
    if matmul not in (None, *CODE_DTYPES):
        raise ValueError(f"Unknown matmul {matmul!r}. Choose 'int8' or 'fp8', or None for the ordinary product.")


def choose_products(
    model: nn.Module,
    weights: Iterable[Tensor],
    matmul: str | None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> dict[nn.Module, str | None]:
    """The product for each module that owns one of `weights`. It warns of those that cannot take `matmul`."""
    chosen = set(weights)
    owners = {name: x for name, x in model.named_modules() if not chosen.isdisjoint(x.parameters(recurse=False))}
    filter_fn = filter_fn or (lambda module, _: not isinstance(module, nn.Embedding | nn.EmbeddingBag))
    with filters.looking_at(model, bits=8):
        wanted = [name for name, module in owners.items() if matmul and filter_fn(module, name)]
    if matmul and not wanted:
        raise ValueError("No layer is left for matmul. Choose some linear layers, or leave matmul out.")
    if others := [name for name in wanted if not _can_take_matmul(owners[name])]:
        warn_once(
            f"lowbit's matmul acts only on plain linear layers, so {len(others)} modules, such as {others[0]!r}, keep "
            "the ordinary product. To accept that, leave them out with matmul_filter_fn."
        )
    taken = set(wanted) - set(others)
    return {module: matmul if name in taken else None for name, module in owners.items()}


def choose_recorded_products(model: nn.Module, by_name: dict[str, str], prefix: str) -> dict[nn.Module, str | None]:
    """The same from a record. The model may have lost or gained a wrapper, whose `prefix` the names start with."""
    by_name = {name.removeprefix(f"{prefix}."): matmul for name, matmul in by_name.items()}
    layers = {name.removeprefix(f"{prefix}."): x for name, x in model.named_modules() if _can_take_matmul(x)}
    return {layers[name]: matmul for name, matmul in by_name.items() if name in layers}


def _can_take_matmul(module: nn.Module) -> bool:
    """Only where lowbit knows what `forward` computes. Attention uses its output layer's weight, and never calls it."""
    cls = _original_class(module)
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    is_known = owner is nn.Linear or filters.is_transposed_linear(owner)
    if not is_known or cls is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return False
    # A hook that has taken hold of `forward` would not see a new class, and a parametrization has swapped in its own.
    return isinstance(module, _EightBitLayer) or not ("forward" in vars(module) or is_parametrized(module))


def set_matmul(module: nn.Module, matmul: str | None) -> None:
    """The layer stays the same object, and an instance of its class."""
    if matmul is not None:
        if not isinstance(module, _EightBitLayer):
            module.__class__ = _with_products(_original_class(module))
        vars(module)["matmul"] = matmul
    elif matmul_of(module):
        del vars(module)["matmul"]
        if "original_class" in vars(type(module)) and "forward" not in vars(module):  # nothing is built on this class
            module.__class__ = _original_class(module)


def matmul_of(module: nn.Module) -> str | None:
    return module.matmul if isinstance(module, _EightBitLayer) else None


class _EightBitLayer(nn.Module):
    matmul: str | None = None
    original_class: type[nn.Module]
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight, is_transposed = self.weight, not isinstance(self, nn.Linear)
        is_dense = input.layout == torch.strided and not input.is_nested
        if self.matmul and isinstance(weight, QuantizedWeight) and is_dense:
            dtype = product_dtype(input, weight)
            fits = input.dim() > 0 and input.shape[-1] == weight.shape[0 if is_transposed else 1]
            if fits and input.numel() and weight.numel() and dtype in FLOAT_DTYPES:
                rows = input.reshape(-1, input.shape[-1]).to(dtype)
                output = EightBitLinear.apply(rows, weight, self.bias, self.matmul, is_transposed)
                return output.view(*input.shape[:-1], output.shape[1])
        return self.original_class.forward(self, input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, matmul={self.matmul!r}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_layer, (self.original_class,), self.__getstate__()


def _original_class(module: nn.Module) -> Any:
    return module.original_class if isinstance(module, _EightBitLayer) else type(module)


@functools.cache
def _with_products(cls: Any) -> type[nn.Module]:
    return type(cls.__name__, (_EightBitLayer, cls), {"original_class": cls})


def _blank_layer(cls: Any) -> nn.Module:
    """Pickles of whole models name this function."""
    return object.__new__(_with_products(cls))


class EightBitLinear(torch.autograd.Function):
    """All three products are in 8 bits. The input is kept for backward in 8 bits too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Any, format: str, is_transposed: bool) -> Tensor:
        trains, (stored, stored_scales) = ctx.needs_input_grad[1], _ops.round_rows(weight, format)
        if trains or not is_transposed:
            codes, scales, by_token = _ops.round_both(rows, None, None, trains, format)
        ctx.save_for_backward(weight, *((by_token.t(), scales) if trains else ()))
        ctx.format, ctx.is_transposed = format, is_transposed
        if is_transposed:
            folded, folded_scales, _ = _ops.round_both(rows, stored_scales, None, False, format)
            output = _times(folded, folded_scales, stored, rows.dtype)
        else:
            output = _ops.multiply(codes, scales, stored, stored_scales, rows.dtype)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("matmul")
        (weight, *kept), needs, format, dtype = ctx.saved_tensors, ctx.needs_input_grad, ctx.format, upstream.dtype
        (inputs, input_scales), tokens = kept or (None, None), len(upstream)
        stored, stored_scales = _ops.round_rows(weight, format) if needs[0] else (None, None)
        folded = None if ctx.is_transposed else stored_scales
        for_rows = for_weight = None
        if needs[0] or needs[1]:
            codes, scales, by_token = _ops.round_both(upstream, folded, input_scales, needs[1], format)
        if needs[0] and ctx.is_transposed:
            for_rows = _ops.multiply(codes, scales[:tokens], stored, stored_scales, dtype)
        elif needs[0]:
            for_rows = _times(codes, scales[:tokens], stored, dtype)
        if needs[1]:
            for_weight = _times(by_token, scales[tokens:].clone(), inputs, dtype)  # the clone is aligned
            for_weight = for_weight.t() if ctx.is_transposed else for_weight
        return for_rows, for_weight, upstream.sum(0) if needs[2] else None, None, None


def _times(left: Tensor, scales: Tensor, right: Any, dtype: torch.dtype) -> Tensor:
    """`left @ right`, where the scales of the rows of `right` have been multiplied into `left`."""
    return _ops.multiply(left, scales, right.t(), scales.new_ones(right.shape[1]), dtype)
