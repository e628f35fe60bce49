"""The Triton kernels of `cross_entropy.py`. An instance takes one token, and reads each of its logits once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowbit.kernels.triton import jit

_WIDTH = 1024


@triton.jit
def _logits(
    row: tl.tensor, bias: tl.tensor, column: tl.tensor, classes: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    logits = tl.load(row + column, column < classes, 0).to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + column, column < classes, 0).to(tl.float32)
    logits *= scale
    if softcap is not None:
        logits = softcap * (1 - 2 / (1 + tl.exp(2 * logits / softcap)))
    return logits


@triton.jit
def _add_statistics(
    products: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    classes: tl.tensor,
    width: tl.constexpr,
) -> None:
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    old, new, target = old + token, new + token, tl.load(targets + token) - first
    normaliser, chosen, mean = tl.load(old), tl.load(old + tokens), tl.load(old + 2 * tokens)
    largest, top, done = tl.load(old + 3 * tokens), tl.load(old + 4 * tokens), token * 0
    while done < classes:
        column = done + tl.arange(0, width)
        logits = _logits(products + token * classes, bias, column, classes, scale, softcap)
        logits = tl.where(column < classes, logits, -float("inf"))
        own = tl.max(logits, 0)
        peak = tl.maximum(tl.maximum(own, normaliser), -3e38)  # finite, even if all logits so far are masked
        kept, shares = tl.exp(normaliser - peak), tl.exp(logits - peak)
        total = kept + tl.sum(shares, 0)
        weighted = kept * mean + tl.sum(tl.where(shares > 0, shares * logits, 0), 0)
        normaliser, mean = peak + tl.log(total), tl.where(total == 0, 0, weighted / total)
        is_here = (done <= target) & (target < tl.minimum(done + width, classes))
        chosen = tl.where(is_here, tl.sum(tl.where(column == target, logits, 0), 0), chosen)
        top = tl.where(own > largest, (first + tl.min(tl.where(logits == own, column, classes), 0)).to(tl.float32), top)
        largest = tl.maximum(largest, own)
        done += width
    tl.store(new, normaliser)
    tl.store(new + tokens, chosen)
    tl.store(new + 2 * tokens, mean)
    tl.store(new + 3 * tokens, largest)
    tl.store(new + 4 * tokens, top)


@triton.jit
def _errors(
    products: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    statistics: tl.tensor,
    for_loss: tl.tensor,
    for_entropy: tl.tensor,
    result: tl.tensor,
    classes: tl.tensor,
    width: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * width + tl.arange(0, width)
    logits = _logits(products + token * classes, bias, column, classes, scale, softcap)
    upstream = tl.load(for_loss + token)
    shares = tl.exp(logits - tl.load(statistics + token))
    found = (shares - tl.where(column == tl.load(targets + token) - first, 1.0, 0.0)) * upstream
    if for_entropy is not None:
        found += shares * tl.load(for_entropy + token) * (tl.load(statistics + 2 * tl.num_programs(0) + token) - logits)
    if softcap is not None:
        found *= 1 - (logits / softcap) * (logits / softcap)
    tl.store(result + token * classes + column, (found * scale).to(result.dtype.element_ty), column < classes)


def add_statistics(products: Tensor, *rest: Any) -> Tensor:
    *slab, statistics, _ = rest
    new = torch.empty_like(statistics)
    launch(_add_statistics, (len(products),), *_arguments(products, *slab), statistics, new, products.shape[1])
    return new


def errors(products: Tensor, *rest: Any) -> Tensor:
    *slab, statistics, for_loss, for_entropy = rest
    result, (tokens, classes) = products.new_empty(products.shape), products.shape
    others = (statistics, for_loss, for_entropy, result, classes)
    launch(_errors, (tokens, triton.cdiv(classes, _WIDTH)), *_arguments(products, *slab), *others)
    return result


def _arguments(
    products: Tensor, bias: Tensor | None, targets: Tensor, first: int, scale: float, softcap: float
) -> tuple[Any, ...]:
    return products, bias, targets, first, float(scale), float(softcap) or None


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    with jit.current(arguments[0].device):
        kernel[grid](*(each.contiguous() if isinstance(each, Tensor) else each for each in arguments), width=_WIDTH)
