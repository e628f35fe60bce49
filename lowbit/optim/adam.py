"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad (Reddi et al., 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.formats.expr import Expr, clamp, fma, maximum, minimum, sqrt
from lowbit.kernels.program import Slot, Trace
from lowbit.optim.fused import FusedOptimizer
from lowbit.optim.rule import Group, Number, Rule, require_betas, require_non_negative, store_momentum

# Feeding back a rounding error never makes a step longer than this many learning rates.
_LONGEST_CORRECTED_STEP = 3.0


@dataclass(frozen=True)
class AdamRule(Rule):
    amsgrad: bool
    decays_through_gradient: bool

    counts_steps = True

    @classmethod
    def of(cls, group: Group) -> AdamRule:
        require_non_negative(group, "lr", "eps", "weight_decay")
        require_betas(group)
        return cls(bool(group["amsgrad"]), bool(group["weight_decay"]) and not group["decoupled_weight_decay"])

    @property
    def moments(self) -> dict[str, bool]:
        return {"exp_avg": True, "exp_avg_sq": False} | ({"max_exp_avg_sq": False} if self.amsgrad else {})

    def scalars(self, group: Group, lr: Number, step: Number) -> tuple[Number, ...]:
        weight_decay = float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        correction1, correction2 = 1 - beta1**step, (1 - beta2**step) ** 0.5
        return (
            *(beta1, 1 - beta1, beta2, 1 - beta2),
            weight_decay if self.decays_through_gradient else 1 - lr * weight_decay,
            float(group["eps"]) * correction2,
            -lr * correction2 / correction1,
            correction1 * beta1 / (1 - beta1),
            _LONGEST_CORRECTED_STEP * correction1 / correction2,
            _largest_ratio(beta1, beta2, step),
        )

    def apply(self, trace: Trace, weight: Expr, grad: Expr, *moments: Slot) -> Expr:
        beta1, share1, beta2, share2, decay, eps, step_size, later_steps, longest, largest_ratio = trace.scalars(10)
        if self.decays_through_gradient:
            grad = fma(weight, decay, grad)
        else:
            weight = weight * decay

        first = fma(grad, share1, moments[0].value * beta1)
        second = fma(grad * share2, grad, moments[1].value * beta2)
        # A step changes the second moment by far less than one level, so rounding to nearest would stall it.
        moments[1].store(second, trace.stochastic())
        if self.amsgrad:
            second = maximum(second, moments[2].value)
            moments[2].store(second)
        denominator = sqrt(second) + eps

        lost = store_momentum(moments[0], first, grad)
        if not all(moment.is_exact for moment in moments):
            # Beyond the largest ratio, the second moment must have been rounded too far down.
            bound = maximum(minimum(abs(first), denominator * largest_ratio), denominator * longest)
            first = clamp(fma(lost, later_steps, first), -bound, bound)
        return fma(first / denominator, step_size, weight)


def _largest_ratio(beta1: float, beta2: float, step: Number) -> Number:
    """The most that exact moments can give for |m| / √v, whatever the gradients: the Cauchy-Schwarz inequality."""
    if beta1**2 >= beta2:  # the ratio then grows for as long as a gradient stays away
        return math.inf
    fading = beta1**2 / beta2
    return (1 - beta1) * ((1 - fading**step) / (1 - fading) / (1 - beta2)) ** 0.5


class _Adam(FusedOptimizer):
    _rule = AdamRule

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
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, defaults | {"decoupled_weight_decay": decoupled_weight_decay}, **options)


class _AdamW(_Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in stock AdamW, whatever was loaded
            group["decoupled_weight_decay"] = True


class Adam8bit(_Adam):
    """`torch.optim.Adam` with 8-bit state."""

    _state_format = "8bit"


class AdamFp8(_Adam):
    """`torch.optim.Adam` with FP8 state."""

    _state_format = "fp8"


class Adam4bit(_Adam):
    """`torch.optim.Adam` with 4-bit state."""

    _state_format = "4bit"


class AdamW8bit(_AdamW):
    """`torch.optim.AdamW` with 8-bit state."""

    _state_format = "8bit"


class AdamWFp8(_AdamW):
    """`torch.optim.AdamW` with FP8 state."""

    _state_format = "fp8"


class AdamW4bit(_AdamW):
    """`torch.optim.AdamW` with 4-bit state."""

    _state_format = "4bit"
