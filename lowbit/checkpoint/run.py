"""The parts of a training run, under names that do not depend on how the model is wrapped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowbit.optim.base import LowBitOptimizer
from lowbit.optim.fused import FusedOptimizer
from lowbit.optim.member import Member, members

Optimizers = Optimizer | Sequence[Optimizer] | None


class Run:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or "_orig_mod" in model._modules:
            model = next(model.children())
        self.model = model
        listed = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers or ())
        self.optimizers = [_unwrapped(optimizer) for optimizer in listed]

        state = model.state_dict(keep_vars=True)
        self.keys = {key.replace("_orig_mod.", ""): key for key in state}  # the model's own key for each name
        self.entries: dict[str, Any] = {name: state[key] for name, key in self.keys.items()}
        self.metadata = getattr(state, "_metadata", None)
        self.names = {id(value): name for name, value in reversed(self.entries.items())}
        self.owners = {id(member.param): (each, member) for each in self.optimizers for member in members(each)}

    def name_of(self, member: Member) -> str:
        if id(member.param) not in self.names:
            raise ValueError(
                f"The optimizer's {member} is not in the model. Pass a module that holds all its parameters."
            )
        return self.names[id(member.param)]

    def state_of(self, param: Tensor) -> dict[str, Any]:
        return self.owners[id(param)][0].state.get(param, {}) if id(param) in self.owners else {}


def _unwrapped(optimizer: Any) -> Optimizer:
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise TypeError(
            "Use ZeroRedundancyOptimizer's own consolidate_state_dict(), state_dict() and load_state_dict()."
        )
    inner = getattr(optimizer, "optimizer", None)  # accelerate and Lightning wrap it
    return _unwrapped(inner) if isinstance(inner, Optimizer) and inner.state is optimizer.state else optimizer


def family(optimizer: Optimizer) -> str:
    """Optimizers of one family can continue each other's runs, as `AdamW8bit` and stock AdamW can."""
    shared = (LowBitOptimizer, FusedOptimizer, torch.optim.Optimizer)
    own = [cls for cls in type(optimizer).__mro__ if issubclass(cls, Optimizer) and cls not in shared]
    name = own[-1].__name__.lstrip("_")
    return "Adam" if name == "AdamW" else name
