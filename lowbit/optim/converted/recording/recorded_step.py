"""One call of a class's method, with proxies for its parameters and state."""

import contextlib
import gc
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.converted.aliases import note_aliases, restore_aliases
from lowbit.optim.converted.chunk import check_untouched
from lowbit.optim.converted.converted_store import count_rounding_step
from lowbit.optim.converted.recording.recorder import Recorder, without_proxies
from lowbit.optim.converted.recording.tape_kernel import run_launches
from lowbit.optim.params import Group, ParamRef, restrict_params
from lowbit.optim.state.param_state import ParamState, is_plain_fp32
from lowbit.optim.state.spec import ROUNDING_STEP
from lowbit.optim.step.caches import cache_of
from lowbit.optim.step.driver import Step
from lowbit.tracing import proxy_operators  # noqa: F401  (it gives proxies their operators)
from lowbit.tracing.proxy import PlainTensors
from lowbit.tracing.working_set import WorkingSet

_OPAQUE = (Tensor, type, types.ModuleType, str)


def recorders_of(optimizer: torch.optim.Optimizer) -> dict[Tensor, Recorder]:
    return cache_of(optimizer, "_lowbit_recorders")


class RecordedStep:
    def __init__(self, step: Step, is_step: bool = True, is_trial: bool = False) -> None:
        """If the class raises in a trial, what is pending is dropped. Otherwise it is applied, as without lowbit."""
        self._step, self._is_step, self._is_trial = step, is_step, is_trial
        self._store, self._recorders = step.store, recorders_of(step.store.optimizer)
        self.working_set = WorkingSet()

    def call(self, method: Callable[[], Any], groups: list[Group], refs: Sequence[Sequence[ParamRef]]) -> Any:
        """Shows `refs` in `groups`. Frozen parameters without state are shown as they are."""
        optimizer, recorders = self._store.optimizer, dict[Tensor, Recorder]()
        multiplier = None if self._step.control.multiplier is None else float(self._step.control.multiplier)
        stored, all_refs = optimizer.state, [ref for own in refs for ref in own]
        managed = [x for x in all_refs if x.param.requires_grad or x.param.grad is not None or stored.get(x.param)]
        needs_real = self._needs_real_parameters(managed)
        versions = {ref.param: compat.version_of(ref.param) for ref in managed}
        try:
            for ref in managed:
                shows_weight = needs_real and multiplier is None and is_plain_fp32(compat.local(ref.param))
                self.working_set.has_changed_weights |= shows_weight
                recorder = self._recorder_for(ref)
                source = ParamState(self._store, ref, purpose="step" if self._is_step else "method")
                recorder.open(self.working_set, source, multiplier, shows_weight, self._is_trial)
                recorders[ref.param] = recorder
                restore_aliases(stored[ref.param], recorder.state, recorder.param, ref.param)
            shown = [[recorders[x.param].param if x.param in recorders else x.param for x in own] for own in refs]
            others = {key: value for key, value in stored.items() if not isinstance(key, Tensor)}
            optimizer.state = state = defaultdict(
                dict, others | {each.param: each.state for each in recorders.values()}
            )
            try:
                with restrict_params(optimizer, groups, shown), self._guard():
                    self._repair(recorders.values())
                    result = method()
            except Exception:
                if not self._is_trial:
                    optimizer.state = stored
                    self._close(recorders.values())
                raise
            finally:
                optimizer.state = stored
            for ref in managed:
                recorder = recorders[ref.param]
                recorder.state = state.pop(recorder.param, {})
                if recorder.param is not ref.param:
                    check_untouched(ref, versions[ref.param])
                if self._store.traits.exact_keys is None:
                    note_aliases(stored[ref.param], recorder.state, recorder.param, ref.param)
            stored.update({key: without_proxies(x) for key, x in state.items() if not isinstance(x, dict) or x})
            for group in groups:
                group.update({key: without_proxies(value) for key, value in group.items() if key != "params"})
            self.working_set.has_changed_weights = True
            self._close(recorders.values())
        finally:
            for param, recorder in recorders.items():
                if recorder.working_set:
                    recorder.abandon()
                if not stored[param]:
                    del stored[param]
        self._step.finish(list(recorders))
        return result

    def _close(self, recorders: Collection[Recorder]) -> None:
        """Those with copies first, or closing another would round them once more than they need."""
        try:
            for recorder in [*self.working_set.recorders, *recorders]:
                if recorder.working_set:
                    recorder.close()
                    self.working_set.discard(recorder)
        finally:  # together, because each kernel pushes the interpreter's own data out of the cache
            run_launches(self.working_set.launches.values())

    def _recorder_for(self, ref: ParamRef) -> Recorder:
        recorder, weight = self._recorders.get(ref.param), compat.local(ref.param)
        if recorder is None or (recorder.shape, recorder.device) != (weight.shape, weight.device):
            recorder = self._recorders[ref.param] = Recorder(ref.param)
        if ref.param.grad is not None or ROUNDING_STEP in self._store.optimizer.state.get(ref.param, ()):
            count_rounding_step(self._store.prepare(ref, {}), self._is_step)
        return recorder

    def _guard(self) -> contextlib.AbstractContextManager[Any]:
        return PlainTensors() if self._store.traits.exact_keys is None else contextlib.nullcontext()

    def _repair(self, recorders: Collection[Recorder]) -> None:
        if repair := self._store.traits.repair:
            for recorder in recorders:
                if recorder.source.encoding_for("", recorder.source.ref.param.numel()):
                    repair(recorder.state)

    def _needs_real_parameters(self, refs: list[ParamRef]) -> bool:
        """A class that finds things by a parameter, or differentiates its gradient, would not know a proxy."""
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
