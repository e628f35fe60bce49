"""How long a Trainer's sequences are, once they are tokenized, padded and completed."""

import copy
import heapq
import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from lowbit.notices import warn_once

_SAMPLED_ROWS, _MEASURED_ROWS, _ASSUMED_LENGTH = 10_000, 8, 2048


def longest_sequence(args: Any, data: Any, collator: Any, tokenizer: Any) -> int:
    """Of the first rows. If there are more, the trainer's limit counts too."""
    # Reading any other stream might use it up.
    is_repeatable = hasattr(data, "__len__") or type(data).__module__.startswith("datasets.")
    completion = getattr(args, "max_completion_length", None)
    with torch.random.fork_rng([]):  # a collator may mask tokens at random
        rows = heapq.nlargest(_MEASURED_ROWS, itertools.islice(data, _SAMPLED_ROWS) if is_repeatable else (), key=_size)
        rows = [copy.deepcopy(row) for row in rows if isinstance(row, Mapping)]
        lengths = [_prompt_length(x, tokenizer) + completion if completion else _length(x, collator) for x in rows]
    is_whole = any(lengths) and hasattr(data, "__len__") and len(data) <= _SAMPLED_ROWS
    if found := max([0 if is_whole else getattr(args, "max_length", None) or 0, *lengths]):
        return found
    warn_once(
        f'"auto" cannot see how long this trainer\'s sequences are, and plans for {_ASSUMED_LENGTH:,} tokens. If they '
        "are longer, choose a recipe with lowbit plan."
    )
    return _ASSUMED_LENGTH


def _size(value: Any) -> int:
    """Roughly, in characters or tokens."""
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value)) if value and not isinstance(value[0], int | float) else len(value)
    return len(value) if isinstance(value, str) else math.prod(getattr(value, "shape", ()))


def _length(row: Mapping[str, Any], collator: Any) -> int:
    """A collator may need the row's text, or fail on it, as the Trainer removes the columns that no model takes."""
    for columns in (row, {name: x for name, x in row.items() if name in ("input_ids", "attention_mask", "labels")}):
        with suppress(Exception):
            return copy.copy(collator)([columns])["input_ids"].shape[-1]
    return len(row.get("input_ids", ()))


def _prompt_length(row: Mapping[str, Any], tokenizer: Any) -> int:
    prompt = row.get("prompt", "")
    text = prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, tokenize=False)
    return len(getattr(tokenizer, "tokenizer", tokenizer).encode(text))
