"""One parameter's stand-ins and tape, and how their values get home."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.optim.converted.recording.homes import GradientHome, Home, Place, StateHome, WeightHome
from lowbit.optim.converted.recording.kernel import as_kernel
from lowbit.optim.converted.recording.stand_in import ParameterStandIn, StandIn
from lowbit.optim.converted.recording.tape import OUTSIDE_A_STEP, Cell, Entry, replay
from lowbit.optim.params import shard_like
from lowbit.optim.state import storage
from lowbit.optim.state.placement import is_offloaded
from lowbit.optim.state.spec import OWN_KEYS

if TYPE_CHECKING:
    from lowbit.optim.converted.recording.session import Session

_WEIGHT, _GRADIENT = object(), object()  # beside the keys of the state


class Owner:
    """It lasts between steps, and so do the stand-ins that a class keeps for itself."""

    def __init__(self, param: Tensor) -> None:
        weight = compat.local(param)
        self.shape, self.device = weight.shape, weight.device
        self.is_small = param.numel() < MIN_QUANTIZED_SIZE  # over all ranks, so that sharding changes no bit
        self.tape: list[Entry] = []
        self.why_eager: str | None = None
        self.is_pinned = False
        self.session: Session | None = None
        self._cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()  # by their homes' ids
        self._fetched: list[Cell] = []  # those with a home and a real
        self._weight = Cell(self, self.shape, torch.float32)
        self._gradient: Cell | None = None
        self._stand_in = ParameterStandIn(self._weight, self.device)
        vars(self._stand_in)["param"] = param
        self._shown = shard_like(param, self._stand_in)

    def open(self, session: Session, place: Place, multiplier: float | None, shows_weight: bool) -> None:
        """Sets `param` and `state`, which are for the class."""
        self.session, self.place, self.why_eager = session, place, None
        param, grad = place.ref.param, place.ref.param.grad
        self._weight.owner = self
        self._weight.home = self._weight_home = WeightHome(place)
        self.param: Any = param if shows_weight else self._shown.requires_grad_(param.requires_grad)
        if not shows_weight and place.grad is not None:
            cell = self._gradient = Cell(self, self.shape, torch.float32, GradientHome(place, multiplier))
            self.param.grad = shard_like(param, StandIn(cell, self.device))
        elif not shows_weight:
            self.param.grad = grad if grad is None else grad.float() * (1 if multiplier is None else multiplier)
        self.state = {key: self._shown_state(key, x) for key, x in place.stored.items() if key not in OWN_KEYS}

    def can_record(self, cells: list[Cell]) -> bool:
        for cell in cells:
            if cell.owner is not self or cell.shape != self.shape:
                return False
        return self.session is not None and self not in self.session.with_copies

    def stop_recording(self, reason: str, beside: Collection[Owner] = ()) -> None:
        if self.session:
            self.why_eager = self.why_eager or reason
            self.session.make_room_for(self, beside)
            self._replay()

    def fetch(self, cell: Cell) -> Tensor:
        if self.session is None and cell.real is None:
            raise RuntimeError(OUTSIDE_A_STEP)
        if self.session and self not in self.session.with_copies:
            self.stop_recording("it reads values")
        if cell.real is None:
            self._fetched.append(cell)
        return cell.fetch()

    def pin(self, cell: Cell, reason: str) -> None:
        self.stop_recording(reason)
        self.is_pinned = cell.is_changed = True

    def put_away(self) -> None:
        """Round what has changed into its home, and free the FP32 copies. Stand-ins stay valid."""
        self._replay()
        self._give_homes()
        self._write_back()

    def close(self) -> None:
        """The class has returned, and what it left in the parameter and the state is final."""
        try:
            if not self._run_fused():
                self._close_eagerly()
        finally:
            self.abandon()

    def abandon(self) -> None:
        for cell in self._fetched:
            cell.real, cell.is_changed = None if cell.home else cell.real, False
        if self._stand_in.cell is not self._weight:
            self._stand_in.data = StandIn(self._weight, self.device)
        # Neither a cycle nor a stand-in that the class has kept may keep the weight or the gradient alive.
        self._weight.owner = self._weight.home = self._gradient = self.place.grad = None
        self._shown.grad = self.session = None
        self.tape, self._fetched, self.is_pinned = [], [], False
        del self.state, self.param, self.place, self._weight_home

    def _shown_state(self, key: Any, value: Any) -> Any:
        dtype = self.place.dtype_of(key)
        if not self._is_managed(key, value):
            return value.to(dtype) if storage.is_dense_float(value) and dtype != torch.float32 else value
        cell = self._cells.get(id(value))
        if cell is None or not isinstance(cell.home, StateHome) or cell.home.tensor is not value:
            cell = self._cells[id(value)] = Cell(self, compat.local(value).shape, dtype)
        cell.home = StateHome(self.place, key, value, is_stored=True)
        return shard_like(value, StandIn(cell, self.device))

    def _is_managed(self, key: Any, value: Any) -> bool:
        """Whether lowbit holds this state. Counters and the like stay the class's own tensors."""
        if not storage.is_dense_float(value) or not value.dim() or value.dtype == torch.float64:
            return False
        ref, numel = self.place.ref, value.numel()
        if self.place.encoding_for(key, numel):
            return True
        shard = compat.local(value)  # other strides would change the order of the class's sums
        return numel == ref.param.numel() and (shard.is_contiguous() or is_offloaded(ref.group))

    def _cells_in_use(self) -> Iterator[tuple[Any, Cell]]:
        state = [(key, value) for key, value in self.state.items() if self._is_managed(key, value)]
        for key, value in [(_WEIGHT, self.param), (_GRADIENT, self.param.grad), *state]:
            shard = compat.local(value)
            if isinstance(shard, StandIn) and shard.fills_cell and shard.cell.owner is self:
                yield key, shard.cell

    def _give_homes(self) -> None:
        for key, cell in self._cells_in_use():
            if cell.home is None and key is not _GRADIENT:
                self._give_home(key, cell)

    def _give_home(self, key: Any, cell: Cell) -> None:
        if key is _WEIGHT:  # after `param.data = ...`. An alias from before that keeps the old values
            old, self._weight = self._weight, cell
            old.real, old.home = self.fetch(old).clone() if old.is_live else None, None
        cell.home = self._weight_home if key is _WEIGHT else StateHome(self.place, key, self.state[key], False)
        cell.is_changed = True
        self._fetched.append(cell)

    def _replay(self) -> None:
        if self.tape:
            cells = {cell: None for entry in self.tape for cell in entry.cells if cell.home and cell.real is None}
            self._fetched += cells
            replay(self.tape, self.device)

    def _write_back(self, is_final: bool = False) -> None:
        assert self.session is not None
        cells, self._fetched = [x for x in dict.fromkeys(self._fetched) if x.home and x.real is not None], []
        stored_gradient = self.place.grad
        if self._gradient and self._gradient.real is not None:  # it keys the noise, which must not depend on its dtype
            self.place.grad = self._gradient.real
        for cell in cells:
            home, real = cell.home, cell.fetch()
            if isinstance(home, StateHome) and (cell.is_changed or not home.is_ready):
                self._write_state(home, real)
                self._cells[id(home.tensor)] = cell
            elif (
                cell.is_changed
                and home
                and not (is_final and isinstance(home, GradientHome) and not home.shows_changes)
            ):
                home.write(real)
                self.session.has_changed_weights = True
        self.place.grad = stored_gradient
        for cell in cells:
            cell.real, cell.is_changed = None, False

    def _write_state(self, home: StateHome, values: Tensor) -> None:
        store = self.place.store
        self.place.note_dtype(home.key, values.dtype)
        needs_look = (
            home.is_unexamined and store.traits.exact_keys is None and self.place.encoding_for(home.key, home.numel)
        )
        weight = self._weight.real if self._weight.real is not None or not needs_look else self._weight_home.read()
        home.write(values, weight if needs_look else None)

    def _close_eagerly(self) -> None:
        self.stop_recording("it is small" if self.is_small else "its state is new or in FP32")
        self._give_homes()
        homes = {key: cell.home for key, cell in self._cells_in_use()}
        kept, copies = {}, {}
        for key, value in self.state.items():
            if (
                isinstance(home := homes.get(key), StateHome)
                and home.key == key
                and home.shape == compat.local(value).shape
            ):
                kept[key] = home
            else:
                kept[key] = value = without_stand_ins(value)
                if self._is_managed(key, value):
                    kept[key], copies[key] = StateHome(self.place, key, value, is_stored=False), compat.local(value)
                elif storage.is_dense_float(value):
                    self.place.note_dtype(key, value.dtype)
        is_rebound = self.param is self._shown and homes.get(_WEIGHT) is not self._weight_home
        weight = self._stand_in.materialised().clone() if is_rebound else None
        for key, values in copies.items():
            self._write_state(kept[key], values)
        self._detach_gradient()
        self._write_back(is_final=True)
        if weight is not None:
            self._weight_home.write(weight)
        self._keep({key: each.tensor if isinstance(each, StateHome) else each for key, each in kept.items()})

    def _detach_gradient(self) -> None:
        """A class may free the gradient, replace it or keep it."""
        cell, param, shown = self._gradient, self.place.ref.param, self.param.grad
        if shown is None:
            param.grad = None
        if cell is None or not isinstance(home := cell.home, GradientHome):
            return
        if shown is not None and getattr(compat.local(shown), "cell", None) is not cell and home.shows_changes:
            param.grad = without_stand_ins(shown)
        self.param.grad = shown = None
        if cell.is_live:  # what it keeps has to follow a gradient that is refilled in place
            values = self.fetch(cell)
            if home.shows_changes and home.shard.is_contiguous():
                values = home.shard.data.copy_(values)
            cell.real, cell.home, cell.owner = values, None, None

    def _keep(self, state: dict[Any, Any]) -> None:
        stored = self.place.stored
        own = {key: stored[key] for key in OWN_KEYS if key in stored}
        stored.clear()
        stored.update(own | state)

    def _run_fused(self) -> bool:
        """Possible if the tape is all that has happened, and nothing that it computes is needed as a plain tensor."""
        place, in_use = self.place, dict(self._cells_in_use())
        is_untouched = self.session and self not in self.session.with_copies and self._stand_in.cell is self._weight
        if not is_untouched or self.is_small or place.ref.group["state_format"] == "fp32":
            return False
        homes: dict[Cell, Home] = {}
        for key, cell in in_use.items():
            home = cell.home or self._home_to_reuse(key, cell)
            if (
                home is None
                or cell in homes
                or (isinstance(home, StateHome) and not (home.key == key and home.is_settled))
            ):
                return False
            homes[cell] = home
        others = {key: value for key, value in self.state.items() if key not in in_use}
        if any(
            isinstance(x, StandIn) or x.numel() >= MIN_QUANTIZED_SIZE
            for x in map(compat.local, compat.tensors_in(others))
        ):
            return False
        written = dict.fromkeys(entry.target for entry in self.tape)
        for cell in {cell for entry in self.tape for cell in entry.cells}:
            is_moved = isinstance(cell.home, GradientHome) and cell.home.shard is not compat.local(place.ref.param.grad)
            if cell.real is not None or is_moved or (cell.is_live and cell not in homes):
                return False
        if any(cell.home is None and cell not in written for cell in homes) or self._keeps_gradient(in_use):
            return False
        results = {cell: homes[cell] for cell in written if cell in homes}
        results = {cell: x for cell, x in results.items() if not isinstance(x, GradientHome) or x.shows_changes}
        if results and self.session:
            self.session.launches.append(as_kernel(self.tape, results, place))
        for cell, home in homes.items():
            cell.home = home
        self._keep({key: homes[in_use[key]].tensor if key in in_use else x for key, x in self.state.items()})  # type: ignore[union-attr]
        return True

    def _home_to_reuse(self, key: Any, cell: Cell) -> StateHome | None:
        """After `state[key] = ...` the new values can take the old ones' place, unless the class still holds those."""
        stored = self.place.stored.get(key)
        old = self._cells.get(id(stored))
        if not self._is_managed(key, stored) or compat.local(stored).shape != cell.shape or (old and old.is_live):
            return None
        if cell.dtype != torch.float32:
            return None
        return old.home if old and isinstance(old.home, StateHome) else StateHome(self.place, key, stored, True)

    def _keeps_gradient(self, in_use: dict[Any, Cell]) -> bool:
        if _GRADIENT not in in_use:
            return self.param is self._shown and self.place.ref.param.grad is not None
        self.param.grad, cell = None, in_use[_GRADIENT]
        if is_kept := cell.is_live:
            self.param.grad = shard_like(self.param, StandIn(cell, self.device))
        return is_kept


def without_stand_ins(value: Any) -> Any:
    """Containers are changed in place where they can be, since the class may hold them too."""
    if isinstance(shard := compat.local(value), StandIn):
        values = shard.materialised()
        if shard.cell.home:
            return shard_like(value, values.clone())
        shard.cell.owner = None  # its memory is now reachable without it, so nothing on it may be put off
        return shard_like(value, values)
    if isinstance(value, dict):
        value.update({key: without_stand_ins(item) for key, item in value.items()})
    elif isinstance(value, list | deque):
        for position, item in enumerate(list(value)):
            value[position] = without_stand_ins(item)
    return tuple(map(without_stand_ins, value)) if type(value) is tuple else value
