"""The parts of a training run, under names that do not depend on how the model is wrapped."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lowbit import compat
from lowbit.optim.params import ParamRef, param_refs
from lowbit.optim.state.placement import wait_for_offloaded_state
from lowbit.optim.step.base import unwrapped

Optimizers = Optimizer | Sequence[Optimizer] | None


class Run:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or compat.is_compiled(model):
            model = next(model.children())
        self.model = model
        listed = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers or ())
        self.optimizers = [_checked(unwrapped(optimizer)) for optimizer in listed]
        for optimizer in self.optimizers:
            wait_for_offloaded_state(optimizer)

        state = model.state_dict(keep_vars=True)
        self.keys = {compat.without_compile_prefix(key): key for key in state}  # the model's own key for each name
        self.entries: dict[str, Any] = {name: state[key] for name, key in self.keys.items()}
        self.metadata = compat.metadata_of(state)
        self.names = {id(value): name for name, value in reversed(self.entries.items())}
        self.owners = {id(ref.param): (each, ref) for each in self.optimizers for ref in param_refs(each)}

    def name_of(self, ref: ParamRef) -> str:
        if id(ref.param) not in self.names:
            raise ValueError(f"The optimizer's {ref} is not in the model. Pass a module that holds all its parameters.")
        return self.names[id(ref.param)]

    def state_of(self, param: Tensor) -> dict[str, Any]:
        return self.owners[id(param)][0].state.get(param, {}) if id(param) in self.owners else {}


def _checked(optimizer: Optimizer) -> Optimizer:
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise TypeError(
            "Use ZeroRedundancyOptimizer's own consolidate_state_dict(), state_dict() and load_state_dict()."
        )
    return optimizer
