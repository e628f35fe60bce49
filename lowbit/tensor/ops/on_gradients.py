"""The operators that autograd, clipping, `GradScaler` and optimizers use on a gradient. None decodes all of it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.gradient_codec import GradientCodec
from lowbit.kernels.chunks import chunk_size, slabs_of
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.kernels.packed import Packed
from lowbit.tensor.gradient import QuantizedGradient
from lowbit.tensor.ops.fallback import on_decoded_values, one_at_a_time, read_only
from lowbit.tensor.quantized import QuantizedTensor, widened

aten = torch.ops.aten


@functools.cache
def handler_for(op: compat.Op) -> Callable[..., Any]:
    """For any call that has a gradient among its arguments."""
    name = op.overloadpacket.__name__
    if name in _HANDLERS and not op.__name__.endswith("out"):
        return _HANDLERS[name]
    if name.startswith(("_foreach_", "_fused_")) and name.endswith("_"):
        return _update_each
    if name.startswith("_foreach_") and not compat.may_write(op):
        return _compute_each
    if name.endswith("_") and torch.Tag.pointwise in op.tags:
        return _in_slabs
    return QuantizedTensor._handler_for(op)


def _blocks_of(tensor: Tensor) -> Packed | None:
    return tensor._packed if isinstance(tensor, QuantizedGradient) else None


def _in_slabs(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    """An elementwise update, of the gradient or with it."""
    handler, tensors = QuantizedTensor._handler_for(op), compat.tensors_in((args, kwargs))
    shape, size = tensors[0].shape, chunk_size(tensors[0].device)
    can_be_cut = all(each.layout == torch.strided and (each.shape == shape or each.numel() == 1) for each in tensors)
    if tensors[0].numel() <= size or not can_be_cut:
        return handler(op, *args, **kwargs)
    for rows in slabs_of(tensors[0], size):
        parts = {id(tensor): tensor[rows] if tensor.shape == shape else tensor for tensor in tensors}
        own_args, own_kwargs = compat.map_tensors(lambda tensor, parts=parts: parts[id(tensor)], (args, kwargs))  # type: ignore[misc]
        handler(op, *own_args, **own_kwargs)
    return args[0] if isinstance(args[0], Tensor) else None


def _update_each(op: compat.Op, /, *args: Any, **kwargs: Any) -> None:
    for own_args, own_kwargs in one_at_a_time(op, args, kwargs):
        _in_slabs(op, *own_args, **own_kwargs)
    compat.bump_versions(compat.tensors_in(compat.written_arguments(op, args, kwargs)))


def _compute_each(op: compat.Op, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    return [read_only(op, *own_args, **own_kwargs)[0] for own_args, own_kwargs in one_at_a_time(op, args, kwargs)]


def _add(op: compat.Op, total: Tensor, values: Any, *rest: Any, **options: Any) -> Tensor:
    """Autograd accumulates with this."""
    fits = isinstance(values, Tensor) and values.layout == torch.strided and values.dtype in FLOAT_DTYPES
    if isinstance(total, QuantizedGradient) and total._packed and fits and values.shape == total.shape and not options:
        total._add(values)
        return total
    return _in_slabs(op, total, values, *rest, **options)


def _scale(op: compat.Op, tensor: Tensor, factor: Any, **options: Any) -> Tensor:
    """Clipping multiplies by one number. That acts on the scales alone, and does not wait for the device."""
    is_number = factor.numel() == 1 if isinstance(factor, Tensor) else isinstance(factor, int | float)
    blocks = _blocks_of(tensor)
    if not blocks or not is_number or any(options.values()):
        return _in_slabs(op, tensor, factor, **options)
    factor = factor.reshape(()) if isinstance(factor, Tensor) and factor.dim() else factor
    getattr(blocks.scales, op.overloadpacket.__name__)(factor)
    return tensor


def _zero(op: compat.Op, gradient: QuantizedGradient) -> Tensor:
    if gradient._packed is not gradient._payload.packed:
        return on_decoded_values(op, gradient)
    payload = gradient._payload
    if gradient._encoding != gradient._first_encoding:
        payload.packed = Packed.zeros(gradient._first_encoding, payload.packed.layout, gradient.device)
    payload.packed.map(Tensor.zero_)
    payload.roundings = 0  # a resumed run has no gradients, and must draw the same noise
    return gradient


def _norm(
    op: compat.Op,
    gradient: QuantizedGradient,
    order: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The norm of the slabs' norms. DTensor asks for the sum of powers instead."""
    if dim or not gradient.dim() or not gradient.numel():
        return read_only(op, gradient, order, dim, keepdim, dtype=dtype)
    if gradient.numel() <= (size := chunk_size(gradient.device)):
        total = op(gradient.dequantize(torch.promote_types(gradient.dtype, torch.float32)), order)
    else:
        parts = torch.stack([op(widened(gradient[each]), order) for each in slabs_of(gradient, size)])
        total = op(parts, order) if op is aten.linalg_vector_norm.default and order else parts.sum()
    total = total.to(dtype or gradient.dtype)
    return total.reshape([1] * gradient.dim()) if keepdim else total


