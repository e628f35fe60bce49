"""The Trainer passes its rate, betas and epsilon only to the optimizers that it knows by name."""

import functools
import inspect
from typing import Any

import torch
from transformers import TrainingArguments

from lowbit.optim.options import GIVEN_BY_GROUP
from lowbit.optim.step.base import store_of


def pass_on_arguments(args: TrainingArguments, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
    """Replace each option that one of lowbit's optimizers has only by default."""
    if GIVEN_BY_GROUP not in vars(optimizer) or optimizer.state:
        return
    parameters = inspect.signature(type(optimizer)).parameters
    wanted: dict[str, Any] = {"lr": args.learning_rate}
    if store_of(optimizer).family == "Adam":
        wanted |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    for name, value in wanted.items():
        # An option that was left out is the very object in the signature. One that was passed is at most equal.
        if name not in parameters or optimizer.defaults.get(name) is not parameters[name].default:
            continue
        default = optimizer.defaults[name]
        groups = [
            group
            for group, own in zip(optimizer.param_groups, vars(optimizer)[GIVEN_BY_GROUP])
            if name not in own and group.get("initial_lr" if name == "lr" else name, group[name]) == default
        ]
        optimizer.defaults[name] = value
        if name == "lr":
            _change_rate(groups, optimizer, getattr(scheduler, "scheduler", scheduler), args)
        else:
            for group in groups:
                group[name] = value


def _change_rate(groups: list[Any], optimizer: torch.optim.Optimizer, scheduler: Any, args: TrainingArguments) -> None:
    """The scheduler exists already, and has taken its starting point from the old rate."""
    rate, floor = args.learning_rate, dict(args.lr_scheduler_kwargs or {}).get("min_lr")  # type: ignore[arg-type]
    for index, group in enumerate(optimizer.param_groups):
        if not any(group is each for each in groups):
            continue
        group["lr"] = group["lr"] / group["initial_lr"] * rate if "initial_lr" in group else rate
        if hasattr(scheduler, "base_lrs"):
            group["initial_lr"] = scheduler.base_lrs[index] = rate
            scheduler.get_last_lr()[index] = group["lr"]
    for schedule in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(schedule, functools.partial):
            if "lr_init" in schedule.keywords:
                schedule.keywords["lr_init"] = rate
            if floor is not None and "min_lr_rate" in schedule.keywords:
                schedule.keywords["min_lr_rate"] = floor / rate
