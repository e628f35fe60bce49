"""Step counts. As in PyTorch, each parameter has its own, as a tensor that the user may read, change or replace."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.state.spec import STEP

_COUNTER = operator.itemgetter(STEP)
# FP32 cannot count past this, and a count that stuck would repeat its rounding noise. So it goes back by half.
_LAST_COUNT = 1 << 24


def place_counter(state: dict[str, Any], device: torch.device) -> None:
    step = state.get(STEP, 0)
    if not (type(step) is Tensor and (step.device, step.dtype, step.dim()) == (device, torch.float32, 0)):
        state[STEP] = torch.as_tensor(step, dtype=torch.float32, device=device).reshape(()).clone()


class Counters:
    """The counts of several parameters, all on one device."""

    def __init__(self, states: Sequence[dict[str, Any]], on_host: bool) -> None:
        self._tensors = list(map(_COUNTER, states))
        self._addresses = list(map(Tensor.data_ptr, self._tensors)) if on_host else None
        if self._addresses:
            # A PyTorch call for each count would cost more than a small tensor's whole update. So NumPy reaches them
            # all at once, as items of one array that starts at the lowest. Nothing between them is ever touched.
            lowest = min(self._addresses)
            self._positions = (np.array(self._addresses) - lowest) // 4
            start = self._tensors[self._addresses.index(lowest)].detach().numpy()
            self._memory = np.lib.stride_tricks.as_strided(start, (self._positions.max() + 1,), (4,))

    def are_those_of(self, states: Sequence[dict[str, Any]]) -> bool:
        is_same = all(map(operator.is_, map(_COUNTER, states), self._tensors))
        return is_same and (self._addresses is None or self._addresses == list(map(Tensor.data_ptr, self._tensors)))

    def next_on_host(self) -> list[float]:
        return (self._memory[self._positions].astype(np.float64) + 1).tolist()

    def next_on_device(self) -> Tensor:
        steps = torch.stack(self._tensors)
        return (steps if steps.is_mps else steps.double()) + 1

    def advance(self, skip: Tensor | None) -> None:
        if self._addresses:
            counts = self._memory[self._positions]
            self._memory[self._positions] = np.where(counts < _LAST_COUNT - 1, counts + 1, _LAST_COUNT // 2)
        else:
            on_device = torch.stack(self._tensors)
            amounts = torch.where(on_device < _LAST_COUNT - 1, 1.0, _LAST_COUNT // 2 - on_device)
            compat.add_to_each(
                self._tensors, amounts if skip is None else amounts * (skip == 0).to(amounts).reshape(())
            )
