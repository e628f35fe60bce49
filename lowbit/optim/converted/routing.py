"""Which way a converted optimizer's own `step` runs."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.notices import warn_once
from lowbit.optim.converted.converted_store import ConvertedStore
from lowbit.optim.converted.eager import eager_step
from lowbit.optim.converted.recording.recorded_step import RecordedStep
from lowbit.optim.converted.recording.repeats import by_kind, repeat_launches
from lowbit.optim.params import Group, ParamRange, ParamRef
from lowbit.optim.state.spec import MASTER
from lowbit.optim.step.driver import Step


def own_step(step: Step, ranges: Sequence[ParamRange], closure: Callable[[], Any] | None) -> None:
    store = step.store
    refs = [ref for each in ranges for ref in each.refs() if ref.param.grad is not None]
    is_whole = sum(len(each.params) for each in ranges) == sum(len(x["params"]) for x in store.optimizer.param_groups)
    if store.granularity == "all" or store.replacement:
        eager_step(step, refs)
    elif store.traits.granularity is not None:
        recorded = [[ref for ref in each.refs() if _is_known_to_fuse(store, ref)] for each in ranges]
        positions = {ref.position for own in recorded for ref in own}
        eager_step(step, [ref for ref in refs if ref.position not in positions])
        _record_once_for_each_kind(step, [each.group for each in ranges], recorded)
    elif is_whole and (refs or store.granularity is None):  # whatever was promised, this is right
        _record_or_give_up(step, ranges, refs, closure)
    else:
        _step_as_promised(step, refs)


def _is_known_to_fuse(store: ConvertedStore, ref: ParamRef) -> bool:
    """A stock class can be shown chunks, which is better than whole FP32 copies where there would be no kernel."""
    param, group = ref.param, ref.group
    return (
        store.traits.is_recordable
        and store.granularity == "chunk"
        and param.grad is not None
        and param.grad.layout == torch.strided
        and param.numel() >= MIN_QUANTIZED_SIZE
        and group["state_format"] != "fp32"
        and not group.get("fused")
        and bool(store.optimizer.state.get(param, {}).keys() - {MASTER})
    )


def _record_once_for_each_kind(step: Step, groups: list[Group], refs: list[list[ParamRef]]) -> None:
    """A stock class takes the same step for all parameters of a kind, so recording one is enough."""
    kinds = [by_kind(step, own) for own in refs]
    if not any(kinds):
        return
    recording = RecordedStep(step)
    _record(recording, step, groups, [[same[0] for same in own] for own in kinds], None)
    rest = [repeat_launches(step, own, recording.working_set.launches) for own in kinds]
    if any(rest):
        _record(RecordedStep(step), step, groups, rest, None)


def _record(
    recording: RecordedStep, step: Step, groups: list[Group], refs: Sequence[Sequence[ParamRef]], closure: Any
) -> None:
    store = step.store
    method = functools.partial(compat.own_step(store.original), store.optimizer, *[closure] * (closure is not None))
    recording.call(method, groups, refs)


def _record_or_give_up(step: Step, ranges: Sequence[ParamRange], refs: list[ParamRef], closure: Any) -> None:
    """Compiled extensions cannot take proxies. They fail in the first step, before any weight has changed."""
    store, optimizer = step.store, step.store.optimizer
    is_first = all(step.is_first_for(ref) for each in ranges for ref in each.refs())
    recording = RecordedStep(step, is_trial=is_first)
    before, random_state = (_counters(optimizer), torch.get_rng_state()) if is_first else (None, None)
    try:
        _record(recording, step, optimizer.param_groups, [each.refs() for each in ranges], closure)
    except Exception as error:
        if before is None or random_state is None or recording.working_set.has_changed_weights:
            raise
        step.roll_back()
        _restore(optimizer, before)
        torch.set_rng_state(random_state)
        try:
            eager_step(step, refs)
        except Exception:  # so the fault is not the proxies'
            _restore(optimizer, before)
            raise error from None
        for options in (optimizer.defaults, *optimizer.param_groups):
            options["granularity"] = "all"
        warn_once(
            f"lowbit cannot record {store.original.__name__} ({error}). It is shown all its state in FP32 at once, "
            "so memory falls only between steps. Pass granularity='all' to quantize_optimizer_ to accept that."
        )


def _step_as_promised(step: Step, refs: list[ParamRef]) -> None:
    """`step_in_backward` has to call the class once for each parameter."""
    store = step.store
    before = _counters(store.optimizer)
    eager_step(step, refs)
    for old, new in zip(before, _counters(store.optimizer)):
        if changed := [key for key in new if not _is_equal(old.get(key), new[key])]:
            raise RuntimeError(
                f"{store.original.__name__} changes {changed[0]!r} in each call of step(), so it cannot be called once "
                "for each parameter. Leave out granularity, and use quantize_gradients_ in place of step_in_backward."
            )


def _counters(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    """Copies of the numbers that the optimizer keeps outside its parameters' state."""
    return [
        {
            key: copy.deepcopy(value)
            for key, value in each.items()
            if _is_number(value) and key not in compat.BOOKKEEPING
        }
        for each in _own_dicts(optimizer)
    ]


def _restore(optimizer: torch.optim.Optimizer, counters: list[dict[Any, Any]]) -> None:
    for own, old in zip(_own_dicts(optimizer), copy.deepcopy(counters)):
        for key in [key for key, value in own.items() if _is_number(value) and key not in compat.BOOKKEEPING]:
            del own[key]
        own.update(old)


def _own_dicts(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    return [vars(optimizer), optimizer.state, *optimizer.param_groups]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and value.numel() == 1 and value.is_leaf)


def _is_equal(old: Any, new: Any) -> bool:
    return old is not None and bool(old == new)
