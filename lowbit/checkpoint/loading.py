"""Loads a run: checks every name, shape and byte first, and then fills one tensor at a time."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.checkpoint import folder, manifest, sharing, tree
from lowbit.checkpoint.ranks import Ranks
from lowbit.checkpoint.run import Optimizers, Run, family
from lowbit.checkpoint.stored import Stored
from lowbit.optim import masters, storage
from lowbit.optim.base import LowBitOptimizer
from lowbit.optim.loading import KEPT_OPTIONS, Loader
from lowbit.optim.member import Member, members, shard_like
from lowbit.optim.piece import OWN_KEYS
from lowbit.tensor import QuantizedTensor


def load(path: str | os.PathLike[str], model: nn.Module, optimizers: Optimizers, group: Any) -> Any:
    # The default device may be another one, such as meta.
    with torch.no_grad(), torch.device("cpu"), ExitStack() as closing:
        return _load(path, model, optimizers, Ranks(group), closing)


def _load(path: Any, model: nn.Module, optimizers: Optimizers, ranks: Ranks, closing: ExitStack) -> Any:
    with ranks.failing_together():
        root = Path(path)
        data = closing.enter_context(sharing.loading(root)) if ranks.rank == 0 else None
    data = ranks.broadcast(data)  # if each rank read the manifest itself, a save could get in between them
    with ranks.failing_together():
        contents, files = manifest.parse(data, root / manifest.MANIFEST), folder.DataFiles(root, closing)
        folder.check_sizes(root, contents)
        saved = {
            part: tree.decode(contents[part], lambda name: Stored(files, contents["tensors"][name]))
            for part in manifest.PARTS
        }
        run = Run(model, optimizers)
        try:
            parts = [_OptimizerLoad(run, *pair) for pair in _paired(run.optimizers, saved["optimizers"])]
            steps = [*(part.apply for part in parts), _ModelLoad(run, saved["model"]).apply]
        except _Mismatch as error:
            raise ValueError(f"The checkpoint at {root} does not fit: {error}. Nothing was loaded.") from None
        extra = _read_whole(saved["extra"])
    with ranks.failing_together():
        try:
            for step in steps:
                step()
        except Exception as error:
            raise RuntimeError(f"Loading {root} failed partway ({error}). Do not train on: load it again.") from error
    return extra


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
            if not compat.is_writable(compat.local(tensor)):
                raise _Mismatch(f"{name!r} is expanded or its memory is freed, so give it memory of its own first")
            stored.verify(tensor)
        # Extra state, and whatever else hooks make up, has to go through the model's own loading.
        others = [name for name, value in run.entries.items() if id(value) not in held]
        self._others: Any = OrderedDict((run.keys[name], _read_whole(saved[name])) for name in others)
        vars(self._others)["_metadata"] = run.metadata

    def apply(self) -> None:
        if self._others:
            self._run.model.load_state_dict(self._others, strict=False)
        for tensor, stored in self._in_place.values():
            self._fill(tensor, stored.read(tensor))
        compat.bump_versions([tensor for tensor, _ in self._in_place.values()])

    def _fill(self, tensor: Tensor, values: Tensor) -> None:
        optimizer, member = self._run.owners.get(id(tensor), (None, None))
        shard = compat.local(tensor).detach()
        is_trained = tensor.requires_grad or self._run.state_of(tensor)
        if isinstance(optimizer, LowBitOptimizer) and member and is_trained and masters.master_dtype(member):
            masters.start_from(member, optimizer.state[tensor], values)
        elif isinstance(shard, QuantizedTensor) and not isinstance(values, QuantizedTensor):
            shard._write(values, stochastic=False)
        else:
            shard.copy_(values)


class _OptimizerLoad:
    def __init__(self, run: Run, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        self._optimizer = optimizer
        if saved["family"] != family(optimizer):
            raise _Mismatch(
                f"its optimizer is {saved['family']}, not {family(optimizer)}. Pass none to load only the model"
            )
        names = {id(member.param): run.name_of(member) for member in members(optimizer)}
        live = [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]
        if [sorted(group) for group in live] != [sorted(group["params"]) for group in saved["groups"]]:
            raise _Mismatch("its optimizer groups the parameters differently")
        self._states = [saved["state"].get(name, {}) for group in live for name in group]

        groups, position = _read_whole(saved["groups"]), iter(range(len(self._states)))
        for group, own in zip(groups, optimizer.param_groups):
            group["params"] = [next(position) for _ in own["params"]]
            if not isinstance(optimizer, LowBitOptimizer):
                added = storage.OPTION_NAMES if "format_version" in group else ()
                loaded = {key: value for key, value in group.items() if key not in (*added, *KEPT_OPTIONS)}
                group.clear()
                group.update(own | loaded)
        self._outline = _read_whole(saved["rest"]) | {
            "state": _read_whole(saved["shared_state"]),
            "param_groups": groups,
        }

        outlines = {}
        for member, state in zip(members(optimizer), self._states):
            _map_stored(lambda stored: stored.verify(_sharding(stored, member)), state)  # noqa: B023
            outlines[member.position] = {key: self._stand_in(member, value) for key, value in state.items()}
        if isinstance(optimizer, LowBitOptimizer):
            Loader(optimizer).check(self._outline | {"state": outlines})

    def apply(self) -> None:
        optimizer = self._optimizer
        optimizer.load_state_dict(self._outline)  # frees the old state before the new one is read
        for member, state in zip(members(optimizer), self._states):
            if not isinstance(optimizer, LowBitOptimizer):
                state = {key: value for key, value in state.items() if key not in OWN_KEYS}
            elif state:
                state = optimizer._complete(state)
            for key, value in state.items():
                optimizer.state[member.param][key] = self._adopt(member, key, self._read(member, value))

    def _read(self, member: Member, value: Any) -> Any:
        if isinstance(value, Stored) and (like := _sharding(value, member)) is not None:
            return shard_like(like, value.read(like))
        if isinstance(value, tuple) and value[:1] == ("replicated",):
            return compat.replicated_like(member.param, value[1].read())
        return _map_stored(Stored.read, value)

    def _stand_in(self, member: Member, value: Any) -> Any:
        """Enough for the optimizer to check, with no memory for the large tensors."""
        if isinstance(value, Stored) and value.shape and (like := _sharding(value, member)) is not None:
            return shard_like(like, torch.zeros((), dtype=value.dtype).expand(compat.local(like).shape))
        if isinstance(value, Stored) and not value.shape:
            return self._read(member, value)
        return _map_stored(lambda _: None, value)

    def _adopt(self, member: Member, key: str, value: Any) -> Any:
        if isinstance(self._optimizer, LowBitOptimizer):
            return self._optimizer._adopt(member, key, value)
        device = compat.local(member.param).device
        if key == "step":
            is_on_device = member.group.get("fused") or member.group.get("capturable")
            return storage.copy_of(value, device if is_on_device else torch.device("cpu"))
        if storage.is_dense_float(value) and value.numel() == member.param.numel():
            # Stock fused steps assume the parameter's strides.
            shard, weight = compat.local(value), compat.local(member.param)
            target = torch.zeros_like(weight) if shard.shape == weight.shape else weight.new_zeros(shard.shape)
            return shard_like(value, target.copy_(shard))
        return storage.copy_of(value, device)


def _sharding(stored: Stored, member: Member) -> Tensor | None:
    return member.param if stored.shape == member.param.shape else None
