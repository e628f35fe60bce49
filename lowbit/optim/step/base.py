"""What all low-bit optimizers share: the frame of a step, and loading."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.interrupts import deferring_interrupts
from lowbit.kernels.backends import backend_for
from lowbit.optim.params import Group, ParamRange, param_ranges, param_refs, renew_seed
from lowbit.optim.peer_options import REMEMBERED_OVERRIDES, registered_for
from lowbit.optim.state import masters
from lowbit.optim.state.loader import Loader
from lowbit.optim.state.placement import wait_for_offloaded_state
from lowbit.optim.state.store import LowBitStore, StateStore, StockStore
from lowbit.optim.step.control import GradientControl
from lowbit.optim.step.driver import Step, step_params
from lowbit.optim.step.offloaded_gradients import host_gradients_of

_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


@compat.asked_by_grad_scaler(lambda optimizer: optimizer._lowbit_unscales())
class LowBitOptimizer(torch.optim.Optimizer):
    """Everything that a step depends on lives in `param_groups` and `state`, which alone get saved or copied.

    `quantize_optimizer_` puts this class in front of other people's, so its own methods have names that cannot clash.
    """

    def _lowbit_store(self) -> LowBitStore:
        raise NotImplementedError

    def _lowbit_update(self, step: Step, ranges: Sequence[ParamRange]) -> None:
        """Step those of these parameters that have gradients."""
        raise NotImplementedError

    def _lowbit_evaluate(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            return closure()

    def _lowbit_method(self) -> str:
        """How a step runs, for the memory report."""
        chosen = {(x.device, group.get("fused")) for group in self.param_groups for x in group["params"]}
        if all(fused is not False and backend_for(device).is_fused for device, fused in chosen):
            return "as fused kernels"
        return "in plain PyTorch, as it has fused=False or its device has no kernels"

    def _lowbit_is_fused(self) -> bool:
        return True

    def _lowbit_unscales(self) -> bool:
        """Whether `step` unscales and skips for `GradScaler`, which otherwise waits for the device to decide.

        Hooks and subclasses that read the gradients expect them unscaled. Lightning would refuse to clip them.
        But `GradScaler` refuses FP16 gradients.
        """
        has_readers = compat.own_step(type(self)) is not LowBitOptimizer.step or compat.has_step_hooks(self)
        has_readers |= "lightning" in sys.modules or "pytorch_lightning" in sys.modules
        if self._lowbit_is_fused() and not has_readers:
            return True
        gradients = (param.grad for group in self.param_groups for param in group["params"])
        return any(gradient is not None and gradient.dtype == torch.float16 for gradient in gradients)

    def __getstate__(self) -> dict[str, Any]:
        """bitsandbytes' overrides are tied to live objects, so a copy has to take them along."""
        params = (param for group in self.param_groups for param in group["params"])
        overrides = {param: found for param in params if (found := registered_for(self, param))}
        return super().__getstate__() | ({REMEMBERED_OVERRIDES: overrides} if overrides else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for param, own in self.state.items():
            if isinstance(param, Tensor):
                masters.link(param, own)

    def add_param_group(self, param_group: Group) -> None:
        """As in PyTorch. A group that lowbit cannot step is refused, and is not added."""
        super().add_param_group(param_group)
        try:
            store, added = self._lowbit_store(), param_ranges(self)[-1]
            store.check_group(added.group)
            for ref in added.refs():
                if ref.param.requires_grad:
                    store.check_param(ref)
            renew_seed(added.group)
        except BaseException:
            self.param_groups.pop()
            raise

    @compat.outside_compile
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Call `closure` first, if there is one, and return its result."""
        loss = None if closure is None else self._lowbit_evaluate(closure)
        with _asked_by_grad_scaler(self) as control:
            if held := host_gradients_of(self):
                with deferring_interrupts():
                    for ranges in held.in_turn(self):
                        step_params(self, ranges, control)
            else:
                step_params(self, param_ranges(self), control)
        wait_for_offloaded_state(self)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch. Quantized state stays quantized, and offloaded state stays on the host."""
        wait_for_offloaded_state(self)
        for ref in param_refs(self):
            masters.refresh(ref, self.state.get(ref.param, {}))
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state from a lowbit or a stock optimizer, into this one's own formats and devices."""
        wait_for_offloaded_state(self)
        # The stock method would cast every tensor to its parameter's dtype, so it only gets the groups.
        loader = Loader(self._lowbit_store())
        with (
            deferring_interrupts(),
            self.register_load_state_dict_pre_hook(lambda _, saved: loader.check(saved)),
            self.register_load_state_dict_post_hook(lambda _: loader.install(), prepend=True),
        ):
            super().load_state_dict(state_dict)


@contextmanager
def _asked_by_grad_scaler(optimizer: LowBitOptimizer) -> Iterator[GradientControl]:
    """It sets two attributes around its call of `step`. They are hidden, or a stock step would use them too."""
    own = vars(optimizer)
    asked = {name: own.pop(name) for name in _SCALER_ATTRIBUTES if name in own} if "found_inf" in own else {}
    scale, found_inf = map(asked.get, _SCALER_ATTRIBUTES)  # there is no scale if `unscale_` was called before
    try:
        multiplier = None if scale is None else scale.reciprocal().reshape(())
        yield GradientControl(multiplier, found_inf if isinstance(found_inf, Tensor) else None)
    finally:
        own.update(asked)


def store_of(optimizer: torch.optim.Optimizer) -> StateStore:
    return optimizer._lowbit_store() if isinstance(optimizer, LowBitOptimizer) else StockStore(optimizer)


def method_of(optimizer: torch.optim.Optimizer) -> str:
    return optimizer._lowbit_method() if isinstance(optimizer, LowBitOptimizer) else "as it does without lowbit"


def unwrapped(optimizer: Any) -> Any:
    """Trainers wrap an optimizer in one of their own, which shares its state."""
    inner = getattr(optimizer, "optimizer", None)
    is_wrapper = isinstance(inner, torch.optim.Optimizer) and inner.state is optimizer.state
    return unwrapped(inner) if is_wrapper else optimizer
