"""Clipping for a step that sees one gradient at a time, and so cannot know their global norm beforehand.

Each gradient is multiplied by `min(1, max_norm / max(last step's norm, norm of this step's gradients so far))`.
While the norm changes slowly that is ordinary clipping, one step late. In a spike it is the running norm that acts:
the clipped gradients of a step with the norm N have a norm of at most `max_norm * sqrt(1 + 2 * ln(N / floor))`,
where `floor` is the larger of `max_norm` and the last step's norm.
"""

from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.step.driver import GradientControl
from lowbit.tensor import QuantizedTensor

# It lives in the optimizer's first group, so that it is saved and a resume is exact.
LAST_NORM = "last_grad_norm"
_EPSILON = 1e-6  # as in `clip_grad_norm_`


class RunningClip:
    """All norms stay on the device, so the host never waits for one."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        self.max_norm = max_norm
        self.norm: Tensor | None = None  # of the latest step's gradients, non-finite ones included
        self._finite_norm: Tensor | None = None  # of the step that is under way
        self._last_norm: Any = 0.0
        optimizer.param_groups[0].setdefault(LAST_NORM, torch.zeros((), dtype=torch.float32, device="cpu"))

    def control_for(self, optimizer: torch.optim.Optimizer, param: Tensor) -> GradientControl:
        group = optimizer.param_groups[0]
        if self._finite_norm is None:
            self._last_norm = group.get(LAST_NORM, 0.0)
        norm = _norm_of(param.grad)
        is_finite = norm.isfinite()
        finite = torch.where(is_finite, norm, 0.0)
        if self._finite_norm is not None and self.norm is not None:
            norm, finite = norm.hypot(self.norm.to(norm)), finite.hypot(self._finite_norm.to(norm))
        self.norm, self._finite_norm, group[LAST_NORM] = norm, finite, finite
        floor = finite.maximum(torch.as_tensor(self._last_norm).to(norm))
        return GradientControl((self.max_norm / (floor + _EPSILON)).clamp(max=1.0), ~is_finite)

    def foresee(self, optimizer: torch.optim.Optimizer, gradients: list[Tensor]) -> None:
        """Where all of a step's gradients exist at once, it is clipped by its own norm."""
        norms = [_norm_of(gradient).cpu() for gradient in gradients]
        optimizer.param_groups[0][LAST_NORM] = torch.stack(norms).nan_to_num(0, 0).norm()

    def end_step(self) -> None:
        self._finite_norm = None


def _norm_of(gradient: Any) -> Tensor:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    # Asking for FP32 would copy a plain BF16 gradient, and only FP16 can overflow.
    is_widened = values.dtype == torch.float16 or isinstance(compat.local(values), QuantizedTensor)
    norm: Any = torch.linalg.vector_norm(values, dtype=torch.float32 if is_widened else None)
    return (norm.full_tensor() if compat.is_dtensor(norm) else norm).float()
