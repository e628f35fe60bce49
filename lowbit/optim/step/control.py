"""What clipping and loss scaling ask of a step."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class GradientControl(NamedTuple):
    """A tensor has one element, and may be on the parameters' device."""

    multiplier: float | Tensor | None = None  # applied to every gradient
    skip: Tensor | None = None  # if it is not zero, the step changes nothing and is not counted


class PendingControl(Protocol):
    """The control for one parameter on a GPU, before the kernel that computes it has run.

    A fused step lets that kernel write straight into its own scalars, and count the step. That saves launches.
    """

    shared: dict[Any, Any]  # what a step keeps here lasts until `optimizer.step()`

    def resolve(self) -> GradientControl:
        """Runs the kernel, unless it has run."""

    def write_into(self, multiplier: Tensor, skip: Tensor, count: Tensor) -> None:
        """In place of `resolve`."""
