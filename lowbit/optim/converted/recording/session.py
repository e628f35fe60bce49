"""One call of a class's method, with stand-ins for its parameters and state."""

from __future__ import annotations

import contextlib
import gc
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.caches import cache_of
from lowbit.optim.converted.aliases import note_aliases, restore_aliases
from lowbit.optim.converted.chunk import check_untouched, is_plain_fp32
from lowbit.optim.converted.recording import operators  # noqa: F401  (it gives stand-ins their operators)
from lowbit.optim.converted.recording.homes import Place
from lowbit.optim.converted.recording.owner import Owner, without_stand_ins
from lowbit.optim.converted.recording.stand_in import PlainTensors
from lowbit.optim.converted.store import ConvertedStore
from lowbit.optim.params import Group, ParamRef, restrict_params
from lowbit.optim.state.spec import ROUNDING_STEP

MOST_ELEMENTS = 1 << 22  # of the parameters that have FP32 copies at one time, unless one operator needs more
_OPAQUE = (Tensor, type, types.ModuleType, str)


def owners_of(optimizer: torch.optim.Optimizer) -> dict[Tensor, Owner]:
    return cache_of(optimizer, "_lowbit_owners")


class Session:
    def __init__(self, store: ConvertedStore, is_step: bool = True, is_trial: bool = False) -> None:
        """If the class raises in a trial, what is pending is dropped. Otherwise it is applied, as without lowbit."""
        self._is_step, self._is_trial = is_step, is_trial
        self._store, self._owners = store, owners_of(store.optimizer)
        self.with_copies: dict[Owner, None] = {}  # the least recently used first
        self.launches: list[Callable[[], object]] = []
        self.has_changed_weights = False

    def make_room_for(self, owner: Owner, beside: Collection[Owner]) -> None:
        is_new = self.with_copies.pop(owner, True) is not None
        self.with_copies[owner] = None
        elements = sum(each.shape.numel() for each in self.with_copies) if is_new else 0
        for other in list(self.with_copies) if elements > MOST_ELEMENTS else ():
            if elements > MOST_ELEMENTS and other is not owner and other not in beside and not other.is_pinned:
                other.put_away()
                del self.with_copies[other]
                elements -= other.shape.numel()

    def call(
        self,
        method: Callable[[], Any],
        groups: list[Group],
        refs: Sequence[Sequence[ParamRef]],
        multiplier: float | None = None,
    ) -> Any:
        """Shows `refs` in `groups`. Frozen parameters without state are shown as they are."""
        optimizer, owners = self._store.optimizer, dict[Tensor, Owner]()
        stored, all_refs = optimizer.state, [ref for own in refs for ref in own]
        managed = [x for x in all_refs if x.param.requires_grad or x.param.grad is not None or stored.get(x.param)]
        needs_real = self._needs_real_parameters(managed)
        versions = {ref.param: compat.version_of(ref.param) for ref in managed}
        try:
            for ref in managed:
                shows_weight = needs_real and multiplier is None and is_plain_fp32(compat.local(ref.param))
                self.has_changed_weights |= shows_weight
                owner = self._owner_for(ref)
                owner.open(
                    self,
                    Place(self._store, ref, "step" if self._is_step else "method", self._is_trial),
                    multiplier,
                    shows_weight,
                )
                owners[ref.param] = owner
                restore_aliases(stored[ref.param], owner.state, owner.param, ref.param)
            shown = [[owners[x.param].param if x.param in owners else x.param for x in own] for own in refs]
            others = {key: value for key, value in stored.items() if not isinstance(key, Tensor)}
            optimizer.state = state = defaultdict(dict, others | {each.param: each.state for each in owners.values()})
            try:
                with restrict_params(optimizer, groups, shown), self._guard():
                    self._repair(owners.values())
                    result = method()
            except Exception:
                if not self._is_trial:
                    optimizer.state = stored
                    self._close(owners.values())
                raise
            finally:
                optimizer.state = stored
            for ref in managed:
                owner = owners[ref.param]
                owner.state = state.pop(owner.param, {})
                if owner.param is not ref.param:
                    check_untouched(ref, versions[ref.param])
                if self._store.traits.exact_keys is None:
                    note_aliases(stored[ref.param], owner.state, owner.param, ref.param)
            stored.update({key: without_stand_ins(x) for key, x in state.items() if not isinstance(x, dict) or x})
            for group in groups:
                group.update({key: without_stand_ins(value) for key, value in group.items() if key != "params"})
            self.has_changed_weights = True
            self._close(owners.values())
        finally:
            for param, owner in owners.items():
                if owner.session:
                    owner.abandon()
                if not stored[param]:
                    del stored[param]
        compat.bump_versions(list(owners))
        return result

    def _close(self, owners: Collection[Owner]) -> None:
        """Those with copies first, or closing another would round them once more than they need."""
        try:
            for owner in [*self.with_copies, *owners]:
                if owner.session:
                    owner.close()
                    self.with_copies.pop(owner, None)
        finally:  # together, because each kernel pushes the interpreter's own data out of the cache
            launches, self.launches = self.launches, []
            for launch in launches:
                launch()

    def _owner_for(self, ref: ParamRef) -> Owner:
        owner, weight = self._owners.get(ref.param), compat.local(ref.param)
        if owner is None or (owner.shape, owner.device) != (weight.shape, weight.device):
            owner = self._owners[ref.param] = Owner(ref.param)
        if ref.param.grad is not None or ROUNDING_STEP in self._store.optimizer.state.get(ref.param, ()):
            self._store.prepare(ref, {}).setdefault(ROUNDING_STEP, torch.tensor(0, device="cpu")).add_(self._is_step)
        return owner

    def _guard(self) -> contextlib.AbstractContextManager[Any]:
        return PlainTensors() if self._store.traits.exact_keys is None else contextlib.nullcontext()

    def _repair(self, owners: Collection[Owner]) -> None:
        if repair := self._store.traits.repair:
            for owner in owners:
                if owner.place.encoding_for("", owner.place.ref.param.numel()):
                    repair(owner.state)

    def _needs_real_parameters(self, refs: list[ParamRef]) -> bool:
        """A class that finds things by a parameter, or differentiates its gradient, would not know a stand-in."""
        grads: Any = (ref.param.grad for ref in refs)
        if any(grad is not None and grad.requires_grad for grad in grads):
            return True
        return self._store.traits.exact_keys is None and _holds_parameters(self._store.optimizer)


def _holds_parameters(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything but the groups' lists and the state's keys leads to a parameter, its id or a model."""
    groups, own = optimizer.param_groups, vars(optimizer)
    ids = {id(param) for group in groups for param in group["params"]}
    skipped = ("state", "param_groups", "_optimizer_", "_lowbit_")
    level = [value for name, value in own.items() if not name.startswith(skipped[2:]) and name not in skipped]
    level += [value for group in groups for key, value in group.items() if key != "params"]
    level += optimizer.state.values()
    seen = {id(optimizer)}
    for _ in range(6):
        if any(id(x) in ids or (type(x) is int and x in ids) or isinstance(x, torch.nn.Module) for x in level):
            return True
        inner = {id(each): each for each in level if id(each) not in seen and not isinstance(each, _OPAQUE)}
        seen |= inner.keys()
        level = [referent for each in inner.values() for referent in _referents(each)]
    return False


def _referents(value: Any) -> list[Any]:
    is_function = isinstance(value, types.FunctionType)  # its globals would lead everywhere
    return [value.__closure__, value.__defaults__] if is_function else gc.get_referents(value)
