"""A language model's head and its loss in one, a slab of the vocabulary at a time.

PyTorch's and TRL's chunked losses add the head's gradient up over chunks of tokens, which takes an FP32 copy of it
(PyTorch's needs none on CUDA). Here each slab of rows sees all tokens, so its gradient is written once.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.chunks import chunk_size, slabs_of
from lowbit.nn.autograd_helpers import product_dtype, refuse_second_derivative
from lowbit.tensor.ops.layers import served

_REDUCTIONS = ("mean", "sum", "none")
_FEWEST_ROWS = 256  # in a slab, so that its products still run at full speed


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias).float(), targets)`, without ever holding all the logits.

    Args:
        hidden: The last hidden states, of shape (..., features).
        weight: The head, of shape (classes, features). It may be quantized, and tied to an embedding.
        targets: A class for each hidden state. On an accelerator, one that is out of range makes the loss NaN.
        bias: The head's bias.
        ignore_index: Targets with this value count for nothing.
        reduction: "mean", "sum" or "none".

    Example:
        >>> hidden, targets = model[0](torch.randn(4, 256)), torch.tensor([0, 7, 3, -100])
        >>> lowbit.linear_cross_entropy(hidden, model[1].weight, targets, model[1].bias).backward()
    """
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise TypeError(f"The targets are {targets.dtype}. Pass the classes' numbers, not probabilities.")
    targets = targets.long()  # a narrower type would wrap ignore_index and the number of classes round
    _check(hidden, weight, targets, bias, ignore_index, reduction)
    rows, is_counted = hidden.reshape(-1, hidden.shape[-1]), targets.flatten() != ignore_index
    rows = rows.to(product_dtype(rows, rows))
    losses = _Losses.apply(rows, weight, bias, torch.where(is_counted, targets.flatten(), 0), _Logits(), False)[0]
    losses = torch.where(is_counted, losses, 0.0)
    if reduction == "none":
        return losses.view(targets.shape)
    return losses.sum() / is_counted.sum() if reduction == "mean" else losses.sum()


def _check(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, ignored: int, reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"Unknown reduction {reduction!r}. Choose one of {', '.join(map(repr, _REDUCTIONS))}.")
    if compat.is_dtensor(weight):
        raise TypeError(
            "The head is sharded. Compute the loss inside the forward of the module that FSDP2 gathers it in."
        )
    has_fitting_bias = bias is None or bias.shape == weight.shape[:1]
    if weight.dim() != 2 or hidden.shape != (*targets.shape, weight.shape[1]) or not has_fitting_bias:
        shapes = [None if each is None else tuple(each.shape) for each in (hidden, weight, targets, bias)]
        raise ValueError(
            f"Expected the shapes (..., features), (classes, features), (...) and (classes,), not {shapes}."
        )
    if targets.is_cpu and (((targets < 0) | (targets >= len(weight))) & (targets != ignored)).any():
        raise IndexError(f"A target is outside the head's {len(weight)} classes. Give it the value of ignore_index.")


def token_statistics(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, its entropy, and whether its target has the largest logit."""
    return _Losses.apply(hidden.to(product_dtype(hidden, hidden)), weight, bias, targets, _Logits(scale, softcap), True)


class _Logits(NamedTuple):
    """They are `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None

    def by_slab(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        count = max(chunk_size(hidden.device) // max(hidden.shape), _FEWEST_ROWS)
        for rows in slabs_of(weight, count * weight.shape[1]):
            slab = served(weight[rows]).to(hidden.dtype)
            logits = (hidden @ slab.t()).to(_wide(hidden))
            logits = logits if bias is None else logits.add_(bias[rows])
            logits = logits if self.scale == 1 else logits.mul_(self.scale)
            yield rows, slab, logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def slopes(self, logits: Tensor) -> Tensor | float:
        return (1 - (logits / self.softcap).square_()).mul_(self.scale) if self.softcap else self.scale


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: _Logits, has_more: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The entropies and the top classes are right only with `has_more`."""
        normalisers = hidden.new_full(targets.shape, -math.inf, dtype=_wide(hidden))
        chosen, means = torch.full_like(normalisers, math.nan), torch.zeros_like(normalisers)
        largest, top = normalisers, torch.zeros_like(targets)
        for rows, _, logits in head.by_slab(hidden, weight, bias):
            before, normalisers = normalisers, normalisers.logaddexp(logits.logsumexp(1))
            columns, is_inside = _places_in(logits, targets - rows.start)
            chosen = torch.where(is_inside, logits.gather(1, columns)[:, 0], chosen)
            if has_more:
                own, column = logits.max(1)
                top, largest = torch.where(own > largest, column + rows.start, top), largest.maximum(own)
                means = means * (before - normalisers).exp() + (logits - normalisers[:, None]).exp_().mul_(logits).sum(
                    1
                )
        ctx.head, is_top = head, top == targets
        ctx.save_for_backward(hidden, weight, bias, targets, normalisers, means)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(is_top)
        return normalisers - chosen, normalisers - means, is_top

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, for_entropy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        hidden, weight, bias, targets, normalisers, means = ctx.saved_tensors
        upstream = (torch.zeros_like(normalisers) if upstream is None else upstream)[:, None]
        for_hidden = torch.zeros_like(hidden, dtype=_wide(hidden)) if ctx.needs_input_grad[0] else None
        for_weight = hidden.new_empty(weight.shape, dtype=weight.dtype) if ctx.needs_input_grad[1] else None
        for_bias = hidden.new_empty(bias.shape, dtype=bias.dtype) if ctx.needs_input_grad[2] else None
        for rows, slab, logits in ctx.head.by_slab(hidden, weight, bias):
            (columns, is_inside), slopes = _places_in(logits, targets - rows.start), ctx.head.slopes(logits)
            factors = upstream if for_entropy is None else upstream + for_entropy[:, None] * (means[:, None] - logits)
            errors = logits.sub_(normalisers[:, None]).exp_().mul_(factors)
            errors.scatter_add_(1, columns, -upstream * is_inside[:, None])
            narrow = (errors if ctx.head == _Logits() else errors.mul_(slopes)).to(hidden.dtype)
            if for_hidden is not None:
                for_hidden += narrow @ slab
            if for_weight is not None:
                for_weight[rows] = narrow.t() @ hidden
            if for_bias is not None:
                for_bias[rows] = errors.sum(0)
        return for_hidden, for_weight, for_bias, None, None, None


def _places_in(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """A valid column for each row, and whether it is the one that was asked for."""
    valid = columns.clamp(0, logits.shape[1] - 1)
    return valid[:, None], valid == columns


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
