"""Step counts. As in PyTorch, each parameter has its own, as a tensor that the user may read, change or replace."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowbit import compat
from lowbit.ir import Expr, where
from lowbit.optim.state.spec import STEP

_COUNTER = operator.itemgetter(STEP)
# FP32 cannot count past this, and a count that stuck would repeat its rounding noise. So it goes back by half.
_LAST_COUNT = 1 << 24


def is_counter_on(step: Any, device: torch.device) -> bool:
    return type(step) is Tensor and (step.device, step.dtype, step.dim()) == (device, torch.float32, 0)


def next_count(count: Expr) -> Expr:
    return where(count < _LAST_COUNT - 1, count + 1, _LAST_COUNT // 2)


def next_on_device(counts: list[Tensor]) -> Tensor:
    steps = torch.stack(counts)
    return (steps if steps.is_mps else steps.double()) + 1


def place_counter(state: dict[str, Any], device: torch.device) -> None:
    step = state.get(STEP, 0)
    if not is_counter_on(step, device):
        state[STEP] = torch.as_tensor(step, dtype=torch.float32, device=device).reshape(()).clone()


class Counters:
    """The counts of several parameters, all on one device."""

    def __init__(self, states: Sequence[dict[str, Any]], on_host: bool) -> None:
        self.tensors = list(map(_COUNTER, states))
        self._addresses = list(map(Tensor.data_ptr, self.tensors)) if on_host else None
        if self._addresses:
            # A PyTorch call for each count would cost more than a small tensor's whole update. So NumPy reaches them
            # all at once, as items of one array that starts at the lowest. Nothing between them is ever touched.
            lowest = min(self._addresses)
            self._positions = (np.array(self._addresses) - lowest) // 4
            start = self.tensors[self._addresses.index(lowest)].detach().numpy()
            self._memory = np.lib.stride_tricks.as_strided(start, (self._positions.max() + 1,), (4,))

    def are_those_of(self, states: Sequence[dict[str, Any]]) -> bool:
        is_same = all(map(operator.is_, map(_COUNTER, states), self.tensors))
        return is_same and (self._addresses is None or self._addresses == list(map(Tensor.data_ptr, self.tensors)))

    def next_on_host(self) -> list[float]:
        return [count + 1 for count in self._memory[self._positions].tolist()]

    def advance(self, skip: Tensor | None) -> None:
        if self._addresses:
            counts = self._memory[self._positions]
            self._memory[self._positions] = [
                x + 1 if x < _LAST_COUNT - 1 else _LAST_COUNT // 2 for x in counts.tolist()
            ]
        else:
            on_device = torch.stack(self.tensors)
            amounts = torch.where(on_device < _LAST_COUNT - 1, 1.0, _LAST_COUNT // 2 - on_device)
            compat.add_to_each(self.tensors, amounts if skip is None else amounts * (skip == 0).to(amounts).reshape(()))
