"""SGD with momentum, as `torch.optim.SGD` defines it."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.ir import Expr, fma
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.fused import FusedOptimizer, Group, Number, Rule, StateSpec, arguments_in, store_momentum
from lowbit.optim.options import require_momentum, require_non_negative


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
        *,
        maximize: bool = False,
        state_format: str | None = None,
        state_formats: dict[str, str] | None = None,
        block_size: int | None = None,
        master_weight_bits: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        offload: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        is_paged: bool = False,
        min_8bit_size: int | None = None,
        optim_bits: int | None = None,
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
        super().__init__(params, arguments_in(locals()))


class SGD8bit(_SGD):
    """`torch.optim.SGD` with 8-bit momentum.

    Example:
        >>> optimizer = lowbit.optim.SGD8bit(model.parameters(), lr=0.1, momentum=0.9)
    """

    default_format = "8bit"


class SGDFp8(_SGD):
    """`torch.optim.SGD` with FP8 momentum.

    Example:
        >>> optimizer = lowbit.optim.SGDFp8(model.parameters(), lr=0.1, momentum=0.9)
    """

    default_format = "fp8"


class SGD4bit(_SGD):
    """`torch.optim.SGD` with 4-bit momentum.

    Example:
        >>> optimizer = lowbit.optim.SGD4bit(model.parameters(), lr=0.1, momentum=0.9)
    """

    default_format = "4bit"
