"""Steps each parameter as soon as its gradient is complete, so that the gradients never all exist at once."""

from __future__ import annotations

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.gradient_hooks import GradientHooks, weakly
from lowbit.interrupts import Deferral
from lowbit.notices import warn_once
from lowbit.optim.converted.traits import check_supported, traits_of
from lowbit.optim.hooks.clipping import PendingClip, RunningClip
from lowbit.optim.hooks.rehearsal import Rehearsal
from lowbit.optim.params import ParamRange, ParamRef, param_refs, restrict_params
from lowbit.optim.step.base import LowBitOptimizer, unwrapped
from lowbit.optim.step.control import GradientControl
from lowbit.optim.step.driver import step_params
from lowbit.optim.step.fused_step import step_as_planned
from lowbit.optim.step.offloaded_gradients import host_gradients_of
from lowbit.tensor.writes import before_step

_NO_SCALER = "GradScaler cannot work with step_in_backward. Train in BF16, or use quantize_gradients_."
_SEVERAL_PASSES = (
    "Call step() after each backward pass, or run all but the last under `with handle.accumulate():`, "
    "and checkpoint with use_reentrant=False."
)


def step_in_backward(optimizer: torch.optim.Optimizer, *, max_norm: float | None = None) -> StepInBackward:
    """Update each parameter during `backward()`, and free its gradient. The training loop can stay as it is.

    The first iteration's gradients are held until `step()`. If the loop clips them or runs several backward passes,
    it goes on stepping there, and warns.

    Args:
        optimizer: A lowbit, converted or stock optimizer that treats each parameter on its own, or accelerate's
            wrapper around one, whose accumulation is then followed.
        max_norm: Clip here, in place of the loop's own `clip_grad_norm_`. Each gradient is multiplied by
            `min(1, max_norm / max(recent norm, norm of this step's gradients so far))`, with the smaller of the last
            two steps' norms as the recent one. A non-finite gradient is skipped.
            `math.inf` says that the loop only measures the norm. None does not measure it.

    Example:
        >>> optimizer = lowbit.optim.AdamW8bit(model.parameters())
        >>> handle = lowbit.step_in_backward(optimizer, max_norm=1.0)
        >>> model(torch.randn(4, 256)).sum().backward()
        >>> optimizer.step()
        >>> bool(handle.grad_norm > 0)
        True
        >>> handle.remove()
    """
    if max_norm is not None and (isinstance(max_norm, bool) or not isinstance(max_norm, Real) or not max_norm > 0):
        raise ValueError(f"max_norm must be a number above zero, not {max_norm!r}. math.inf turns clipping off.")
    wrapper, optimizer = optimizer, unwrapped(optimizer)
    if wrapper is not optimizer and getattr(wrapper, "scaler", None) is not None:
        raise RuntimeError(_NO_SCALER)
    if steps_in_backward(optimizer):
        raise RuntimeError("This optimizer already steps in backward. Call remove() on the earlier handle.")
    if host_gradients_of(optimizer):
        raise RuntimeError("step_in_backward leaves no gradients to offload. Leave out offload_gradients=True.")
    check_supported(type(optimizer), {})
    if not can_step_alone(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} may need all gradients at once, or count its calls. If it treats each "
            "parameter on its own, say so first with quantize_optimizer_(..., granularity='parameter')."
        )
    return StepInBackward(optimizer, max_norm, getattr(wrapper, "gradient_state", None))


def steps_in_backward(optimizer: torch.optim.Optimizer) -> bool:
    return any(getattr(hook, "__self__", None).__class__ is _Stepper for hook in compat.step_pre_hooks(optimizer))


