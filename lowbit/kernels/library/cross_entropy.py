"""The work of a cross-entropy loss on one slab of logits: a pass in forward, and one in backward.

On a GPU each is one kernel. Elsewhere a slab fits the cache, and plain PyTorch does the same.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.kernels.backends import backend_for
from lowbit.kernels.chunks import chunk_size
from lowbit.kernels.custom_ops import define
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.kernels.trial import on_trial


class Statistics(NamedTuple):
    """For each token, over the classes so far. They are stored as the rows of one tensor."""

    normaliser: Tensor  # the logarithm of the sum of exponentials
    chosen: Tensor  # the target's logit
    mean: Tensor  # of the logits, weighted by their probabilities. This and the rest are right only with `has_more`
    largest: Tensor
    top: Tensor  # the first class that has the largest logit


def no_statistics(hidden: Tensor) -> Tensor:
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    starts = (-math.inf, math.nan, 0.0, -math.inf, 0.0)
    return torch.stack([hidden.new_full(hidden.shape[:1], start, dtype=dtype) for start in starts])


def logits_per_slab(device: torch.device) -> int:
    """The kernels make no FP32 temporaries, so they can take more."""
    return chunk_size(device) * (2 if device.type in ("cuda", "meta") else 1)


def add_statistics(
    products: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    first: int,
    scale: float,
    softcap: float,
    statistics: Tensor,
    has_more: bool,
) -> Tensor:
    """With the classes from `first` on. Their logits are `softcap * tanh(scale * (products + bias) / softcap)`."""
    logits, old = _logits(products, bias, scale, softcap), Statistics(*statistics)
    columns, is_inside = _places_in(logits, targets - first)
    normaliser = old.normaliser.logaddexp(logits.logsumexp(1))
    new = old._replace(normaliser=normaliser, chosen=logits.gather(1, columns)[:, 0].where(is_inside, old.chosen))
    if has_more:
        (own, column), kept = logits.max(1), old.mean * (old.normaliser - normaliser).exp()
        mean = kept + (logits - normaliser[:, None]).exp_().mul_(logits).sum(1)
        top = torch.where(own > old.largest, column + first, old.top)
        new = new._replace(mean=mean, largest=old.largest.maximum(own), top=top)
    return torch.stack(new)


def errors(
    products: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    first: int,
    scale: float,
    softcap: float,
    statistics: Tensor,
    for_loss: Tensor,
    for_entropy: Tensor | None,
) -> Tensor:
    """The gradient of `products`, given those of each token's loss and entropy."""
    logits, known, for_loss = (
        _logits(products, bias, scale, softcap),
        Statistics(*statistics[..., None]),
        for_loss[:, None],
    )
    columns, is_inside = _places_in(logits, targets - first)
    factors = for_loss if for_entropy is None else for_loss + for_entropy[:, None] * (known.mean - logits)
    result = (logits - known.normaliser).exp_().mul_(factors).scatter_add_(1, columns, -for_loss * is_inside[:, None])
    if softcap or scale != 1:
        result.mul_((1 - (logits / softcap).square_()).mul_(scale) if softcap else scale)
    return result.to(products.dtype)


def _logits(products: Tensor, bias: Tensor | None, scale: float, softcap: float) -> Tensor:
    logits = products.to(torch.promote_types(products.dtype, torch.float32))
    logits = logits if bias is None else logits + bias
    logits = logits if scale == 1 else logits * scale
    return (logits / softcap).tanh_().mul_(softcap) if softcap else logits


def _places_in(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """A valid column for each row, and whether it is the one that was asked for."""
    valid = columns.clamp(0, logits.shape[1] - 1)
    return valid[:, None], valid == columns


def _fastest(reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(products: Tensor, *rest: Any) -> Tensor:
        is_usual = products.dtype in FLOAT_DTYPES and products.numel() and backend_for(products.device).name == "triton"
        kernels = _checked_kernels(products.device, products.dtype) if is_usual else None
        return getattr(kernels, reference.__name__, reference)(products, *rest)

    return call


@functools.cache
def _checked_kernels(device: torch.device, dtype: torch.dtype) -> Any:
    generator = torch.Generator().manual_seed(0)
    products, bias, factors = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
        for shape in ((3, 1100), (1100,), (2, 3))
    )
    products, bias, targets = (3 * products).to(dtype), bias.to(dtype), torch.arange(3, device=device) * 700

    def is_right(kernels: Any) -> bool:
        plain: Any = (products, None, targets, 0, 1.0, 0.0)
        before = add_statistics(products.flip(0), None, targets, 0, 1.0, 0.0, no_statistics(products), True)
        for slab, for_entropy in ((plain, None), ((products, bias, targets, 600, 0.7, 5.0), factors[1])):
            forward: Any = (*slab, before, True)
            backward: Any = (*slab, statistics := add_statistics(*forward), factors[0], for_entropy)
            pairs = (kernels.add_statistics(*forward), statistics), (kernels.errors(*backward), errors(*backward))
            if not all(x.allclose(y, max(2 * torch.finfo(x.dtype).eps, 1e-4), 1e-5, equal_nan=True) for x, y in pairs):
                return False
        return True

    return on_trial("the loss", device, lambda: importlib.import_module(f"{__name__}_triton"), is_right)


_SLAB = "Tensor products, Tensor? bias, Tensor targets, int first, float scale, float softcap, Tensor statistics"
define(
    f"add_statistics({_SLAB}, bool has_more) -> Tensor",
    _fastest(add_statistics),
    lambda *arguments: torch.empty_like(arguments[-2]),
)
define(
    f"errors({_SLAB}, Tensor for_loss, Tensor? for_entropy) -> Tensor",
    _fastest(errors),
    lambda products, *_: torch.empty_like(products),
)
