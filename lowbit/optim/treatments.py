"""What lowbit knows about other optimizers. It needs to know none of this to run one correctly."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.optim.rule import Group

# How much an optimizer's `step` is shown at a time, and so how much of its state is in FP32 at once.
GRANULARITIES = ("chunk", "parameter", "all")


def _keep_variance_positive(state: dict[str, Tensor]) -> None:
    """Centered RMSprop takes the root of this difference, which separate roundings can make negative."""
    if "grad_avg" in state:
        torch.maximum(state["square_avg"], state["grad_avg"].square().mul_(1 + 2**-6), out=state["square_avg"])


class Treatment(NamedTuple):
    granularity: str = "all"
    exact_keys: tuple[str, ...] | None = None  # state that holds weights or learning rates, if that is known
    non_negative_keys: tuple[str, ...] | None = None  # if known, this spares deciding it for each block
    repair: Callable[[dict[str, Tensor]], None] | None = None  # runs on state that was just decoded


_NON_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "sum", "variance", "step_size")
_ELEMENTWISE = Treatment("chunk", (), _NON_NEGATIVE)
_STOCK = {
    **dict.fromkeys(["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SGD"], _ELEMENTWISE),
    **dict.fromkeys(["Adafactor", "Muon", "SparseAdam"], Treatment("parameter", (), _NON_NEGATIVE)),
    "ASGD": Treatment("chunk", ("ax",), _NON_NEGATIVE),
    "Rprop": Treatment("chunk", ("step_size",), _NON_NEGATIVE),
    "RMSprop": Treatment("chunk", (), _NON_NEGATIVE, _keep_variance_positive),
}


def treatment_of(cls: type) -> Treatment:
    """A subclass inherits the treatment unless it has a `step` of its own."""
    owner = next(base for base in cls.__mro__ if "step" in vars(base) and not _only_adds_hooks(base))
    known = (treatment for name, treatment in _STOCK.items() if getattr(torch.optim, name, None) is owner)
    return next(known, Treatment())


def own_step(cls: Any) -> Callable[..., Any]:
    """The class's `step`, without the wrapper in which PyTorch runs the step hooks."""
    step = cls.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


def _only_adds_hooks(cls: Any) -> bool:
    return any(hasattr(base, "step") and own_step(base) is own_step(cls) for base in cls.__bases__)


def check_supported(optimizer: torch.optim.Optimizer, group: Group) -> None:
    name = type(optimizer).__name__
    closure = inspect.signature(own_step(type(optimizer))).parameters.get("closure")
    if isinstance(optimizer, torch.optim.LBFGS) or (closure and closure.default is inspect.Parameter.empty):
        raise TypeError(
            f"{name} cannot run in low bit: it calls the model while its step is under way, when the model "
            "does not have the new weights yet. Use it as it is."
        )
    if group.get("differentiable"):
        raise ValueError(f"Rounding has no gradient. Build {name} without differentiable=True.")
    if group.get("capturable"):
        raise ValueError(f"A converted optimizer cannot be captured. Build {name} without capturable=True.")


def resembles(state: Tensor, weight: Tensor) -> bool:
    """Whether this state is a copy or an average of the weights. Rounding it would round the weights."""
    size = max(float(state.norm()), float(weight.norm()))
    return float(torch.dist(state.reshape(-1), weight.reshape(-1))) < 0.75 * size
