"""Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms")."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.ir import Expr, fma, sign
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.options import require_betas, require_non_negative
from lowbit.optim.params import Group
from lowbit.optim.state.spec import StateSpec
from lowbit.optim.step.fused_optimizer import FusedOptimizer
from lowbit.optim.step.keywords import SharedOptions
from lowbit.optim.step.rule import Number, Rule


@dataclass(frozen=True)
class LionRule(Rule):
    family = "Lion"
    state = {"exp_avg": StateSpec()}

    @classmethod
    def of(cls, group: Group) -> LionRule:
        require_non_negative(group, "lr", "weight_decay")
        require_betas(group)
        return cls()

    def scalars(self, group: Group, lr: Number, step: Number) -> dict[str, Number]:
        beta1, beta2 = map(float, group["betas"])
        return {
            "step_size": -lr,
            "shrinkage": 1 - lr * float(group["weight_decay"]),
            "beta1": beta1,
            "beta2": beta2,
            "one_minus_beta1": 1 - beta1,
            "one_minus_beta2": 1 - beta2,
        }

    def apply(self, trace: Trace, weight: Expr, grad: Expr, exp_avg: Slot) -> Expr:
        scalars = trace.scalars
        blend = fma(grad, scalars.one_minus_beta1, exp_avg.value * scalars.beta1)
        # Lion steps by sign(m), so Adam's error feedback, which adds m's rounding error to the step, does not apply.
        exp_avg.store(fma(grad, scalars.one_minus_beta2, exp_avg.value * scalars.beta2), trace.stochastic())
        return fma(sign(blend), scalars.step_size, weight * scalars.shrinkage)


class _Lion(FusedOptimizer):
    rule_class = LionRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[SharedOptions],
    ) -> None:
        """Each step updates the weight w with the gradient g:

            w = (1 - lr * weight_decay) * w - lr * sign(beta1 * m + (1 - beta1) * g)
            m = beta2 * m + (1 - beta2) * g

        Args:
            params: Parameters, or groups of them. A group may set any of the other arguments for itself.
            lr: The learning rate, which is the length of every element's step.
            betas: The share of m in the step's direction, and how much of m each step keeps.
            weight_decay: The share of the weight that a step removes, over `lr`.
        """
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)


class Lion8bit(_Lion, format="8bit"):
    """Lion with 8-bit momentum."""


class LionFp8(_Lion, format="fp8"):
    """Lion with FP8 momentum."""


class Lion4bit(_Lion, format="4bit"):
    """Lion with 4-bit momentum."""