def _unscale(op: compat.Op, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler` looks for non-finite values, which have codes of their own, and multiplies."""

    def coded_blocks(tensor: Tensor) -> Packed | None:
        blocks = _blocks_of(tensor)
        return blocks if blocks and isinstance(blocks.encoding.codec, GradientCodec) else None

    for blocks in filter(None, map(coded_blocks, gradients)):
        if blocks.layout.numel:
            lowest, highest = blocks.codes.view(torch.int8).aminmax()
            largest = blocks.scales.abs().amax() * GradientCodec.top**2
            has_special = (lowest < -GradientCodec.top) | (highest > GradientCodec.top)
            found_inf.masked_fill_(has_special | ~largest.isfinite(), 1.0)
            blocks.scales.mul_(inverse_scale.reshape(()))
    if others := [each for each in gradients if not coded_blocks(each)]:
        on_decoded_values(op, others, found_inf, inverse_scale)


def _for_each(name: str) -> Callable[..., Any]:
    """The `_foreach_` form of the operator `name`, as a loop over that operator."""

    def handler(op: compat.Op, /, *args: Any, **kwargs: Any) -> list[Tensor] | None:
        if not name.endswith("_"):
            options = compat.named_arguments(op, args, kwargs)
            tensors, order = options["self"], options.get("ord", 2)
            return [getattr(aten, name)(each, order, dtype=options.get("dtype")) for each in tensors]
        for own_args, own_kwargs in one_at_a_time(op, args, kwargs):
            getattr(aten, name)(*(each[0] if isinstance(each, list) else each for each in own_args), **own_kwargs)
        compat.bump_versions(list(args[0]))
        return None

    return handler


def _new_plain(op: compat.Op, gradient: Tensor, /, *args: Any, **options: Any) -> Tensor:
    """These need the gradient's shape, dtype and device, and none of its values."""
    model = torch.empty((), dtype=gradient.dtype, device=gradient.device).expand(gradient.shape)
    if op.overloadpacket.__name__.endswith("_like") and options.get("memory_format") in (None, torch.preserve_format):
        options["memory_format"] = torch.contiguous_format
    return op(model, *args, **options)


_HANDLERS: dict[str, Callable[..., Any]] = {
    "add_": _add,
    "mul_": _scale,
    "div_": _scale,
    "zero_": _zero,
    "linalg_vector_norm": _norm,
    "linalg__powsum": _norm,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_foreach_norm": _for_each("linalg_vector_norm"),
    "_foreach_powsum": _for_each("linalg__powsum"),
    **{f"_foreach_{name}": _for_each(name) for name in ("add_", "mul_", "div_", "zero_")},
    **dict.fromkeys(["clone", "_to_copy"], read_only),
    **dict.fromkeys(["empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros"], _new_plain),
}
