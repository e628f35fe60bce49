"""`torch.ops.lowbit`: kernels as operators, which is how they get into compiled and exported graphs."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("lowbit", "DEF")

# Each traced call that reads a weight is given its own number. Otherwise the compiler would merge the forward and the
# backward one, and keep the result in between.
call_number = itertools.count().__next__


def define(schema: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, shapes, "Meta")
