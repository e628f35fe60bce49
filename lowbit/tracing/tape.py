"""The elementwise operators that one parameter's tensors have been given, and that have not run yet."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lowbit import compat

OUTSIDE_A_STEP = (
    "This optimizer uses a tensor outside step() that it kept from an earlier step. "
    "Pass granularity='all' to quantize_optimizer_."
)


class Location(Protocol):
    """Where a buffer's values are stored between recordings."""

    def read(self) -> Tensor: ...

    def write(self, values: Tensor) -> None: ...


class Buffer:
    """What a proxy and its views share, as ordinary tensors share a storage.

    Before the tape has run, its values are `real` if there is one, and otherwise those in its `location`.
    """

    __slots__ = ("__weakref__", "_reference", "dtype", "location", "is_changed", "recorder", "real", "shape")

    def __init__(
        self,
        recorder: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        location: Location | None = None,
        real: Tensor | None = None,
    ) -> None:
        self.recorder, self.shape, self.dtype, self.location, self.real = recorder, shape, dtype, location, real
        self.is_changed = False  # since it was read from its location
        self._reference: Any = lambda: None

    @property
    def is_live(self) -> bool:
        """Whether the class can still reach it."""
        return self._reference() is not None

    def reference(self) -> Reference:
        if (reference := self._reference()) is None:
            self._reference = weakref.ref(reference := Reference(self))
        return reference

    def fetch(self) -> Tensor:
        if self.real is None:
            if self.location is None:
                raise RuntimeError(OUTSIDE_A_STEP)
            self.real = self.location.read().to(self.dtype).view(self.shape)
        return self.real


class Reference:
    """Only proxies hold this. A tape holds the buffer, and so does not make it look used."""

    __slots__ = ("__weakref__", "buffer")

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer


class Entry(NamedTuple):
    op: compat.Op
    args: Sequence[Any]  # with a buffer for each proxy, here and in the next
    kwargs: dict[str, Any]
    target: Buffer
    buffers: list[Buffer]  # all of those


def replay(tape: list[Entry], device: torch.device) -> None:
    """Run the class's own operators, and free each temporary after its last use. This empties the tape."""
    last_use = {buffer: number for number, entry in enumerate(tape) for buffer in entry.buffers}
    entries, tape[:] = list(tape), []
    for number, entry in enumerate(entries):
        op, args, kwargs, target, _ = entry
        if needs_no_values(op):
            args = [placeholder(args[0].shape, args[0].dtype, device), *args[1:]]
        args = [each.fetch() if type(each) is Buffer else each for each in args]
        kwargs = {name: each.fetch() if type(each) is Buffer else each for name, each in kwargs.items()}
        target.real, target.is_changed = op(*args, **kwargs), True
        for buffer in entry.buffers:
            if last_use[buffer] == number and buffer.location is None and not buffer.is_live:
                buffer.real = None


def needs_no_values(op: compat.Op) -> bool:
    name = op.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_")


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A zero-stride placeholder. Tensors that are made like it are contiguous."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)
