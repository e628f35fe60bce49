"""What an optimizer has to say to get a fused step on every back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from lowbit.formats.expr import Expr
from lowbit.formats.noise import Rounding
from lowbit.kernels.program import Slot, Trace

Group = dict[str, Any]
Number = Any  # a float, or in capturable mode a tensor on the device


class Rule(ABC):
    """An update rule. Subclasses are frozen dataclasses of the options that change the compiled code."""

    counts_steps: ClassVar[bool] = False  # whether other implementations save a "step" too

    @classmethod
    @abstractmethod
    def of(cls, group: Group) -> Rule:
        """Raise ValueError if the group's options are invalid."""

    @property
    @abstractmethod
    def moments(self) -> dict[str, bool]:
        """The keys of the state, each with whether it is signed."""

    @abstractmethod
    def scalars(self, group: Group, lr: Number, step: Number) -> tuple[Number, ...]:
        """The numbers that `apply` gets from `trace.scalars`. They can change without compiling anything."""

    @abstractmethod
    def apply(self, trace: Trace, weight: Expr, grad: Expr, *moments: Slot) -> Expr:
        """Store the new moments, and return the new weight."""


def store_momentum(slot: Slot, momentum: Expr, target: Expr) -> Expr:
    """Store a momentum that is moving toward `target`, and return what rounding took from it.

    That error would have moved the weight in later steps. A rule that applies it at once does not accumulate it.
    """
    # Rounded to nearest, a decaying momentum would come back to the same level for ever.
    is_decaying = abs(target) * 4.0 < abs(momentum)
    return momentum - slot.store(momentum, Rounding(toward_zero=is_decaying))


def require_non_negative(group: Group, *names: str) -> None:
    for name in names:
        is_on_device = not getattr(group[name], "is_cpu", True)  # reading it would wait for the device
        if not is_on_device and not float(group[name]) >= 0:
            raise ValueError(f"{name} must be zero or more, not {group[name]}.")


def require_betas(group: Group) -> None:
    if len(group["betas"]) != 2 or not all(0 <= float(beta) < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers from 0 up to but excluding 1, not {group['betas']}.")
