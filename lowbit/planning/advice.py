"""When nothing fits: the smallest change to the run that would."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lowbit.planning.rows import Settings

_SHORTEST_SEQUENCE, _MOST_DOUBLINGS = 128, 6


def smallest_change(settings: Settings, fits: Callable[[Settings], bool], can_chunk: bool) -> str | None:
    """It first adds up the changes that leave the result as it is. Then it tries shorter sequences, or more devices."""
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
