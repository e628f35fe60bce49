"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad (Reddi et al., 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.ir import (
    Expr,
    Promise,
    as_int,
    bits_of,
    block_max,
    block_min,
    fma,
    limit_magnitude,
    maximum,
    minimum,
    reciprocal,
    shortcut,
    sqrt,
    times,
    where,
)
from lowbit.kernels.trace import PackedSlot, Slot, Trace
from lowbit.optim.options import require_betas, require_non_negative
from lowbit.optim.params import Group
from lowbit.optim.peer_options import PEER_KEYWORDS, has_l2_decay, warn_of_l2_decay
from lowbit.optim.state.spec import StateSpec
from lowbit.optim.step.fused_optimizer import FusedOptimizer
from lowbit.optim.step.keywords import SharedOptions
from lowbit.optim.step.rule import CappedStep, Number, Rule, store_momentum
from lowbit.optim.step.stock_steps import replaces_step_of

# Feeding back a rounding error never makes a step longer than this many learning rates.
_LONGEST_CORRECTED_STEP = 3.0
# Where exact Adam has no longest step, one with a 4-bit second moment is capped at this many.
_LONGEST_4BIT_STEP = 10.0


@dataclass(frozen=True)
class AdamRule(Rule):
    amsgrad: bool
    decays_through_gradient: bool

    family = "Adam"
    counts_steps = True

    @classmethod
    def of(cls, group: Group) -> AdamRule:
        require_non_negative(group, "lr", "eps", "weight_decay")
        require_betas(group)
        return cls(bool(group["amsgrad"]), bool(group["weight_decay"]) and not group["decoupled_weight_decay"])

    @property
    def state(self) -> dict[str, StateSpec]:
        squares = ["exp_avg_sq", "max_exp_avg_sq"] if self.amsgrad else ["exp_avg_sq"]
        return {"exp_avg": StateSpec()} | dict.fromkeys(squares, StateSpec(signed=False))

    def scalars(self, group: Group, lr: Number, step: Number) -> dict[str, Number]:
        weight_decay = float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        # The bias corrections are folded into the scalars, so that no element pays for them.
        correction1, correction2 = 1 - beta1**step, (1 - beta2**step) ** 0.5
        longest = _largest_ratio(beta1, beta2, step)
        return {
            "beta1": beta1,
            "beta2": beta2,
            "one_minus_beta1": 1 - beta1,
            "one_minus_beta2": 1 - beta2,
            "weight_decay": weight_decay,
            "shrinkage": 1 - lr * weight_decay,
            "eps": float(group["eps"]) * correction2,
            "step_size": -lr * correction2 / correction1,
            "later_steps": correction1 * beta1 / (1 - beta1),
            "longest_corrected": _LONGEST_CORRECTED_STEP * correction1 / correction2,
            "longest_exact": longest,
            "longest_4bit": longest if beta1**2 < beta2 else _LONGEST_4BIT_STEP * correction1 / correction2,
        }

    def apply(
        self,
        trace: Trace,
        weight: Expr,
        grad: Expr,
        exp_avg: Slot,
        exp_avg_sq: Slot,
        max_exp_avg_sq: Slot | None = None,
    ) -> Expr:
        scalars = trace.scalars
        if self.decays_through_gradient:
            grad = fma(weight, scalars.weight_decay, grad)
        else:
            weight = weight * scalars.shrinkage
        ratio, _ = adam_ratio(trace, grad, exp_avg, exp_avg_sq, max_exp_avg_sq)
        return fma(ratio, scalars.step_size, weight)


def adam_ratio(
    trace: Trace, grad: Expr, exp_avg: Slot, exp_avg_sq: Slot, max_exp_avg_sq: Slot | None = None
) -> tuple[Expr, Expr]:
    """Store the new moments. Returns m / (√v + ε), with m's rounding error made good, and 1 / (√v + ε)."""
    scalars = trace.scalars
    m = fma(grad, scalars.one_minus_beta1, times(exp_avg.value, scalars.beta1))
    v = fma(grad * scalars.one_minus_beta2, grad, exp_avg_sq.value * scalars.beta2)
    # A step changes v by far less than one level, so rounding to nearest would stall it.
    exp_avg_sq.store(v, trace.stochastic()._replace(is_under_root=True))
    if max_exp_avg_sq:
        v = where(v < max_exp_avg_sq.value, max_exp_avg_sq.value, v)  # either may be NaN
        max_exp_avg_sq.store(v)
    if all(slot.is_exact for slot in (exp_avg, exp_avg_sq, max_exp_avg_sq) if slot):
        exp_avg.store(m)
        return m / (sqrt(v) + scalars.eps), reciprocal(sqrt(v) + scalars.eps)

    denominator, inverse = _denominator_and_inverse(v, scalars.eps, max_exp_avg_sq or exp_avg_sq)
    length = abs(m) * inverse
    lost = store_momentum(exp_avg, m, grad, CappedStep(denominator, length, scalars.longest_corrected))
    # Exact moments never give a ratio above `longest_exact`. A larger one means that v was rounded far down.
    is_coarse = isinstance(exp_avg_sq, PackedSlot) and exp_avg_sq.codec.bits == 4
    bound = maximum(
        minimum(length, scalars.longest_4bit if is_coarse else scalars.longest_exact), scalars.longest_corrected
    )
    return limit_magnitude(fma(lost, scalars.later_steps, m) * inverse, bound), inverse


