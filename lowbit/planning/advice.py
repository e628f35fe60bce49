"""Searches other settings of a run: the longest sequence that fits, or the smallest change with which it would."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lowbit.planning.rows import Settings

_SHORTEST_SEQUENCE, _MOST_DOUBLINGS, _REFINEMENTS, _GROWTH = 128, 6, 2, 4
Needed = Callable[[Settings], int]  # in bytes. Each call is a trace, which takes seconds


def longest_sequence(settings: Settings, size: int, needed: Needed, limit: int, most: int | None) -> int:
    """Up to `most`, the model's own limit. `settings` needs `size`, which fits. Attention may grow with the square."""
    low, most = settings.sequence_length, most or _GROWTH * settings.sequence_length
    while low < most:
        high = min(_GROWTH * low, most)
        if (too_much := needed(replace(settings, sequence_length=high))) > limit:
            break
        low, size = high, too_much
    else:
        return low
    for _ in range(_REFINEMENTS):
        middle = low + (high - low) * (limit - size) // (too_much - size) * 49 // 50
        if middle == low:
            break
        if (found := needed(replace(settings, sequence_length=middle))) <= limit:
            low, size = middle, found
        else:
            high, too_much = middle, found
    return low


def smallest_change(settings: Settings, needed: Needed, limit: int, can_chunk: bool) -> str | None:
    """It first adds up the changes that leave the result as it is. Then it tries shorter sequences, or more devices."""

    def fits(own: Settings) -> bool:
        return needed(own) <= limit

    made: list[str] = []
    for description, changes in _harmless_changes(settings, can_chunk):
        made, settings = [*made, description], replace(settings, **changes)
        if fits(settings):
            return " and ".join(made)
    lengths = [x for x in (settings.sequence_length >> n for n in range(1, 24)) if x >= _SHORTEST_SEQUENCE]
    if lengths and fits(replace(settings, sequence_length=lengths[-1])):
        length = next(each for each in lengths if fits(replace(settings, sequence_length=each)))
        return " and ".join([*made, f"sequences of {length:,} tokens"])
    counts = (settings.devices << n for n in range(1, _MOST_DOUBLINGS + 1))
    devices = next((each for each in counts if fits(replace(settings, devices=each))), None)
    return None if devices is None else " and ".join([*made, f"{devices} devices"])


def _harmless_changes(own: Settings, can_chunk: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    if can_chunk and not own.chunked_loss:
        yield "a chunked loss, as SFTTrainer's", {"chunked_loss": True}
    if not own.activation_checkpointing:
        yield "activation checkpointing", {"activation_checkpointing": True}
    if own.batch_size > 1:
        steps = own.batch_size * own.accumulation_steps
        yield f"a batch of 1 in {steps} micro-batches", {"batch_size": 1, "accumulation_steps": steps}
