"""Encoding, decoding and re-encoding, which are all one copy between two kinds of storage."""

import torch
from torch import Tensor

from lowbit.formats.layout import Layout
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import Slot, Trace

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _round_to_nearest(trace: Trace, target: Slot, source: Slot) -> None:
    target.update(source.value)


def _round_stochastically(trace: Trace, target: Slot, source: Slot) -> None:
    target.update(source.value, trace.stochastic())


def convert(target: Operand, source: Operand, noise: Noise | None = None) -> None:
    """Copy `source` into `target`, rounding stochastically if there is `noise`. Neither is copied whole."""
    if isinstance(source, Tensor) and source.dtype not in FLOAT_DTYPES:
        source = source.float()
    packed = target if isinstance(target, Packed) else source
    layout = packed.layout if isinstance(packed, Packed) else Layout.of(packed.shape)
    function = _round_to_nearest if noise is None else _round_stochastically
    run(function, [Job(layout, (target, source), noise=noise or Noise())])


def decode(packed: Packed, dtype: torch.dtype) -> Tensor:
    """The values, as one dimension."""
    values = torch.empty(
        packed.layout.numel, dtype=dtype if dtype in FLOAT_DTYPES else torch.float32, device=packed.device
    )
    convert(values, packed)
    return values.to(dtype)