def _denominator_and_inverse(v: Expr, eps: Expr, slot: Slot) -> tuple[Expr, Expr]:
    eps = where(eps > 0.0, maximum(eps, 2.0**-126), eps)  # a subnormal may have no finite reciprocal
    denominator = sqrt(v) + eps
    if not isinstance(slot, PackedSlot):
        return denominator, reciprocal(denominator)
    # The codec needs each block's ends too, so this guard costs nothing for an element.
    low, high = block_min(as_int(v), slot.block_size), block_max(as_int(v), slot.block_size)
    is_ordinary = (low >= bits_of(2.0**-100)) & (high <= bits_of(2.0**126)) & (eps < 2.0**100)
    denominator = shortcut(is_ordinary, sqrt(v, Promise.IN_RANGE) + eps, denominator)
    return denominator, shortcut(is_ordinary, reciprocal(denominator, Promise.IN_RANGE), reciprocal(denominator))


def _largest_ratio(beta1: float, beta2: float, step: Number) -> Number:
    """The most that exact moments can give for |m| / √v, whatever the gradients: the Cauchy-Schwarz inequality."""
    if beta1**2 >= beta2:  # the ratio then grows for as long as a gradient stays away
        return math.inf
    fading = beta1**2 / beta2
    return (1 - beta1) * ((1 - fading**step) / (1 - fading) / (1 - beta2)) ** 0.5


# Older releases of PyTorch do not say in the group how weights decay.
replaces_step_of(torch.optim.Adam, AdamRule, decoupled_weight_decay=False)
replaces_step_of(torch.optim.AdamW, AdamRule, decoupled_weight_decay=True)


class _Adam(FusedOptimizer):
    rule_class = AdamRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[SharedOptions],
    ) -> None:
        """Step t updates the weight w with the gradient g:

            g = g + weight_decay * w
            m = beta1 * m + (1 - beta1) * g
            v = beta2 * v + (1 - beta2) * g**2
            w = w - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

        Args:
            params: Parameters, or groups of them. A group may set any of the other arguments for itself.
            lr: The learning rate.
            betas: How much of m, and of v, each step keeps.
            eps: Keeps the denominator above zero.
            weight_decay: The L2 penalty.
            amsgrad: Divide by the largest v so far.
            decoupled_weight_decay: Decay the weight itself, as AdamW does.
        """
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, own | {"decoupled_weight_decay": decoupled_weight_decay}, **options)
        is_from_bitsandbytes = any(map(options.get, PEER_KEYWORDS))
        if is_from_bitsandbytes and any(map(has_l2_decay, self.param_groups)):
            warn_of_l2_decay()


class _AdamW(FusedOptimizer):
    rule_class = AdamRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[SharedOptions],
    ) -> None:
        """Step t updates the weight w with the gradient g:

            m = beta1 * m + (1 - beta1) * g
            v = beta2 * v + (1 - beta2) * g**2
            w = (1 - lr * weight_decay) * w - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

        Args:
            params: Parameters, or groups of them. A group may set any of the other arguments for itself.
            lr: The learning rate.
            betas: How much of m, and of v, each step keeps.
            eps: Keeps the denominator above zero.
            weight_decay: The share of the weight that a step removes, over `lr`.
            amsgrad: Divide by the largest v so far.
        """
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, own | {"decoupled_weight_decay": True}, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in stock AdamW, whatever was loaded
            group["decoupled_weight_decay"] = True


class Adam8bit(_Adam, format="8bit"):
    """`torch.optim.Adam` with 8-bit state."""


class AdamFp8(_Adam, format="fp8"):
    """`torch.optim.Adam` with FP8 state."""


class Adam4bit(_Adam, format="4bit"):
    """`torch.optim.Adam` with 4-bit state."""


class AdamW8bit(_AdamW, format="8bit"):
    """`torch.optim.AdamW` with 8-bit state."""


class AdamWFp8(_AdamW, format="fp8"):
    """`torch.optim.AdamW` with FP8 state."""


class AdamW4bit(_AdamW, format="4bit"):
    """`torch.optim.AdamW` with 4-bit state."""
