"""Clipping for a step that sees one gradient at a time, and so cannot know their global norm beforehand.

Each gradient is multiplied by `min(1, max_norm / max(recent norm, norm of this step's gradients so far))`. The
recent norm is the smaller of the last two steps', so that a spike does not shrink the step after it.
While the norm changes slowly that is ordinary clipping, one step late. In a spike it is the running norm that acts:
the clipped gradients of a step with the norm N have a norm of at most `max_norm * sqrt(1 + 2 * ln(N / floor))`,
where `floor` is the larger of `max_norm` and the recent norm.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.ir import Expr, fma, is_finite, maximum, minimum, sqrt, where
from lowbit.kernels.dispatch import run_on_numbers
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.step.control import GradientControl
from lowbit.optim.step.counters import next_count
from lowbit.tensor import QuantizedTensor

# They live in the optimizer's first group, so that they are saved and a resume is exact.
LAST_NORM, EARLIER_NORM = "last_grad_norm", "earlier_grad_norm"
_EPSILON = 1e-6  # as in `clip_grad_norm_`


class RunningClip:
    """All norms stay on the device, so the host never waits for one."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        self.max_norm = max_norm
        self.norm: Tensor | None = None  # of the latest step's gradients, non-finite ones included
        self.shared: dict[Any, Any] = {}
        self._running: dict[str, Tensor] = {}  # the inputs of `_clip`, during a step
        for key in (LAST_NORM, EARLIER_NORM):
            optimizer.param_groups[0].setdefault(key, torch.zeros((), dtype=torch.float32, device="cpu"))

    def control_for(self, optimizer: torch.optim.Optimizer, param: Tensor) -> PendingClip:
        return PendingClip(self, optimizer.param_groups[0], _norm_of(param.grad))

    @torch.no_grad()
    def foresee(self, optimizer: torch.optim.Optimizer, gradients: list[Tensor]) -> None:
        """Where all of a step's gradients exist at once, it is clipped by its own norm."""
        norms = [_norm_of(gradient).float().cpu() for gradient in gradients]
        optimizer.param_groups[0].update(
            dict.fromkeys((LAST_NORM, EARLIER_NORM), torch.stack(norms).nan_to_num(0, 0).norm())
        )

    def end_step(self) -> None:
        self._running, self.shared = {}, {}

    def results_on(self, device: torch.device) -> list[Tensor]:
        """For a multiplier and a skip flag. Each parameter's step has read them before the next one's are written."""
        if device not in self.shared:
            self.shared[device] = [torch.empty((), dtype=torch.float32, device=device) for _ in range(2)]
        return self.shared[device]

    def add(self, group: dict[str, Any], norm: Tensor, results: dict[str, Tensor]) -> None:
        """One launch, which adds a gradient's norm and fills in `results`."""
        if not self._running:
            last, earlier = (_number_on(norm.device, group.get(key, 0.0)) for key in (LAST_NORM, EARLIER_NORM))
            given = {"limit": self.max_norm, "total": 0.0, "finite": 0.0}
            self._running = {name: _number_on(norm.device, value) for name, value in given.items()}
            self._running["last"], group[EARLIER_NORM] = last.minimum(earlier).where(earlier > 0, last), last
        if self._running["total"].device != norm.device:
            self._running = {name: value.to(norm.device) for name, value in self._running.items()}
        run_on_numbers(_clip, {"norm": norm, **self._running, **results})
        self.norm, group[LAST_NORM] = self._running["total"], self._running["finite"]


class PendingClip:
    """A `PendingControl`."""

    def __init__(self, clip: RunningClip, group: dict[str, Any], norm: Tensor) -> None:
        self.shared, self._clip, self._group, self._norm = clip.shared, clip, group, norm
        self._control: GradientControl | None = None

    def resolve(self) -> GradientControl:
        if self._control is None:
            self._run(*self._clip.results_on(self._norm.device))
        assert self._control is not None
        return self._control

    def write_into(self, multiplier: Tensor, skip: Tensor, count: Tensor) -> None:
        self._run(multiplier, skip, count=count)

    def _run(self, multiplier: Tensor, skip: Tensor, **others: Tensor) -> None:
        self._clip.add(self._group, self._norm, {"multiplier": multiplier, "skip": skip, **others})
        self._control = GradientControl(multiplier, skip)


def _clip(trace: Trace, norm: Slot, limit: Slot, last: Slot, total: Slot, finite: Slot, **results: Slot) -> None:
    is_sound = is_finite(norm.value)
    total.store(_hypot(total.value, norm.value))
    so_far = finite.store(_hypot(finite.value, where(is_sound, norm.value, 0.0)))
    results["multiplier"].store(minimum(limit.value / (maximum(so_far, last.value) + _EPSILON), 1.0))
    results["skip"].store(where(is_sound, 0.0, 1.0))
    if count := results.get("count"):
        count.store(where(is_sound, next_count(count.value), count.value))


def _hypot(x: Expr, y: Expr) -> Expr:
    """Of two norms, whose squares may overflow."""
    larger = where(x < y, y, x)
    ratio = where(x < y, x, y) / larger
    return where(is_finite(x) & is_finite(y) & (larger != 0.0), larger * sqrt(fma(ratio, ratio, 1.0)), x + y)


def _number_on(device: torch.device, value: Any) -> Tensor:
    """Copying a number to a GPU would wait for it."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.to(device, torch.float32)
    return torch.full((), float(value), dtype=torch.float32, device=device)


def _norm_of(gradient: Any) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    # Asking for FP32 would copy a plain BF16 gradient, and only FP16 can overflow.
    is_widened = values.dtype == torch.float16 or isinstance(compat.local(values), QuantizedTensor)
    norm = compat.gathered(torch.linalg.vector_norm(values, dtype=torch.float32 if is_widened else None))
    return norm if norm.dtype in FLOAT_DTYPES else norm.float()
