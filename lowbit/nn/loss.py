"""A language model's head and its loss in one, a slab of the vocabulary at a time.

PyTorch's and TRL's chunked losses add the head's gradient up over chunks of tokens, which takes an FP32 copy of it
(PyTorch's needs none on CUDA). Here each slab of rows sees all tokens, so its gradient is written once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.chunks import slabs_of
from lowbit.kernels.library.cross_entropy import Statistics, logits_per_slab, no_statistics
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

    def by_slab(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Iterator[tuple[slice, Tensor, tuple[Any, ...]]]:
        """The classes, their decoded weights, and the first arguments of both kernels."""
        count = max(logits_per_slab(hidden.device) // max(hidden.shape), _FEWEST_ROWS)
        for rows in slabs_of(weight, count * weight.shape[1]):
            slab, own_bias = served(weight[rows]).to(hidden.dtype), bias if bias is None else bias[rows]
            yield rows, slab, (hidden @ slab.t(), own_bias, targets, rows.start, self.scale, self.softcap or 0.0)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: _Logits, has_more: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The entropies and the top classes are right only with `has_more`."""
        statistics = no_statistics(hidden)
        for _, _, arguments in head.by_slab(hidden, weight, bias, targets):
            statistics = torch.ops.lowbit.add_statistics(*arguments, statistics, has_more)
        found = Statistics(*statistics)
        ctx.head, is_top = head, found.top == targets
        ctx.save_for_backward(hidden, weight, bias, targets, statistics)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(is_top)
        return found.normaliser - found.chosen, found.normaliser - found.mean, is_top

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, for_entropy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        hidden, weight, bias, targets, statistics = ctx.saved_tensors
        upstream = torch.zeros_like(statistics[0]) if upstream is None else upstream
        for_hidden = torch.zeros_like(hidden, dtype=statistics.dtype) if ctx.needs_input_grad[0] else None
        for_weight = hidden.new_empty(weight.shape, dtype=weight.dtype) if ctx.needs_input_grad[1] else None
        for_bias = hidden.new_empty(bias.shape, dtype=bias.dtype) if ctx.needs_input_grad[2] else None
        for rows, slab, arguments in ctx.head.by_slab(hidden, weight, bias, targets):
            errors = torch.ops.lowbit.errors(*arguments, statistics, upstream, for_entropy)
            del arguments
            if for_hidden is not None:
                for_hidden += errors @ slab
            if for_weight is not None and for_weight.dtype == errors.dtype and not torch.compiler.is_compiling():
                torch.mm(errors.t(), hidden, out=for_weight[rows])
            elif for_weight is not None:
                for_weight[rows] = errors.t() @ hidden
            if for_bias is not None:
                for_bias[rows] = errors.sum(0, dtype=statistics.dtype)
            del errors
        return for_hidden, for_weight, for_bias, None, None, None
