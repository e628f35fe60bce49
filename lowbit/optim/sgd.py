"""SGD with momentum, as `torch.optim.SGD` defines it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.ir import Expr, fma
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.options import require_momentum, require_non_negative
from lowbit.optim.params import Group
from lowbit.optim.state.spec import StateSpec
from lowbit.optim.step.fused_optimizer import FusedOptimizer
from lowbit.optim.step.keywords import SharedOptions
from lowbit.optim.step.rule import Number, Rule, store_momentum
from lowbit.optim.step.stock_steps import replaces_step_of


@dataclass(frozen=True)
class SGDRule(Rule):
    nesterov: bool
    has_momentum: bool

    family = "SGD"

    @classmethod
    def of(cls, group: Group) -> SGDRule:
        require_non_negative(group, "lr", "weight_decay")
        require_momentum(group)
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise ValueError("nesterov=True needs a momentum and no dampening.")
        return cls(bool(group["nesterov"]), bool(group["momentum"]))

    @classmethod
    def can_replace(cls, group: Group) -> bool:
        grads = (getattr(param, "grad", None) for param in group["params"])  # a saved group has numbers
        has_sparse = any(grad is not None and grad.is_sparse for grad in grads)
        return group["momentum"] < 1 and not has_sparse

    @property
    def state(self) -> dict[str, StateSpec]:
        return {"momentum_buffer": StateSpec()} if self.has_momentum else {}

    def scalars(self, group: Group, lr: Number, step: Number) -> dict[str, Number]:
        momentum = float(group["momentum"])
        return {
            "step_size": -lr,
            "weight_decay": float(group["weight_decay"]),
            "momentum": momentum,
            "gradient_share": 1 - (step > 1) * float(group["dampening"] if momentum else 0),
            "horizon": 1 / (1 - momentum),  # a steady gradient builds up this many times itself
            "later_steps": momentum ** (1 + self.nesterov) / (1 - momentum),
        }

    def apply(self, trace: Trace, weight: Expr, grad: Expr, momentum_buffer: Slot | None = None) -> Expr:
        scalars = trace.scalars
        grad = fma(weight, scalars.weight_decay, grad)
        if momentum_buffer is None:
            return fma(grad, scalars.step_size, weight)
        velocity = fma(grad, scalars.gradient_share, momentum_buffer.value * scalars.momentum)
        lost = store_momentum(momentum_buffer, velocity, grad * scalars.horizon)
        direction = fma(velocity, scalars.momentum, grad) if self.nesterov else velocity
        if not momentum_buffer.is_exact:
            direction = fma(lost, scalars.later_steps, direction)
        return fma(direction, scalars.step_size, weight)


replaces_step_of(torch.optim.SGD, SGDRule)


class _SGD(FusedOptimizer):
    rule_class = SGDRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[SharedOptions],
    ) -> None:
        """Each step updates the weight w with the gradient g:

            g = g + weight_decay * w
            m = momentum * m + (1 - dampening) * g
            w = w - lr * (g + momentum * m if nesterov else m)

        Args:
            params: Parameters, or groups of them. A group may set any of the other arguments for itself.
            lr: The learning rate.
            momentum: How much of m each step keeps. It must be below 1.
            dampening: The share of g that m leaves out, from the second step on.
            weight_decay: The L2 penalty.
            nesterov: Use Nesterov's momentum.
        """
        own = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, own | {"nesterov": nesterov}, **options)


class SGD8bit(_SGD, format="8bit"):
    """`torch.optim.SGD` with 8-bit momentum."""


class SGDFp8(_SGD, format="fp8"):
    """`torch.optim.SGD` with FP8 momentum."""


class SGD4bit(_SGD, format="4bit"):
    """`torch.optim.SGD` with 4-bit momentum."""
