"""What lowbit knows about other optimizers. It needs to know none of this to run one correctly."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.params import Group

# How much an optimizer's `step` is shown at a time, and so how much of its state is in FP32 at once.
GRANULARITIES = ("chunk", "parameter", "all")


def _keep_variance_positive(state: dict[str, Tensor]) -> None:
    """Centered RMSprop takes the root of this difference, which separate roundings can make negative."""
    if "grad_avg" in state:
        state["square_avg"].clamp_min_(state["grad_avg"].square().mul_(1 + 2**-6))


class OptimizerTraits(NamedTuple):
    granularity: str | None = None
    exact_keys: tuple[str, ...] | None = None  # state that holds weights or learning rates, if that is known
    non_negative_keys: tuple[str, ...] | None = None  # if known, this spares deciding it for each block
    repair: Callable[[dict[str, Tensor]], None] | None = None  # runs on state that was just decoded
    is_recordable: bool = False  # its step is known to become one kernel
    divisors: tuple[str, ...] = ()  # state that other state is divided by
    fp32_keys: tuple[str, ...] = ()  # state that the class is known to be too sensitive to


_NON_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "sum", "variance", "step_size")
_ELEMENTWISE = OptimizerTraits("chunk", (), _NON_NEGATIVE, is_recordable=True)
_STOCK = {
    **dict.fromkeys(["Adagrad", "Adam", "AdamW", "SGD"], _ELEMENTWISE),
    **dict.fromkeys(["Adadelta", "Adamax", "NAdam", "RAdam"], _ELEMENTWISE._replace(divisors=_NON_NEGATIVE)),
    **dict.fromkeys(["Adafactor", "Muon"], OptimizerTraits("parameter", (), _NON_NEGATIVE)),
    "SparseAdam": OptimizerTraits("parameter", (), _NON_NEGATIVE, divisors=_NON_NEGATIVE),
    "ASGD": OptimizerTraits("chunk", ("ax",), _NON_NEGATIVE, is_recordable=True),
    "Rprop": OptimizerTraits("chunk", ("step_size",), _NON_NEGATIVE),
    "RMSprop": OptimizerTraits("chunk", (), _NON_NEGATIVE, _keep_variance_positive, is_recordable=True),
}
# By the class's name. With these keys in 8 bits, `benchmarks.quality.census` ends over 5% from the same class in FP32.
_SENSITIVE: dict[str, tuple[str, ...]] = {"AdamMini": ("m",), "DAdaptAdan": ("previous_grad",), "VSGD": ("bg",)}


@functools.cache
def traits_of(cls: type) -> OptimizerTraits:
    """A subclass inherits the traits unless it has a `step` of its own."""
    owner = next(base for base in cls.__mro__ if "step" in vars(base) and not _only_adds_hooks(base))
    known = (traits for name, traits in _STOCK.items() if getattr(torch.optim, name, None) is owner)
    return next(known, OptimizerTraits(fp32_keys=_SENSITIVE.get(owner.__name__, ())))


def _only_adds_hooks(cls: Any) -> bool:
    return any(hasattr(base, "step") and compat.own_step(base) is compat.own_step(cls) for base in cls.__bases__)


@functools.cache
def _needs_closure(cls: type) -> bool:
    closure = inspect.signature(compat.own_step(cls)).parameters.get("closure")
    return issubclass(cls, torch.optim.LBFGS) or (closure is not None and closure.default is inspect.Parameter.empty)


@functools.cache
def takes_closure(cls: type) -> bool:
    return list(inspect.signature(compat.own_step(cls)).parameters)[1:2] == ["closure"]


def check_supported(cls: type, group: Group) -> None:
    name = cls.__name__
    if _needs_closure(cls):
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


def may_divide(state: Tensor) -> bool:
    """Whether this state is non-negative, as a second moment is."""
    return not state.is_meta and bool((state >= 0).all())
