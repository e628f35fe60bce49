"""Runs a class's own `step` on FP32 copies of as few values at a time as the class allows."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout, Region
from lowbit.notices import warn_once
from lowbit.optim.converted.aliases import note_aliases, restore_aliases
from lowbit.optim.converted.chunk import Fp32Chunk, can_be_chunked, is_plain_fp32
from lowbit.optim.converted.store import ConvertedStore
from lowbit.optim.params import Group, ParamRef, restrict_params
from lowbit.optim.state.placement import is_offloaded
from lowbit.optim.state.spec import MASTER, ROUNDING_STEP

# Elements in a chunk: enough to outweigh the cost of calling `step`, and on a CPU few enough to stay in cache.
CPU_CHUNK_SIZE = 1 << 20
ACCELERATOR_CHUNK_SIZE = 1 << 24


def eager_step(store: ConvertedStore, refs: list[ParamRef], multiplier: float | Tensor | None) -> None:
    states = store.optimizer.state
    unstepped = {ref.param for ref in refs if states.get(ref.param, {}).keys() <= {MASTER}}
    try:
        for ref in refs:
            store.prepare(ref, {}).setdefault(ROUNDING_STEP, torch.tensor(0, device="cpu")).add_(1)
        if store.granularity in (None, "all") and not store.replacement:
            _step_together(store, refs, multiplier)
        else:
            for ref in refs:
                _step_alone(store, ref, multiplier)
                unstepped.discard(ref.param)
    except BaseException:
        store.discard(unstepped)
        raise
    compat.bump_versions([ref.param for ref in refs])


def _step_together(store: ConvertedStore, refs: list[ParamRef], multiplier: float | Tensor | None) -> None:
    groups, states = store.optimizer.param_groups, store.optimizer.state
    if any(is_offloaded(ref.group) for ref in refs):
        warn_once(
            "With granularity='all', lowbit shows an optimizer all its state at once, so offload=True saves nothing "
            "during its step. Leave out one of the two."
        )
    chunks = {ref.param: Fp32Chunk(ref, states[ref.param], multiplier) for ref in refs}
    shown = [[chunks[param].param if param in chunks else param for param in group["params"]] for group in groups]
    others = {key: state for key, state in states.items() if key not in chunks}
    others = _call_step(store, list(chunks.values()), groups, shown, others)
    states.update({key: value for key, value in others.items() if value})
    for chunk in chunks.values():
        states[chunk.ref.param].update(_commit(store, chunk))


def _step_alone(store: ConvertedStore, ref: ParamRef, multiplier: float | Tensor | None) -> None:
    stored = store.optimizer.state[ref.param]
    before = dict(stored)
    for region in _regions(store, ref, stored):
        chunk = Fp32Chunk(ref, before, multiplier, region)
        _call_step(store, [chunk], [ref.group], [[chunk.param]], {})
        rest = _commit(store, chunk)
    for key, value in rest.items():
        # Counters that were allocated anew between the large buffers would fragment the heap.
        is_counter = region and isinstance(value, Tensor) and value.dim() == 0 and key in stored
        stored[key] = stored[key].copy_(value) if is_counter else value


def _regions(store: ConvertedStore, ref: ParamRef, stored: dict[str, Any]) -> list[Region | None]:
    shard = compat.local(ref.param)
    is_all_fp32 = ref.group["state_format"] == "fp32" and is_plain_fp32(shard) and not is_offloaded(ref.group)
    if store.granularity != "chunk" or is_all_fp32 or not can_be_chunked(ref.param, stored):
        return [None]
    return list(Layout.of(shard.shape).regions(CPU_CHUNK_SIZE if shard.is_cpu else ACCELERATOR_CHUNK_SIZE))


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
        restore_aliases(chunk.stored, chunk.state, chunk.param, chunk.ref.param)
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
            store.exempt_copies_of_weights(chunk.ref, chunk.state, compat.local(chunk.param))
    return shown


def _commit(store: ConvertedStore, chunk: Fp32Chunk) -> dict[str, Any]:
    return chunk.commit(store.optimizer.state[chunk.ref.param], functools.partial(store.encoding_for, chunk.ref))
