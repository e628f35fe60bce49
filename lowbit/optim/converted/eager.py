"""Runs a class's own `step` on FP32 copies of as few values at a time as the class allows."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout, Region
from lowbit.kernels.chunks import chunk_size
from lowbit.notices import warn_once
from lowbit.optim.converted.aliases import note_aliases, restore_aliases
from lowbit.optim.converted.chunk import Fp32Chunk, can_be_chunked
from lowbit.optim.converted.converted_store import ConvertedStore, count_rounding_step
from lowbit.optim.params import Group, ParamRef, restrict_params
from lowbit.optim.state.param_state import ParamState, is_plain_fp32
from lowbit.optim.state.placement import is_offloaded
from lowbit.optim.step.driver import Step
from lowbit.tensor.transposed import transposition_of


def eager_step(step: Step, refs: list[ParamRef]) -> None:
    store = step.store
    states = [step.prepare(ref, {}) for ref in refs]
    for state in states:
        count_rounding_step(state.stored)
    if store.granularity in (None, "all") and not store.replacement:
        _step_together(step, states)
        step.finish([ref.param for ref in refs])
        return
    for ref in refs:
        _step_alone(step, ref)
        step.finish([ref.param])


def _step_together(step: Step, sources: list[ParamState]) -> None:
    store = step.store
    groups, states = store.optimizer.param_groups, store.optimizer.state
    if any(is_offloaded(each.ref.group) for each in sources):
        warn_once(
            "With granularity='all', lowbit shows an optimizer all its state at once, so offload=True saves nothing "
            "during its step. Leave out one of the two."
        )
    chunks = {each.ref.param: Fp32Chunk(each, each.stored, step.control.multiplier) for each in sources}
    # A parameter that has a gradient and no chunk takes its step in another call.
    due = [[x for x in group["params"] if x in chunks or x.grad is None] for group in groups]
    shown = [[chunks[param].param if param in chunks else param for param in params] for params in due]
    others = {key: state for key, state in states.items() if key not in chunks}
    others = _call_step(store, list(chunks.values()), groups, shown, others)
    states.update({key: value for key, value in others.items() if value})
    for chunk in chunks.values():
        chunk.source.stored.update(chunk.commit())


def _step_alone(step: Step, ref: ParamRef) -> None:
    stored = step.store.optimizer.state[ref.param]
    before = dict(stored)
    for region in _regions(step.store, ref, stored):
        chunk = Fp32Chunk(ParamState(step.store, ref, region), before, step.control.multiplier)
        _call_step(step.store, [chunk], [ref.group], [[chunk.param]], {})
        rest = chunk.commit()
    for key, value in rest.items():
        # Counters that were allocated anew between the large buffers would fragment the heap.
        is_counter = region and isinstance(value, Tensor) and value.dim() == 0 and key in stored
        stored[key] = stored[key].copy_(value) if is_counter else value


def _regions(store: ConvertedStore, ref: ParamRef, stored: dict[str, Any]) -> list[Region | None]:
    shard = compat.local(ref.param)
    is_all_fp32 = ref.group["state_format"] == "fp32" and is_plain_fp32(shard) and not is_offloaded(ref.group)
    if store.granularity != "chunk" or is_all_fp32 or not can_be_chunked(ref.param, stored):
        return [None]
    layout, size = Layout.of(shard.shape), chunk_size(shard.device)
    if matrix := transposition_of(shard):  # it cannot be cut
        return list(layout.regions(max(size, layout.columns))) if layout.columns == math.prod(matrix) else [None]
    return list(layout.regions(size))


def _call_step(
    store: ConvertedStore,
    chunks: list[Fp32Chunk],
    groups: list[Group],
    params: list[list[Tensor]],
    others: dict[Any, Any],
) -> dict[Any, Any]:
    """`others` is the state that belongs to no chunk. Returns what the step has made of it."""
    optimizer, traits = store.optimizer, store.traits
    for chunk in chunks:
        restore_aliases(chunk.before, chunk.state, chunk.param, chunk.ref.param)
        if traits.repair and chunk.was_rounded:
            traits.repair(chunk.state)
    stored, shown = optimizer.state, defaultdict(dict, others | {chunk.param: chunk.state for chunk in chunks})
    optimizer.state = shown
    try:
        with restrict_params(optimizer, groups, params):
            compat.own_step(store.original)(optimizer)
    finally:
        optimizer.state = stored
    for chunk in chunks:
        chunk.state = shown.pop(chunk.param)
        if traits.exact_keys is None:
            note_aliases(stored[chunk.ref.param], chunk.state, chunk.param, chunk.ref.param)
        store.choose_formats(chunk.ref, chunk.state, compat.local(chunk.param))
    return shown
