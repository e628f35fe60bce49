"""Optimizers that are written as a `Rule`, whose step decodes, updates and encodes in one pass over memory."""

from lowbit.optim.fused.optimizer import FusedOptimizer, arguments_in
from lowbit.optim.fused.registry import replaces_step_of
from lowbit.optim.fused.rule import CappedStep, Number, Rule, store_momentum
from lowbit.optim.params import Group
from lowbit.optim.state.spec import StateSpec

__all__ = [
    "CappedStep",
    "FusedOptimizer",
    "Group",
    "Number",
    "Rule",
    "StateSpec",
    "arguments_in",
    "replaces_step_of",
    "store_momentum",
]
