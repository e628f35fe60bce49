"""Which way a converted optimizer's own `step` runs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.notices import warn_once
from lowbit.optim.converted.eager import eager_step
from lowbit.optim.converted.recording.session import Session
from lowbit.optim.converted.store import ConvertedStore
from lowbit.optim.params import Group, ParamRange, ParamRef
from lowbit.optim.state.spec import MASTER


def own_step(
    store: ConvertedStore,
    ranges: Sequence[ParamRange],
    multiplier: float | Tensor | None,
    closure: Callable[[], Any] | None,
) -> None:
    optimizer, granularity = store.optimizer, store.granularity
    refs = [ref for each in ranges for ref in each.refs() if ref.param.grad is not None]
    is_whole = sum(len(each.params) for each in ranges) == sum(len(x["params"]) for x in optimizer.param_groups)
    if granularity == "all" or store.replacement:
        eager_step(store, refs, multiplier)
    elif store.traits.granularity is not None:
        recorded = [[ref for ref in each.refs() if _is_known_to_fuse(store, ref)] for each in ranges]
        positions = {ref.position for own in recorded for ref in own}
        eager_step(store, [ref for ref in refs if ref.position not in positions], multiplier)
        if positions:
            _record(Session(store), store, [each.group for each in ranges], recorded, multiplier, None)
    elif is_whole:  # whatever was promised, this is right
        _record_or_give_up(store, ranges, refs, multiplier, closure)
    else:
        _step_as_promised(store, refs, multiplier)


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


def _record(
    session: Session,
    store: ConvertedStore,
    groups: list[Group],
    refs: Sequence[Sequence[ParamRef]],
    multiplier: float | Tensor | None,
    closure: Callable[[], Any] | None,
) -> None:
    step = functools.partial(compat.own_step(store.original), store.optimizer, *[closure] * (closure is not None))
    session.call(step, groups, refs, None if multiplier is None else float(multiplier))


def _record_or_give_up(
    store: ConvertedStore,
    ranges: Sequence[ParamRange],
    refs: list[ParamRef],
    multiplier: float | Tensor | None,
    closure: Callable[[], Any] | None,
) -> None:
    """Compiled extensions cannot take stand-ins. They fail in the first step, before any weight has changed."""
    optimizer = store.optimizer
    unstepped = [x.param for each in ranges for x in each.refs() if optimizer.state.get(x.param, {}).keys() <= {MASTER}]
    is_first = len(unstepped) == sum(len(each.params) for each in ranges)
    session = Session(store, is_trial=is_first)
    before, random_state = (_counters(optimizer), torch.get_rng_state()) if is_first else (None, None)
    try:
        _record(session, store, optimizer.param_groups, [each.refs() for each in ranges], multiplier, closure)
    except BaseException as error:
        store.discard(unstepped)
        if before is None or random_state is None or session.has_changed_weights or not isinstance(error, Exception):
            raise
        _restore(optimizer, before)
        torch.set_rng_state(random_state)
        try:
            eager_step(store, refs, multiplier)
        except Exception:  # so the fault is not the stand-ins'
            _restore(optimizer, before)
            raise error from None
        for options in (optimizer.defaults, *optimizer.param_groups):
            options["granularity"] = "all"
        warn_once(
            f"lowbit cannot record {store.original.__name__} ({error}). It is shown all its state in FP32 at once, "
            "so memory falls only between steps. Pass granularity='all' to quantize_optimizer_ to accept that."
        )


def _step_as_promised(store: ConvertedStore, refs: list[ParamRef], multiplier: float | Tensor | None) -> None:
    """`step_in_backward` has to call the class once for each parameter."""
    before = _counters(store.optimizer)
    eager_step(store, refs, multiplier)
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
