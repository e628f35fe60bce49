"""What an optimizer keeps between steps only to save time. It holds addresses, so a copy or a pickle starts empty."""

from typing import Any

import torch


class _Cache(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def cache_of(optimizer: torch.optim.Optimizer, attribute: str) -> dict[Any, Any]:
    if not isinstance(vars(optimizer).get(attribute), _Cache):
        vars(optimizer)[attribute] = _Cache()
    return vars(optimizer)[attribute]
