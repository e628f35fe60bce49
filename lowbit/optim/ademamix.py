"""AdEMAMix (Pagliardini et al., 2024, "The AdEMAMix Optimizer: Better, Faster, Older")."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.ir import Expr, fma
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.adam import AdamRule, adam_ratio
from lowbit.optim.options import require_betas, require_non_negative
from lowbit.optim.params import Group
from lowbit.optim.state.spec import StateSpec
from lowbit.optim.step.fused_optimizer import FusedOptimizer
from lowbit.optim.step.keywords import SharedOptions
from lowbit.optim.step.rule import Number, Rule


@dataclass(frozen=True)
class AdEMAMixRule(Rule):
    family = "AdEMAMix"
    counts_steps = True
    state = {"exp_avg": StateSpec(), "exp_avg_sq": StateSpec(signed=False), "exp_avg_slow": StateSpec()}

    @classmethod
    def of(cls, group: Group) -> AdEMAMixRule:
        require_non_negative(group, "lr", "eps", "weight_decay", "alpha")
        require_betas(group, 3)
        for name in ("t_alpha", "t_beta3"):
            if group[name] is not None and not group[name] > 0:
                raise ValueError(f"{name} must be a number of steps above zero, or None, not {group[name]}.")
        if group["t_beta3"] and not (group["betas"][0] and group["betas"][2]):
            raise ValueError("t_beta3 needs the first and the third beta to be above zero. Leave it out.")
        return cls()

    def scalars(self, group: Group, lr: Number, step: Number) -> dict[str, Number]:
        beta1, beta2, beta3 = map(float, group["betas"])
        if group["t_beta3"]:  # its half-life grows evenly from beta1's
            share = _progress(step, group["t_beta3"])
            beta3 = math.e ** (1 / ((1 - share) / math.log(beta1) + share / math.log(beta3)))
        alpha = group["alpha"] * (_progress(step, group["t_alpha"]) if group["t_alpha"] else 1)
        own = {"one_minus_beta3": 1 - beta3, "slow_share": alpha * (1 - beta1**step)}
        return AdamRule(False, False).scalars(group | {"betas": (beta1, beta2)}, lr, step) | own

    def apply(
        self, trace: Trace, weight: Expr, grad: Expr, exp_avg: Slot, exp_avg_sq: Slot, exp_avg_slow: Slot
    ) -> Expr:
        scalars = trace.scalars
        ratio, inverse = adam_ratio(trace, grad, exp_avg, exp_avg_sq)
        slow = fma(grad - exp_avg_slow.value, scalars.one_minus_beta3, exp_avg_slow.value)
        exp_avg_slow.store(slow, trace.stochastic())  # a step changes it by far less than one level
        return fma(fma(slow * scalars.slow_share, inverse, ratio), scalars.step_size, weight * scalars.shrinkage)


def _progress(step: Number, length: float) -> Number:
    """`min(step / length, 1)`, also for a tensor."""
    return (step / length + 1 - abs(step / length - 1)) / 2


class AdEMAMix8bit(FusedOptimizer):
    """AdamW with a second, slow momentum, and 3 bytes of state for each weight."""

    rule_class = AdEMAMixRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[SharedOptions],
    ) -> None:
        """Each step updates the weight w with the gradient g, where m and v are Adam's corrected moments:

            slow = beta3 * slow + (1 - beta3) * g
            w = (1 - lr * weight_decay) * w - lr * (m + alpha * slow) / (sqrt(v) + eps)

        Args:
            params: Parameters, or groups of them. A group may set any of the other arguments for itself.
            lr: The learning rate.
            betas: How much of m, of v and of the slow momentum each step keeps.
            alpha: The slow momentum's weight in the step.
            t_alpha, t_beta3: The steps over which alpha grows from zero, and beta3 from beta1. None starts them whole.
            eps: Keeps the step finite where v is zero.
            weight_decay: The share of the weight that a step removes, over `lr`.
        """
        own = {"lr": lr, "betas": betas, "alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3, "eps": eps}
        super().__init__(params, own | {"weight_decay": weight_decay}, **options)
