"""Encoding, decoding and re-encoding, which are all one copy between two kinds of storage."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import CODECS
from lowbit.formats.codec import Encoding, largest_finite
from lowbit.formats.layout import Layout
from lowbit.ir import Expr, magnitude_bits, where
from lowbit.kernels.backends import backend_for
from lowbit.kernels.custom_ops import call_number, define
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import record
from lowbit.kernels.trace import PackedSlot, Slot, Trace

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _round_to_nearest(trace: Trace, target: Slot, source: Slot) -> None:
    target.update(source.value)


def _round_stochastically(trace: Trace, target: Slot, source: Slot) -> None:
    _update_stochastically(trace, target, source.value)


def _add_stochastically(trace: Trace, target: Slot, source: Slot) -> None:
    _update_stochastically(trace, target, target.value + source.value)


def _update_stochastically(trace: Trace, target: Slot, value: Expr) -> None:
    if isinstance(target, PackedSlot):
        # A copy of a tensor continues the original's noise, so the two would be rounded alike: a running average
        # with the very noise that made its input. The values themselves tell them apart.
        trace.noise.mix_into_key(largest_finite(magnitude_bits(value), target.block_size)[0])
    trace.noise.mix_in(value)
    target.update(value, trace.stochastic())


def accumulate(target: Packed, source: Tensor, noise: Noise) -> None:
    """Add `source` to `target` in FP32, and round the sum stochastically, in one pass."""
    run(_add_stochastically, Job(target.layout, {"target": target, "source": source}, noise=noise))


def convert(target: Operand, source: Operand, noise: Noise | None = None) -> None:
    """Copy `source` into `target`, rounding stochastically if there is `noise`. Neither is copied whole."""
    if isinstance(source, Tensor) and source.dtype not in FLOAT_DTYPES:
        source = source.float()
    packed = target if isinstance(target, Packed) else source
    layout = packed.layout if isinstance(packed, Packed) else Layout.of(packed.shape)
    function = _round_to_nearest if noise is None else _round_stochastically
    run(function, Job(layout, {"target": target, "source": source}, noise=noise or Noise()))


def convert_under_held_scales(target: Packed, source: Tensor) -> None:
    """Round to nearest, and keep the scales."""
    run(_round_under_held_scales, Job(target.layout, {"target": target, "source": source.float()}))


def _round_under_held_scales(trace: Trace, target: PackedSlot, source: Slot) -> None:
    encoded = target.codec.encode_under(target.held, source.value)
    code = where(source.value == target.value, target.held.code, encoded.code)  # a zero keeps its sign
    target.store_items(target.codec.to_items(target.held._replace(code=code)))


def decode(packed: Packed, dtype: torch.dtype, view: tuple[Sequence[int], Sequence[int]] | None = None) -> Tensor:
    """The values, as one dimension, or with a `view`'s shape and strides, which must reach each value once."""
    device, layout = packed.device, packed.layout
    shape, strides = view or ((layout.numel,), (1,))
    if matrix := packed.encoding.transposed:
        return decode(packed.relabelled(None), dtype).view(-1, *matrix[::-1]).mT.contiguous().as_strided(shape, strides)
    # Each layer decodes its weight twice in a step, and `run` spends longer on its checks than a small layer takes.
    launch = type(packed.codes) is Tensor and _decoder(packed.form, dtype, device, backend_for(device).prepare)
    if launch and (addresses := packed.addresses()):
        values = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if type(values) is Tensor and launch([values.data_ptr(), *addresses]):
            return values
    if compat.is_traced(packed.codes):
        codec, block_size, _ = packed.encoding
        arguments = (codec.name, block_size, layout.columns, dtype, call_number())
        values = torch.ops.lowbit.decode(packed.codes, packed.scales, *arguments, packed.buffers[2:])
    else:
        values = torch.empty(layout.numel, dtype=dtype if dtype in FLOAT_DTYPES else torch.float32, device=device)
        convert(values, packed)
    return values.to(dtype).as_strided(shape, strides)


@functools.lru_cache(maxsize=4096)
def _decoder(form: tuple[Encoding, Layout], dtype: torch.dtype, device: torch.device, prepare: Any) -> Any:
    if prepare is None or dtype not in FLOAT_DTYPES:
        return None
    return prepare(record(_round_to_nearest, target=dtype, source=form[0]), form[1], device)


def _decode_operator(
    codes: Tensor,
    scales: Tensor,
    codec: str,
    block_size: int,
    columns: int,
    dtype: torch.dtype,
    call: int,
    other_buffers: Sequence[Tensor] | None = None,
) -> Tensor:
    encoding, layout = Encoding(CODECS[codec], block_size), Layout(len(codes), columns)
    return decode(Packed(encoding, layout, codes, scales, *(other_buffers or ())), dtype)


def _decoded_shape(
    codes: Tensor, scales: Tensor, codec: str, size: int, columns: int, dtype: torch.dtype, *_: object
) -> Tensor:
    return codes.new_empty(codes.shape[0] * columns, dtype=dtype)


# Compiled and exported graphs decode through this operator.
define(
    "decode(Tensor codes, Tensor scales, str codec, int block_size, int columns, ScalarType dtype, int call, "
    "Tensor[]? other_buffers=None) -> Tensor",
    _decode_operator,
    _decoded_shape,
)
