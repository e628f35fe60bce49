"""Records one parameter's operators, and writes their results back to the stored tensors."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.optim.converted.recording.locations import GradientLocation, StateLocation, WeightLocation
from lowbit.optim.converted.recording.tape_kernel import as_kernel
from lowbit.optim.state import storage
from lowbit.optim.state.param_state import ParamState
from lowbit.optim.state.placement import is_offloaded
from lowbit.optim.state.spec import OWN_KEYS
from lowbit.tracing.proxy import ParameterProxy, Proxy
from lowbit.tracing.tape import OUTSIDE_A_STEP, Buffer, Entry, Location, replay
from lowbit.tracing.working_set import WorkingSet

_WEIGHT, _GRADIENT = object(), object()  # beside the keys of the state


class Recorder:
    """It lasts between steps, and so do the proxies that a class keeps for itself."""

    def __init__(self, param: Tensor) -> None:
        weight = compat.local(param)
        self.shape, self.device = weight.shape, weight.device
        self.is_small = param.numel() < MIN_QUANTIZED_SIZE  # over all ranks, so that sharding changes no bit
        self.tape: list[Entry] = []
        self.why_eager: str | None = None
        self.is_pinned = False
        self.working_set: WorkingSet | None = None
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = (
            weakref.WeakValueDictionary()
        )  # by their locations' ids
        self._fetched: list[Buffer] = []  # those with a location and a real
        self._weight = Buffer(self, self.shape, torch.float32)
        self._gradient: Buffer | None = None
        self._proxy = ParameterProxy(self._weight, self.device)
        vars(self._proxy)["param"] = param
        self._shown = compat.shard_like(param, self._proxy)

    def open(
        self, working_set: WorkingSet, source: ParamState, multiplier: float | None, shows_weight: bool, is_trial: bool
    ) -> None:
        """Sets `param` and `state`, which are for the class."""
        self.working_set, self.source, self.why_eager, self._is_trial = working_set, source, None, is_trial
        param, grad = source.ref.param, source.ref.param.grad
        self._weight.recorder = self
        self._weight.location = self._weight_location = WeightLocation(source, is_trial)
        self.param: Any = param if shows_weight else self._shown.requires_grad_(param.requires_grad)
        if not shows_weight and source.grad is not None:
            buffer = self._gradient = Buffer(
                self, self.shape, torch.float32, GradientLocation(source, multiplier, is_trial)
            )
            self.param.grad = compat.shard_like(param, Proxy(buffer, self.device))
        elif not shows_weight:
            self.param.grad = grad if grad is None else grad.float() * (1 if multiplier is None else multiplier)
        self.state = {key: self._shown_state(key, x) for key, x in source.stored.items() if key not in OWN_KEYS}

    def can_record(self, buffers: list[Buffer]) -> bool:
        for buffer in buffers:
            if buffer.recorder is not self or buffer.shape != self.shape:
                return False
        return self.working_set is not None and self not in self.working_set.recorders

    def stop_recording(self, reason: str, beside: Collection[Recorder] = ()) -> None:
        if self.working_set:
            self.why_eager = self.why_eager or reason
            self.working_set.add(self, beside)
            self._replay()

    def fetch(self, buffer: Buffer) -> Tensor:
        if self.working_set is None and buffer.real is None:
            raise RuntimeError(OUTSIDE_A_STEP)
        if self.working_set and self not in self.working_set.recorders:
            self.stop_recording("it reads values")
        if buffer.real is None:
            self._fetched.append(buffer)
        return buffer.fetch()

    def pin(self, buffer: Buffer, reason: str) -> None:
        self.stop_recording(reason)
        self.is_pinned = buffer.is_changed = True

    def evict(self) -> None:
        """Round what has changed into its location, and free the FP32 copies. Proxies stay valid."""
        self._replay()
        self._give_locations()
        self._write_back()

    def close(self) -> None:
        """The class has returned, and what it left in the parameter and the state is final."""
        try:
            if not self._run_fused():
                self._close_eagerly()
        finally:
            self.abandon()

    def abandon(self) -> None:
        for buffer in self._fetched:
            buffer.real, buffer.is_changed = None if buffer.location else buffer.real, False
        if self._proxy.buffer is not self._weight:
            self._proxy.data = Proxy(self._weight, self.device)
        # Neither a cycle nor a proxy that the class has kept may keep the weight or the gradient alive.
        self._weight.recorder = self._weight.location = self._gradient = self.source.grad = None
        self._shown.grad = self.working_set = None
        self.tape, self._fetched, self.is_pinned = [], [], False
        del self.state, self.param, self.source, self._weight_location

    def _shown_state(self, key: Any, value: Any) -> Any:
        dtype = self.source.dtype_of(key)
        if not self._is_managed(key, value):
            return value.to(dtype) if storage.is_dense_float(value) and dtype != torch.float32 else value
        buffer = self._buffers.get(id(value))
        if buffer is None or not isinstance(buffer.location, StateLocation) or buffer.location.tensor is not value:
            buffer = self._buffers[id(value)] = Buffer(self, compat.local(value).shape, dtype)
        buffer.location = StateLocation(self.source, key, value, is_stored=True)
        return compat.shard_like(value, Proxy(buffer, self.device))

    def _is_managed(self, key: Any, value: Any) -> bool:
        """Whether lowbit holds this state. Counters and the like stay the class's own tensors."""
        if not storage.is_dense_float(value) or not value.dim() or value.dtype == torch.float64:
            return False
        ref, numel = self.source.ref, value.numel()
        if self.source.encoding_for(key, numel):
            return True
        shard = compat.local(value)  # other strides would change the order of the class's sums
        return numel == ref.param.numel() and (shard.is_contiguous() or is_offloaded(ref.group))

    def _buffers_in_use(self) -> Iterator[tuple[Any, Buffer]]:
        state = [(key, value) for key, value in self.state.items() if self._is_managed(key, value)]
        for key, value in [(_WEIGHT, self.param), (_GRADIENT, self.param.grad), *state]:
            shard = compat.local(value)
            if isinstance(shard, Proxy) and shard.fills_buffer and shard.buffer.recorder is self:
                yield key, shard.buffer

    def _give_locations(self) -> None:
        for key, buffer in self._buffers_in_use():
            if buffer.location is None and key is not _GRADIENT:
                self._give_location(key, buffer)

    def _give_location(self, key: Any, buffer: Buffer) -> None:
        if key is _WEIGHT:  # after `param.data = ...`. An alias from before that keeps the old values
            old, self._weight = self._weight, buffer
            old.real, old.location = self.fetch(old).clone() if old.is_live else None, None
        buffer.location = (
            self._weight_location if key is _WEIGHT else StateLocation(self.source, key, self.state[key], False)
        )
        buffer.is_changed = True
        self._fetched.append(buffer)

    def _replay(self) -> None:
        if self.tape:
            buffers = {
                buffer: None
                for entry in self.tape
                for buffer in entry.buffers
                if buffer.location and buffer.real is None
            }
            self._fetched += buffers
            replay(self.tape, self.device)

    def _write_back(self, is_final: bool = False) -> None:
        assert self.working_set is not None
        buffers, self._fetched = [x for x in dict.fromkeys(self._fetched) if x.location and x.real is not None], []
        stored_gradient = self.source.grad
        if self._gradient and self._gradient.real is not None:  # it keys the noise, which must not depend on its dtype
            self.source.grad = self._gradient.real
        for buffer in buffers:
            location, real = buffer.location, buffer.fetch()
            if isinstance(location, StateLocation) and (buffer.is_changed or not location.is_ready):
                self._write_state(location, real)
                self._buffers[id(location.tensor)] = buffer
            elif (
                buffer.is_changed
                and location
                and not (is_final and isinstance(location, GradientLocation) and not location.shows_changes)
            ):
                location.write(real)
                self.working_set.has_changed_weights = True
        self.source.grad = stored_gradient
        for buffer in buffers:
            buffer.real, buffer.is_changed = None, False

    def _write_state(self, location: StateLocation, values: Tensor) -> None:
        self.source.note_dtype(location.key, values.dtype)
        if location.needs_format_check and self.source.encoding_for(location.key, location.numel):
            weight = self._weight_location.read() if self._weight.real is None else self._weight.real
            self.source.store.choose_format(self.source.ref, location.key, values, weight)  # type: ignore[attr-defined]
        location.write(values)

    def _close_eagerly(self) -> None:
        self.stop_recording("it is small" if self.is_small else "its state is new or in FP32")
        self._give_locations()
        locations = {key: buffer.location for key, buffer in self._buffers_in_use()}
        kept, copies = {}, {}
        for key, value in self.state.items():
            if (
                isinstance(location := locations.get(key), StateLocation)
                and location.key == key
                and location.shape == compat.local(value).shape
            ):
                kept[key] = location
            else:
                kept[key] = value = without_proxies(value)
                if self._is_managed(key, value):
                    kept[key], copies[key] = (
                        StateLocation(self.source, key, value, is_stored=False),
                        compat.local(value),
                    )
                elif storage.is_dense_float(value):
                    self.source.note_dtype(key, value.dtype)
        is_rebound = self.param is self._shown and locations.get(_WEIGHT) is not self._weight_location
        weight = self._proxy.materialised().clone() if is_rebound else None
        for key, values in copies.items():
            self._write_state(kept[key], values)
        self._detach_gradient()
        self._write_back(is_final=True)
        if weight is not None:
            self._weight_location.write(weight)
        self._keep({key: each.tensor if isinstance(each, StateLocation) else each for key, each in kept.items()})

    def _detach_gradient(self) -> None:
        """A class may free the gradient, replace it or keep it."""
        buffer, param, shown = self._gradient, self.source.ref.param, self.param.grad
        if shown is None:
            param.grad = None
        if buffer is None or not isinstance(location := buffer.location, GradientLocation):
            return
        if shown is not None and getattr(compat.local(shown), "buffer", None) is not buffer and location.shows_changes:
            param.grad = without_proxies(shown)
        self.param.grad = shown = None
        if buffer.is_live:  # what it keeps has to follow a gradient that is refilled in place
            values = self.fetch(buffer)
            if location.shows_changes and location.shard.is_contiguous():
                values = location.shard.data.copy_(values)
            buffer.real, buffer.location, buffer.recorder = values, None, None

    def _keep(self, state: dict[Any, Any]) -> None:
        stored = self.source.stored
        own = {key: stored[key] for key in OWN_KEYS if key in stored}
        stored.clear()
        stored.update(own | state)

    def _run_fused(self) -> bool:
        """Possible if the tape is all that has happened, and nothing that it computes is needed as a plain tensor."""
        source, in_use = self.source, dict(self._buffers_in_use())
        is_untouched = (
            self.working_set and self not in self.working_set.recorders and self._proxy.buffer is self._weight
        )
        if not is_untouched or self.is_small or source.ref.group["state_format"] == "fp32":
            return False
        locations: dict[Buffer, Location] = {}
        for key, buffer in in_use.items():
            location = buffer.location or self._location_to_reuse(key, buffer)
            if (
                location is None
                or buffer in locations
                or (isinstance(location, StateLocation) and not (location.key == key and location.is_settled))
            ):
                return False
            locations[buffer] = location
        others = {key: value for key, value in self.state.items() if key not in in_use}
        if any(
            isinstance(x, Proxy) or x.numel() >= MIN_QUANTIZED_SIZE
            for x in map(compat.local, compat.tensors_in(others))
        ):
            return False
        written = dict.fromkeys(entry.target for entry in self.tape)
        for buffer in {buffer for entry in self.tape for buffer in entry.buffers}:
            is_moved = isinstance(buffer.location, GradientLocation) and buffer.location.shard is not compat.local(
                source.ref.param.grad
            )
            if buffer.real is not None or is_moved or (buffer.is_live and buffer not in locations):
                return False
        if any(buffer.location is None and buffer not in written for buffer in locations) or self._keeps_gradient(
            in_use
        ):
            return False
        results = {buffer: locations[buffer] for buffer in written if buffer in locations}
        results = {buffer: x for buffer, x in results.items() if not isinstance(x, GradientLocation) or x.shows_changes}
        if results and self.working_set:
            self.working_set.launches[source.ref.param] = as_kernel(self.tape, results, source)
        for buffer, location in locations.items():
            buffer.location = location
        self._keep({key: locations[in_use[key]].tensor if key in in_use else x for key, x in self.state.items()})  # type: ignore[attr-defined]
        return True

    def _location_to_reuse(self, key: Any, buffer: Buffer) -> StateLocation | None:
        """After `state[key] = ...` the new values can take the old ones' source, unless the class still holds those."""
        stored = self.source.stored.get(key)
        old = self._buffers.get(id(stored))
        if not self._is_managed(key, stored) or compat.local(stored).shape != buffer.shape or (old and old.is_live):
            return None
        if buffer.dtype != torch.float32:
            return None
        return (
            old.location
            if old and isinstance(old.location, StateLocation)
            else StateLocation(self.source, key, stored, True)
        )

    def _keeps_gradient(self, in_use: dict[Any, Buffer]) -> bool:
        if _GRADIENT not in in_use:
            return self.param is self._shown and self.source.ref.param.grad is not None
        self.param.grad, buffer = None, in_use[_GRADIENT]
        if is_kept := buffer.is_live:
            self.param.grad = compat.shard_like(self.param, Proxy(buffer, self.device))
        return is_kept


def without_proxies(value: Any) -> Any:
    """Containers are changed in place where they can be, since the class may hold them too."""
    if isinstance(shard := compat.local(value), Proxy):
        values = shard.materialised()
        if shard.buffer.location:
            return compat.shard_like(value, values.clone())
        shard.buffer.recorder = None  # its memory is now reachable without it, so nothing on it may be put off
        return compat.shard_like(value, values)
    if isinstance(value, dict):
        value.update({key: without_proxies(item) for key, item in value.items()})
    elif isinstance(value, list | deque):
        for position, item in enumerate(list(value)):
            value[position] = without_proxies(item)
    return tuple(map(without_proxies, value)) if type(value) is tuple else value
