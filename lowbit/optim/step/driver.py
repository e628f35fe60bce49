"""Runs every step, whichever way it computes: it checks, prepares, runs, and after a failure rolls back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.interrupts import deferring_interrupts
from lowbit.optim.params import ParamRange, ParamRef
from lowbit.optim.state.param_state import ParamState
from lowbit.optim.state.spec import MASTER, StateSpec
from lowbit.optim.step.control import GradientControl, PendingControl
from lowbit.tensor import access


class Step:
    """What an optimizer's `_lowbit_update` is given. It calls `check`, `prepare` and `finish`, in that order."""

    def __init__(self, store: Any, control: GradientControl | PendingControl) -> None:
        self.store, self.given_control = store, control
        self.fused_settings: Any = None  # those of its last fused plan
        self._unstepped: set[Tensor] = set()  # they had no state, and have not been stepped yet

    @property
    def control(self) -> GradientControl:
        given = self.given_control
        return given if isinstance(given, GradientControl) else given.resolve()

    @property
    def is_skipped(self) -> bool:
        """This waits for the device."""
        return self.control.skip is not None and bool(self.control.skip.item())

    def check(self, refs: Iterable[ParamRef]) -> None:
        """For all parameters, before the first is changed."""
        for ref in refs:
            self.store.check_param(ref)
            if self.is_first_for(ref):
                self._unstepped.add(ref.param)

    def is_first_for(self, ref: ParamRef) -> bool:
        return bool(self.store.optimizer.state.get(ref.param, {}).keys() <= {MASTER})

    def prepare(self, ref: ParamRef, declared: Mapping[str, StateSpec]) -> ParamState:
        """Create or convert its state, and its master or residual."""
        self.store.prepare(ref, declared)
        return ParamState(self.store, ref)

    def finish(self, params: list[Tensor], may_share_scales: bool = True) -> None:
        for param in params if may_share_scales else ():
            access.share_scales(compat.local(param))
        if self._unstepped:
            self._unstepped.difference_update(params)
        compat.bump_versions(params)

    def roll_back(self) -> None:
        """Drop the state of a first step that failed. A master stays, as the only copy of the initial values."""
        states = self.store.optimizer.state
        for param in self._unstepped:
            if MASTER in (state := states.pop(param, {})):
                states[param] = {MASTER: state[MASTER]}


def step_params(
    optimizer: Any, ranges: Sequence[ParamRange], control: GradientControl | PendingControl | None = None
) -> Any:
    """Step those of these parameters that have gradients, without the optimizer's hooks. Returns `fused_settings`."""
    store, control = optimizer._lowbit_store(), control or GradientControl()
    for each in ranges:
        store.check_group(each.group)
    if isinstance(control, GradientControl) and control.skip is not None and control.skip.is_cpu:
        if control.skip.item():
            return None
        control = control._replace(skip=None)
    step = Step(store, control)
    with torch.no_grad(), deferring_interrupts():
        try:
            optimizer._lowbit_update(step, ranges)
        except BaseException:
            step.roll_back()
            raise
    return step.fused_settings
