"""Opens files of format 3, which gave transposed weights and their state the shape (outputs, inputs)."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowbit import compat
from lowbit.tensor.transposed import swapped, transposition_of


def are_saved_swapped(pairs: Iterable[tuple[Tensor, Any]]) -> bool:
    """Each pair is a weight and its saved value. A square matrix does not show it, but the others in its model do."""
    return any(value.shape[-2:] == weight.shape[:-3:-1] != weight.shape[-2:] for weight, value in pairs)


def in_shape_of_weights(states: Mapping[Any, Mapping[str, Any]]) -> dict[Tensor, dict[str, Any]]:
    """The states that an optimizer saved in format 3 for transposed weights, in today's shape. Both are by weight."""
    own = {weight: state for weight, state in states.items() if transposition_of(weight)}
    full = {w: {key: x for key, x in own[w].items() if getattr(x, "ndim", 0) == w.dim()} for w in own}
    if not are_saved_swapped((weight, x) for weight in full for x in full[weight].values()):
        return {}
    return {weight: {**own[weight], **{key: swapped(x) for key, x in full[weight].items()}} for weight in own}


@functools.cache
def expect_older_optimizer_state() -> None:
    """A stock optimizer has no hook of lowbit's when it loads, so its state is put right before its next step."""
    register_optimizer_step_pre_hook(_swap_older_state)


@compat.outside_compile
@torch.no_grad()
def _swap_older_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    optimizer.state.update(in_shape_of_weights(optimizer.state))
