"""Loads a run: checks every name, shape and byte first, and then fills one tensor at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.checkpoint import folder, leases, manifest, tree
from lowbit.checkpoint.ranks import Ranks
from lowbit.checkpoint.run_parts import Optimizers, Run
from lowbit.checkpoint.stored import Stored, SwappedStored
from lowbit.interrupts import deferring_interrupts
from lowbit.optim.options import OWN_OPTIONS
from lowbit.optim.params import ParamRef, param_refs
from lowbit.optim.state import masters
from lowbit.optim.state.loader import KEPT_OPTIONS, Loader
from lowbit.optim.state.store import LowBitStore
from lowbit.optim.step.base import LowBitOptimizer, store_of
from lowbit.released_shapes import are_saved_swapped
from lowbit.tensor import QuantizedWeight, access
from lowbit.tensor.transposed import transposition_of


def load(path: str | os.PathLike[str], model: nn.Module, optimizers: Optimizers, group: Any) -> Any:
    # The default device may be another one, such as meta.
    with torch.no_grad(), torch.device("cpu"), ExitStack() as closing:
        return _load(path, model, optimizers, Ranks(group), closing)


def _load(path: Any, model: nn.Module, optimizers: Optimizers, ranks: Ranks, closing: ExitStack) -> Any:
    with ranks.failing_together():
        root = Path(path)
        data = closing.enter_context(leases.loading(root)) if ranks.rank == 0 else None
    data = ranks.broadcast(data)  # if each rank read the manifest itself, a save could get in between them
    with ranks.failing_together():
        contents, files = manifest.parse(data, root / manifest.MANIFEST), folder.DataFiles(root, closing)
        folder.check_sizes(root, contents)
        saved = {
            part: tree.decode(contents[part], lambda name: Stored(files, contents["tensors"][name]))
            for part in manifest.PARTS
        }
        run = Run(model, optimizers)
        _swap_older_weights(run, saved)
        try:
            parts = [_OptimizerLoad(run, *pair) for pair in _paired(run.optimizers, saved["optimizers"])]
            steps = [*(part.apply for part in parts), _ModelLoad(run, saved["model"]).apply]
        except _Mismatch as error:
            raise ValueError(f"The checkpoint at {root} does not fit: {error}. Nothing was loaded.") from None
        extra = _read_whole(saved["extra"])
    with deferring_interrupts(), ranks.failing_together():
        try:
            for step in steps:
                step()
        except Exception as error:
            raise RuntimeError(f"Loading {root} failed partway ({error}). Do not train on: load it again.") from error
    return extra


def _swap_older_weights(run: Run, saved: dict[str, Any]) -> None:
    weights = {name: x for name, x in run.entries.items() if transposition_of(x) and name in saved["model"]}
    if are_saved_swapped((weight, saved["model"][name]) for name, weight in weights.items()):
        for name, weight in weights.items():
            saved["model"][name] = SwappedStored(saved["model"][name])
            for state in (optimizer["state"].get(name, {}) for optimizer in saved["optimizers"]):
                state |= {
                    key: SwappedStored(x) for key, x in state.items() if len(getattr(x, "shape", ())) == weight.dim()
                }


class _Mismatch(Exception):
    pass


def _paired(optimizers: list[Any], saved: list[Any]) -> Iterator[tuple[Any, Any]]:
    if optimizers and len(optimizers) != len(saved):
        raise _Mismatch(f"it holds {len(saved)} optimizers, and you passed {len(optimizers)}")
    return zip(optimizers, saved)


def _map_stored(function: Callable[[Stored], Any], value: Any) -> Any:
    if isinstance(value, Stored):
        return function(value)
    if isinstance(value, dict):
        return type(value)({key: _map_stored(function, item) for key, item in value.items()})
    return type(value)(_map_stored(function, item) for item in value) if isinstance(value, list | tuple) else value


def _read_whole(value: Any) -> Any:
    _map_stored(Stored.verify, value)
    return _map_stored(Stored.read, value)


class _ModelLoad:
    def __init__(self, run: Run, saved: dict[str, Any]) -> None:
        self._run = run
        for names, owner in (
            (run.entries.keys() - saved.keys(), "model"),
            (saved.keys() - run.entries.keys(), "checkpoint"),
        ):
            if names:
                raise _Mismatch(f"only the {owner} has {sorted(names)[:5]}")
        held = {id(tensor) for tensor in (*run.model.parameters(), *run.model.buffers())}
        self._in_place = {id(value): (value, saved[name]) for name, value in run.entries.items() if id(value) in held}
        for tensor, stored in self._in_place.values():
            name = run.names[id(tensor)]
            if not isinstance(stored, Stored) or stored.shape != tensor.shape:
                found = tuple(getattr(stored, "shape", ()))
                raise _Mismatch(f"{name!r} has the shape {found} there, and {tuple(tensor.shape)} in the model")
            if tensor.is_meta:
                raise _Mismatch(f"{name!r} is on the meta device, so call model.to_empty() first")
            if not (compat.is_writable(compat.local(tensor)) and access.has_memory(compat.local(tensor))):
                raise _Mismatch(f"{name!r} is expanded or its memory is freed, so give it memory of its own first")
            stored.verify(tensor)
        # Extra state, and whatever else hooks make up, has to go through the model's own loading.
        others = [name for name, value in run.entries.items() if id(value) not in held]
        self._others = compat.with_metadata(
            ((run.keys[name], _read_whole(saved[name])) for name in others), run.metadata
        )

    def apply(self) -> None:
        if self._others:
            self._run.model.load_state_dict(self._others, strict=False)
        for tensor, stored in self._in_place.values():
            self._fill(tensor, stored.read(tensor), stored.has_residual)
        compat.bump_versions([tensor for tensor, _ in self._in_place.values()])

    def _fill(self, tensor: Tensor, values: Tensor, had_residual: bool) -> None:
        optimizer, ref = self._run.owners.get(id(tensor), (None, None))
        shard = compat.local(tensor).detach()
        is_trained = tensor.requires_grad or self._run.state_of(tensor)
        if isinstance(shard, QuantizedWeight) and access.has_same_format(shard, values):
            shard.copy_(values)  # if a master is wanted, the first step makes it
        elif isinstance(optimizer, LowBitOptimizer) and ref and is_trained and masters.master_dtype(ref):
            masters.start_from(ref, optimizer.state[tensor], values)
        elif isinstance(shard, QuantizedWeight):
            if had_residual or self._run.state_of(tensor):
                access.start_residual(shard)
            shard.copy_(access.in_format_of(shard, values.to(shard.device)))
        else:
            shard.copy_(values)


class _OptimizerLoad:
    def __init__(self, run: Run, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        self._store = store = store_of(optimizer)
        if saved["family"] != store.family:
            raise _Mismatch(f"its optimizer is {saved['family']}, not {store.family}. Pass none to load only the model")
        names = {id(ref.param): run.name_of(ref) for ref in param_refs(optimizer)}
        live = [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]
        if [sorted(group) for group in live] != [sorted(group["params"]) for group in saved["groups"]]:
            raise _Mismatch("its optimizer groups the parameters differently")
        self._states = [saved["state"].get(name, {}) for group in live for name in group]

        groups, position = _read_whole(saved["groups"]), iter(range(len(self._states)))
        for group, own in zip(groups, optimizer.param_groups):
            group["params"] = [next(position) for _ in own["params"]]
            if not isinstance(optimizer, LowBitOptimizer):
                added = OWN_OPTIONS if "format_version" in group else ()
                loaded = {key: value for key, value in group.items() if key not in (*added, *KEPT_OPTIONS)}
                group.clear()
                group.update(own | loaded)
        self._outline = _read_whole(saved["rest"]) | {
            "state": _read_whole(saved["shared_state"]),
            "param_groups": groups,
        }

        for ref, state in zip(param_refs(optimizer), self._states):
            for value in state.values():
                _verify(ref, value)
        if isinstance(store, LowBitStore):
            loader = Loader(store)
            groups = loader.check(self._outline)["param_groups"]
            own_groups = [group for group in groups for _ in group["params"]]
            for ref, group, state in zip(param_refs(optimizer), own_groups, self._states):
                if state:  # one parameter's state at a time
                    loader.checked(ref, group, {key: _read(ref, value) for key, value in state.items()})

    def apply(self) -> None:
        store = self._store
        store.optimizer.state.clear()  # before the new state is read
        store.optimizer.load_state_dict(self._outline)
        for ref, state in zip(param_refs(store.optimizer), self._states):
            items = store.completed(ref.group, state).items() if state else ()
            store.load(ref, ((key, _read(ref, value)) for key, value in items))


def _verify(ref: ParamRef, value: Any) -> None:
    if isinstance(value, Stored):
        value.verify(_sharding(value, ref))
    else:
        _map_stored(Stored.verify, value)


def _read(ref: ParamRef, value: Any) -> Any:
    if isinstance(value, Stored) and (like := _sharding(value, ref)) is not None:
        return compat.shard_like(like, value.read(like))
    if isinstance(value, tuple) and len(value) == 2 and value[0] == "replicated" and isinstance(value[1], Stored):
        return compat.replicated_like(ref.param, value[1].read())
    return _map_stored(Stored.read, value)


def _sharding(stored: Stored, ref: ParamRef) -> Tensor | None:
    return ref.param if stored.shape == ref.param.shape else None
