"""Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms")."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.formats.expr import Expr, fma, where
from lowbit.kernels.program import Slot, Trace
from lowbit.optim.fused import FusedOptimizer
from lowbit.optim.rule import Group, Number, Rule, require_betas, require_non_negative


@dataclass(frozen=True)
class LionRule(Rule):
    moments = {"exp_avg": True}

    @classmethod
    def of(cls, group: Group) -> LionRule:
        require_non_negative(group, "lr", "weight_decay")
        require_betas(group)
        return cls()

    def scalars(self, group: Group, lr: Number, step: Number) -> tuple[Number, ...]:
        beta1, beta2 = map(float, group["betas"])
        return -lr, 1 - lr * float(group["weight_decay"]), beta1, 1 - beta1, beta2, 1 - beta2

    def apply(self, trace: Trace, weight: Expr, grad: Expr, *moments: Slot) -> Expr:
        step_size, decay, beta1, share1, beta2, share2 = trace.scalars(6)
        blend = fma(grad, share1, moments[0].value * beta1)
        # A sign cannot make up for a rounding error, so the rounding has to be unbiased.
        moments[0].store(fma(grad, share2, moments[0].value * beta2), trace.stochastic())
        return fma(where(blend > 0.0, 1.0, where(blend < 0.0, -1.0, blend)), step_size, weight * decay)


class _Lion(FusedOptimizer):
    _rule = LionRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)


class Lion8bit(_Lion):
    """Lion with 8-bit momentum."""

    _state_format = "8bit"


class LionFp8(_Lion):
    """Lion with FP8 momentum."""

    _state_format = "fp8"


class Lion4bit(_Lion):
    """Lion with 4-bit momentum."""

    _state_format = "4bit"
