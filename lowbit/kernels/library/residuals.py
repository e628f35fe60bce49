"""Kernels that set a weight's residual or its master, and leave its codes and scales as they are."""

import torch
from torch import Tensor

from lowbit.formats.catalog import RESIDUAL_CODECS
from lowbit.formats.noise import NEAREST
from lowbit.formats.residual import ResidualCodec
from lowbit.ir import block_any, fma, is_finite, sign_extend, where
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.packed import Packed, outline
from lowbit.kernels.trace import PackedSlot, PlainSlot, Slot, Trace


def with_residual(shown: Packed, bits: int, residual: Tensor | None = None) -> Packed:
    """The same buffers, and one more for the residual. A new one is zero."""
    encoding = shown.encoding._replace(codec=RESIDUAL_CODECS[shown.encoding.codec, bits])
    if residual is None:
        _, dtype, shape = outline(encoding, shown.layout)[-1]
        # A buffer that was made in inference mode could not be written outside it.
        with torch.inference_mode(shown.codes.is_inference()):
            residual = torch.zeros(shape, dtype=dtype, device=shown.device)
    return Packed(encoding, shown.layout, *shown.buffers, residual)


def without_residual(packed: Packed) -> Packed:
    codec = packed.encoding.codec
    if not isinstance(codec, ResidualCodec):
        return packed
    return Packed(packed.encoding._replace(codec=codec.base), packed.layout, *packed.buffers[:-1])


def randomize_residual(weight: Packed, noise: Noise) -> None:
    """From zero residuals, no code would change until the updates had crossed half a gap."""
    run(_randomize, Job(weight.layout, {"weight": weight}, noise=noise))


def fit_residual(weight: Packed, exact: Operand) -> None:
    run(_fit, Job(weight.layout, {"weight": weight, "exact": exact}))


def reconcile_master(weight: Packed, master: Tensor) -> None:
    """Keep each block of the master that rounds to the weight, residual included. Set the others from the weight."""
    run(_reconcile, Job(weight.layout, {"weight": weight, "master": master}))


def _randomize(trace: Trace, weight: PackedSlot) -> None:
    dither = trace.stochastic().dither
    assert isinstance(weight.codec, ResidualCodec)
    assert dither is not None
    weight.store_items({"residual": [weight.codec.random_residual(weight.held, dither)]})


def _fit(trace: Trace, weight: PackedSlot, exact: Slot) -> None:
    assert isinstance(weight.codec, ResidualCodec)
    weight.store_items({"residual": [weight.codec.nearest_residual(weight.held, exact.value)]})


def _reconcile(trace: Trace, weight: PackedSlot, master: PlainSlot) -> None:
    codec = weight.codec
    base = codec.base if isinstance(codec, ResidualCodec) else codec
    shown = base.decode(base.from_items(weight.items))
    differs = (
        base.decode(base.encode_over(base.from_items(weight.items), master.value, weight.block_size, NEAREST)) != shown
    )
    exact = weight.value
    if isinstance(codec, ResidualCodec):
        residual = sign_extend(weight.items["residual"][0], codec.residual_bits)
        differs |= codec.nearest_residual(weight.held, master.value) != residual
        # A value halfway between two levels is drawn toward its own, so that it rounds to that one.
        is_halfway = residual == -(1 << (codec.residual_bits - 1))
        exact = where(is_finite(shown), where(is_halfway, fma(shown - exact, 2.0**-10, exact), exact), shown)
    master.store(where(block_any(differs, weight.span), exact, master.value))
