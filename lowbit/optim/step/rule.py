"""What an optimizer has to say to get a fused step on every back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from lowbit.formats.absmax import AbsmaxCodec
from lowbit.formats.noise import NEAREST, Rounding
from lowbit.ir import Expr, Promise, plus, reciprocal
from lowbit.kernels.trace import PackedSlot, Slot
from lowbit.optim.params import Group
from lowbit.optim.state.spec import StateSpec

Number = Any  # a float, or a tensor when the step count is on the device. So use arithmetic on it, and no `if`


class Rule(ABC):
    """An update rule. Subclasses are frozen dataclasses of the options that change the compiled code.

    Each has a method `apply(trace, weight, grad, **slots)`, with a slot for each key of `state`. It stores the new
    state and returns the new weight. It runs once, on expressions, and what it does is compiled.
    """

    family: ClassVar[str]  # checkpoints hold this name, and load only into the same family
    counts_steps: ClassVar[bool] = False  # whether other implementations save a "step" too
    apply: ClassVar[Callable[..., Expr]]

    @classmethod
    @abstractmethod
    def of(cls, group: Group) -> Rule:
        """Raise ValueError if the group's options are invalid."""

    @classmethod
    def can_replace(cls, group: Group) -> bool:
        """Whether it can step this group of the stock class that `replaces_step_of` names."""
        return True

    @property
    @abstractmethod
    def state(self) -> Mapping[str, StateSpec]:
        """The tensors that each parameter has, by their keys in `optimizer.state`."""

    @abstractmethod
    def scalars(self, group: Group, lr: Number, step: Number) -> dict[str, Number]:
        """The numbers that `apply` finds in `trace.scalars`. The first step is number 1."""


class CappedStep(NamedTuple):
    """A step that is the momentum over `denominator`, and no longer than `cap` when it makes good an error."""

    denominator: Expr
    length: Expr  # without that correction, and without its sign
    cap: Expr


def store_momentum(slot: Slot, momentum: Expr, target: Expr, step: CappedStep | None = None) -> Expr:
    """Store a momentum that is moving toward `target`, and return what rounding took from it.

    That error would have moved the weight in later steps. A rule that applies it at once does not accumulate it.
    """
    # A momentum decays by less than half a level in a step, so rounding to nearest would keep it there for ever.
    toward_zero = abs(target) * 4.0 < abs(momentum)
    if step is not None and isinstance(slot, PackedSlot) and isinstance(slot.codec, AbsmaxCodec):
        # An outlier spreads its block's levels. Rounding a small neighbour up to the next one is then an error that no
        # capped step can make good. Rounded down, the neighbour takes each gradient's whole effect at once.
        (scale,) = slot.codec.encode(momentum, slot.block_size, NEAREST).scales
        per_cap = reciprocal(step.cap, Promise.IN_RANGE)
        is_coarse = step.denominator < scale * (per_cap * (36.0 * slot.codec.smallest_level))
        toward_zero = toward_zero | (is_coarse & (step.length < step.cap * 0.25))
    return -plus(slot.store(momentum, Rounding(toward_zero=toward_zero)), -momentum)
