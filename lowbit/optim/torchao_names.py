"""The names of `torchao.optim` that are not one of its six low-bit classes."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import ParamsT

from lowbit.optim import adam
from lowbit.optim.converted.conversion import quantize_optimizer_
from lowbit.optim.hooks.backward import can_step_alone
from lowbit.optim.options import MINIMAL_OFFLOADED_SIZE
from lowbit.optim.step.base import LowBitOptimizer
from lowbit.optim.step.offloaded_gradients import HostGradients


class _AdamW(adam._AdamW, format="fp32"):
    """`torch.optim.AdamW` with FP32 state, for BF16 and quantized weights, which it rounds stochastically.

    Example:
        >>> optimizer = lowbit.optim._AdamW(model.bfloat16().parameters(), lr=1e-5)
    """


class _RecognisesItsResults(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, LowBitOptimizer) and MINIMAL_OFFLOADED_SIZE in instance.defaults


class CPUOffloadOptimizer(metaclass=_RecognisesItsResults):
    """Build an optimizer whose state is in pinned host memory. Its step runs on the parameters' device.

    The result is that optimizer itself, not a wrapper, so schedulers, hooks and checkpoints need nothing special.

    Args:
        params: Parameters, or groups of them.
        optimizer_class: One of lowbit's classes, which keeps its format, or any other, whose state is then FP32.
        offload_gradients: Also move each gradient to the host as soon as it is complete. Clipping and accumulation
            fetch one at a time. `GradScaler` raises.
        minimal_size: Parameters with fewer elements keep their state and gradients on the device.
        kwargs: Passed to `optimizer_class`.

    Example:
        >>> optimizer = lowbit.optim.CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4)
    """

    def __new__(
        cls,
        params: ParamsT,
        optimizer_class: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
        *,
        offload_gradients: bool = False,
        minimal_size: int = 4096,
        **kwargs: Any,
    ) -> Any:
        if not callable(optimizer_class):
            raise TypeError(f"optimizer_class must be a class such as torch.optim.AdamW, not {optimizer_class!r}.")
        if offload_gradients not in (False, True):
            raise ValueError(f"offload_gradients must be True or False, not {offload_gradients!r}.")
        if isinstance(minimal_size, bool) or not isinstance(minimal_size, int | float) or not minimal_size >= 0:
            raise ValueError(f"minimal_size must be a number of elements, zero or more, not {minimal_size!r}.")
        if not kwargs.get("offload", True):
            raise ValueError("CPUOffloadOptimizer always offloads. For offload=False, call the class itself.")

        optimizer = optimizer_class(params, **kwargs)
        if not isinstance(optimizer, LowBitOptimizer):
            # torchao steps each parameter on its own, so a class that works there allows it.
            granularity = "parameter" if offload_gradients and not can_step_alone(optimizer) else None
            quantize_optimizer_(optimizer, "fp32", offload=True, granularity=granularity)
        if offload_gradients and not can_step_alone(optimizer):
            raise TypeError("offload_gradients=True steps one parameter at a time. Convert with that granularity.")
        for options in (optimizer.defaults, *optimizer.param_groups):
            options.update({"offload": True, MINIMAL_OFFLOADED_SIZE: minimal_size})
        if offload_gradients:
            HostGradients(optimizer, minimal_size)
        return optimizer

    def __init_subclass__(cls) -> NoReturn:
        raise TypeError("CPUOffloadOptimizer returns an optimizer of the class that it is given. Subclass that one.")
