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
    """Of the first rows. If there are more, the trainer's limit counts too. Reading a stream might use it up."""
    count, completion = len(data) if hasattr(data, "__len__") else 0, getattr(args, "max_completion_length", None) or 0
    with torch.random.fork_rng([]):  # a collator may mask tokens at random
        sample = itertools.islice(data, min(count, _SAMPLED_ROWS)) if count else ()
        rows = heapq.nlargest(_MEASURED_ROWS, (row for row in sample if isinstance(row, Mapping)), key=_row_size)
        lengths = [
            _prompt_length(row["prompt"], tokenizer) if completion and "prompt" in row else _length(row, collator)
            for row in copy.deepcopy(rows)
        ]
    limit = 0 if any(lengths) and count <= _SAMPLED_ROWS else getattr(args, "max_length", None) or 0
    if not (found := max([limit, *lengths])):
        warn_once(
            f'"auto" cannot see how long this trainer\'s sequences are, and plans for {_ASSUMED_LENGTH + completion:,} '
            "tokens. If they are longer, choose a recipe with lowbit plan."
        )
    return (found or _ASSUMED_LENGTH) + completion


def _row_size(row: Mapping[str, Any]) -> int:
    """That of its tokens, or else of its prompt, or else of all its columns."""
    return _size([x for name, x in row.items() if name.endswith("_ids")] or row.get("prompt") or row)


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


def _prompt_length(prompt: Any, tokenizer: Any) -> int:
    text = prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, tokenize=False)
    return len(getattr(tokenizer, "tokenizer", tokenizer).encode(text))
