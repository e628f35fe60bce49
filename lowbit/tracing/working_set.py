"""The parameters that have FP32 copies during one recorded step, and the kernels that wait for its end."""

from collections.abc import Collection
from typing import Any

MOST_ELEMENTS = 1 << 22  # that have copies at one time, unless one operator needs more


class WorkingSet:
    def __init__(self) -> None:
        self.recorders: dict[Any, int] = {}  # with each one's elements, the least recently used first
        self.launches: dict[Any, Any] = {}  # by parameter
        self.has_changed_weights = False
        self._elements = 0

    def add(self, recorder: Any, beside: Collection[Any]) -> None:
        """Evicts others to make room, but none of those `beside` it."""
        is_new = recorder not in self.recorders
        self.discard(recorder)
        self.recorders[recorder] = recorder.shape.numel()
        self._elements += self.recorders[recorder]
        while is_new and self._elements > MOST_ELEMENTS:
            others = (each for each in self.recorders if each is not recorder and each not in beside)
            if (oldest := next((each for each in others if not each.is_pinned), None)) is None:
                return
            oldest.evict()
            self.discard(oldest)

    def discard(self, recorder: Any) -> None:
        self._elements -= self.recorders.pop(recorder, 0)