def can_step_alone(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is known to treat each parameter on its own."""
    cls: type = type(optimizer)
    is_low_bit = isinstance(optimizer, LowBitOptimizer)
    return (optimizer.defaults.get("granularity", "parameter") if is_low_bit else traits_of(cls).granularity) not in (
        None,
        "all",
    )


class StepInBackward:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float | None = None, schedule: Any = None) -> None:
        self._optimizer, self._stepper = optimizer, _Stepper(optimizer, max_norm, schedule)

    @property
    def grad_norm(self) -> Tensor | None:
        """The global norm of the latest step's gradients, before clipping. None without `max_norm`."""
        return self._stepper.clip.norm if self._stepper.clip else None

    @property
    def is_active(self) -> bool:
        """False once the first iteration has shown that the loop needs its gradients until `step()`."""
        return self._stepper.is_active

    def fall_back_silently(self) -> None:
        """For callers that have another way to save the gradients' memory, and do not clip in the first iteration."""
        self._stepper.fall_back_silently()

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in here only add to the gradients. The next one outside, or `step()`, applies them."""
        before, self._stepper.is_accumulating = self._stepper.is_accumulating, True
        try:
            yield
        finally:
            self._stepper.is_accumulating = before

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        self._stepper.remove()


class _KeepAlive:
    """An attribute of a parameter that keeps an optimizer alive, and is not saved or copied with the parameter."""

    NAME = "_lowbit_optimizer"

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()


class _Stepper:
    """The hooks, which only the optimizer keeps alive.

    A script that never calls `step()` must hear that it has to, and may keep no reference to its optimizer. So until
    the first call, the parameters keep it alive through an ordinary attribute.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float | None, schedule: Any) -> None:
        """`schedule.sync_gradients` is a wrapper's way to say whether this backward pass is the last of a step."""
        self.is_accumulating = self._is_in_step = False
        self.is_active = self._warns = True
        self._rehearsal: Rehearsal | None = Rehearsal(shows_gradients=max_norm in (None, math.inf))
        self._deferral = Deferral(weakly(self._is_half_stepped))
        self.clip = None if max_norm is None else RunningClip(optimizer, float(max_norm))
        self._schedule = schedule
        self._optimizer = weakref.ref(optimizer)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._stepped: set[int] = set()
        self._refs: dict[int, ParamRef] = {}
        self._settings: dict[Any, Any] = {}  # of this iteration's fused steps
        self._hooks = GradientHooks("step_in_backward", weakly(self._step))
        self._scaler_flag = compat.let_grad_scaler_through(optimizer, True)
        self._optimizer_hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_load_state_dict_post_hook(self._watch_parameters),
        ]
        weakref.finalize(self, self._hooks.remove)
        self._watch_parameters(optimizer, True)
        for ref in self._refs.values():
            vars(ref.param)[_KeepAlive.NAME] = _KeepAlive(optimizer)

    def remove(self) -> None:
        self._stop_keeping_alive()
        if self._rehearsal:
            list(self._rehearsal.release())
        self._deferral.stop()
        self._hooks.remove()
        for hook in self._optimizer_hooks:
            hook.remove()
        compat.let_grad_scaler_through(self._optimizer(), self._scaler_flag)

    def fall_back_silently(self) -> None:
        self._warns = False
        if self._rehearsal:
            self._rehearsal.shows_gradients = True

    def _stop_keeping_alive(self) -> None:
        for ref in self._refs.values():
            if getattr(vars(ref.param).get(_KeepAlive.NAME), "optimizer", None) is self._optimizer():
                vars(ref.param).pop(_KeepAlive.NAME, None)

    @compat.skipping_subclass_functions
    def _watch_parameters(self, optimizer: torch.optim.Optimizer, takes_over: bool = False) -> None:
        """Loading replaces the groups. A parameter that is added or unfrozen later is stepped by `step()` at first."""
        self._refs, self._settings = {id(ref.param): ref for ref in param_refs(optimizer)}, {}
        self._hooks.watch((ref.param for ref in self._refs.values() if ref.param.requires_grad), takes_over)

    @compat.skipping_subclass_functions
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for ref in self._refs.values():
            ref.param.grad = None
        if self.clip:
            self.clip.end_step()
        self._is_in_step = False
        self._stepped.clear()
        self._settings.clear()
        self._deferral.stop()

    def _is_half_stepped(self) -> bool:
        has_more = compat.is_in_backward() or any(ref.param.grad is not None for ref in self._refs.values())
        return self._is_in_step or (bool(self._stepped) and has_more)

    def _step(self, param: Tensor) -> None:
        optimizer, ref = self._optimizer(), self._refs.get(id(param))
        is_accumulating = self.is_accumulating or not getattr(self._schedule, "sync_gradients", True)
        if not self.is_active or param.grad is None or optimizer is None or ref is None:
            return
        with self._lock:
            if id(param) in self._stepped or (self._rehearsal and self._rehearsal.holds(param)):
                self._note_second_pass(ref)
            elif not is_accumulating:
                compat.wait_for_offloaded(param.grad)
                self._take(optimizer, ref)

    def _take(self, optimizer: torch.optim.Optimizer, ref: ParamRef) -> None:
        if not self._stepped:
            self._examine_backward()
        if self._rehearsal:
            self._rehearsal.hold(ref, has_state=bool(optimizer.state.get(ref.param)))
            return
        if not self._stepped:
            self._deferral.start()
        self._stepped.add(id(ref.param))
        self._apply(optimizer, ref)

    def _note_second_pass(self, ref: ParamRef) -> None:
        if self._rehearsal and self._rehearsal.shows_gradients:
            self._fall_back("runs several backward passes before step()", _SEVERAL_PASSES)
        else:
            ref.param.grad = None
            raise RuntimeError(f"step_in_backward would update {ref} twice before step(). {_SEVERAL_PASSES}")

    def _fall_back(self, reason: str, remedy: str) -> None:
        self.is_active = False
        if self._warns:
            warn_once(f"This loop {reason}, so lowbit.step_in_backward steps in step(), and saves nothing. {remedy}")

    def _apply(self, optimizer: torch.optim.Optimizer, ref: ParamRef) -> None:
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
            pending = self.clip.control_for(optimizer, ref.param) if self.clip else None
            (self._apply_low_bit if isinstance(optimizer, LowBitOptimizer) else _apply_stock)(optimizer, ref, pending)
        ref.param.grad = None

    def _apply_low_bit(self, optimizer: torch.optim.Optimizer, ref: ParamRef, pending: PendingClip | None) -> None:
        """A group's options are checked for its first parameter in each iteration."""
        control: GradientControl | PendingClip = pending or GradientControl()
        if pending and ref.param.is_cpu and not ref.group.get("capturable"):
            multiplier, skip = map(float, pending.resolve())  # type: ignore[arg-type]
            if skip:
                return
            control, pending = GradientControl(multiplier), None
        kind = id(ref.group), ref.param.dim(), ref.param.device
        if not ((settings := self._settings.get(kind)) and step_as_planned(optimizer, ref, control, settings)):
            self._settings[kind] = step_params(optimizer, [ParamRange([ref.param], ref.group, ref.position)], control)
        if pending:
            pending.resolve()  # a step that did not ask must still count the norm

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError(_NO_SCALER)

        def then_apply_the_rest() -> Any:
            loss = closure()
            self._apply_the_rest(optimizer)
            return loss

        if closure:
            return (args[0], then_apply_the_rest, *args[2:]), {
                name: x for name, x in kwargs.items() if name != "closure"
            }
        self._apply_the_rest(optimizer)
        return None

    def _apply_the_rest(self, optimizer: torch.optim.Optimizer) -> None:
        """The last backward pass may have missed some parameters. `step` would apply their gradients unclipped."""
        self._stop_keeping_alive()
        self._watch_parameters(optimizer)
        self._is_in_step = True
        try:
            self._deferral.start()
            if self._rehearsal and any(self._rehearsal.holds(ref.param) for ref in self._refs.values()):
                self._end_rehearsal(optimizer, self._rehearsal)
            for ref in reversed(self._refs.values()) if self.clip else ():
                if ref.param.grad is not None:
                    self._apply(optimizer, ref)
        except BaseException:
            self._is_in_step = False
            self._deferral.stop()
            raise

    def _end_rehearsal(self, optimizer: torch.optim.Optimizer, rehearsal: Rehearsal) -> None:
        if self.is_active and (rehearsal.were_changed() if self.clip else rehearsal.were_written()):
            self._fall_back(
                "changes the gradients after backward, as clipping does",
                "Pass max_norm to clip during backward, or max_norm=math.inf if the loop only measures the norm.",
            )
        gradients = [ref.param.grad for ref in self._refs.values() if ref.param.grad is not None]
        if self.clip and gradients and not self.is_active:
            self.clip.foresee(optimizer, gradients)
        self._rehearsal, gradients = None, []
        for held in rehearsal.release():
            self._apply(optimizer, self._refs.get(id(held.param), held))

    def _examine_backward(self) -> None:
        if wrapper := self._hooks.reducing_wrapper():
            raise RuntimeError(
                f"step_in_backward would apply each rank's gradients before {wrapper} averages them. "
                "Use fully_shard, or remove the handle."
            )
        self._hooks.warn_if_compiled_whole()


def _apply_stock(optimizer: torch.optim.Optimizer, ref: ParamRef, pending: PendingClip | None) -> None:
    param: Any = ref.param
    control = pending.resolve() if pending else GradientControl()
    if control.skip:
        return
    if control.multiplier is not None:
        param.grad.mul_(control.multiplier)
    before_step(param)
    with restrict_params(optimizer, [ref.group], [[param]]):
        compat.own_step(type(optimizer))(optimizer)
