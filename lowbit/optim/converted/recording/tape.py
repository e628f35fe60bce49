"""The elementwise operators that one parameter's tensors have been given, and that have not run yet."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.converted.recording.homes import Home

if TYPE_CHECKING:
    from lowbit.optim.converted.recording.owner import Owner

OUTSIDE_A_STEP = (
    "This optimizer uses a tensor outside step() that it kept from an earlier step. "
    "Pass granularity='all' to quantize_optimizer_."
)


class Cell:
    """What a stand-in and its views share, as ordinary tensors share a storage.

    Before the tape has run, its values are `real` if there is one, and otherwise those in its `home`.
    """

    __slots__ = ("__weakref__", "_lease", "dtype", "home", "is_changed", "owner", "real", "shape")

    def __init__(
        self,
        owner: Owner | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        home: Home | None = None,
        real: Tensor | None = None,
    ) -> None:
        self.owner, self.shape, self.dtype, self.home, self.real = owner, shape, dtype, home, real
        self.is_changed = False  # since it was read from its home
        self._lease: Any = lambda: None

    @property
    def is_live(self) -> bool:
        """Whether the class can still reach it."""
        return self._lease() is not None

    def lease(self) -> Lease:
        if (lease := self._lease()) is None:
            self._lease = weakref.ref(lease := Lease(self))
        return lease

    def fetch(self) -> Tensor:
        if self.real is None:
            if self.home is None:
                raise RuntimeError(OUTSIDE_A_STEP)
            self.real = self.home.read().to(self.dtype).view(self.shape)
        return self.real


class Lease:
    """Only stand-ins hold this. A tape holds the cell, and so does not make it look used."""

    __slots__ = ("__weakref__", "cell")

    def __init__(self, cell: Cell) -> None:
        self.cell = cell


class Entry(NamedTuple):
    op: compat.Op
    args: Sequence[Any]  # with a cell for each stand-in, here and in the next
    kwargs: dict[str, Any]
    target: Cell
    cells: list[Cell]  # all of those


def replay(tape: list[Entry], device: torch.device) -> None:
    """Run the class's own operators, and free each temporary after its last use. This empties the tape."""
    last_use = {cell: number for number, entry in enumerate(tape) for cell in entry.cells}
    entries, tape[:] = list(tape), []
    for number, entry in enumerate(entries):
        op, args, kwargs, target, _ = entry
        if needs_no_values(op):
            args = [blank(args[0].shape, args[0].dtype, device), *args[1:]]
        args = [each.fetch() if type(each) is Cell else each for each in args]
        kwargs = {name: each.fetch() if type(each) is Cell else each for name, each in kwargs.items()}
        target.real, target.is_changed = op(*args, **kwargs), True
        for cell in entry.cells:
            if last_use[cell] == number and cell.home is None and not cell.is_live:
                cell.real = None


def needs_no_values(op: compat.Op) -> bool:
    name = op.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_")


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It has no memory to speak of, and what is modelled on it is contiguous."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)
