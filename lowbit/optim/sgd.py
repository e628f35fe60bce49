"""SGD with momentum, as `torch.optim.SGD` defines it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.formats.expr import Expr, fma
from lowbit.kernels.program import Slot, Trace
from lowbit.optim.fused import FusedOptimizer
from lowbit.optim.rule import Group, Number, Rule, require_non_negative, store_momentum


@dataclass(frozen=True)
class SGDRule(Rule):
    nesterov: bool

    moments = {"momentum_buffer": True}

    @classmethod
    def of(cls, group: Group) -> SGDRule:
        require_non_negative(group, "lr", "weight_decay")
        if not 0 <= group["momentum"] < 1:
            raise ValueError(f"momentum must be from 0 up to but excluding 1, not {group['momentum']}.")
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise ValueError("nesterov=True needs a momentum and no dampening.")
        return cls(bool(group["nesterov"]))

    def scalars(self, group: Group, lr: Number, step: Number) -> tuple[Number, ...]:
        momentum = float(group["momentum"])
        share = 1 - (step > 1) * float(group["dampening"] if momentum else 0)
        later_steps = momentum ** (1 + self.nesterov) / (1 - momentum)
        return -lr, float(group["weight_decay"]), momentum, share, 1 / (1 - momentum), later_steps

    def apply(self, trace: Trace, weight: Expr, grad: Expr, *moments: Slot) -> Expr:
        step_size, decay, momentum, share, horizon, later_steps = trace.scalars(6)
        grad = fma(weight, decay, grad)
        velocity = fma(grad, share, moments[0].value * momentum)
        lost = store_momentum(moments[0], velocity, grad * horizon)
        direction = fma(velocity, momentum, grad) if self.nesterov else velocity
        return fma(direction if moments[0].is_exact else fma(lost, later_steps, direction), step_size, weight)


class _SGD(FusedOptimizer):
    _rule = SGDRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov}, **options)


class SGD8bit(_SGD):
    """`torch.optim.SGD` with 8-bit momentum."""

    _state_format = "8bit"


class SGDFp8(_SGD):
    """`torch.optim.SGD` with FP8 momentum."""

    _state_format = "fp8"


class SGD4bit(_SGD):
    """`torch.optim.SGD` with 4-bit momentum."""

    _state_format = "4bit"
