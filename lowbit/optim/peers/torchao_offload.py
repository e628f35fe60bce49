"""Reads the state dict of torchao's `CPUOffloadOptimizer`, which holds one optimizer's for each large parameter."""

from collections.abc import Mapping
from typing import Any

import torch

from lowbit.optim.options import MINIMAL_OFFLOADED_SIZE
from lowbit.optim.params import Group, param_ranges

_MISMATCH = (
    "This state dict of torchao's CPUOffloadOptimizer does not fit. "
    "Build the optimizer with the same groups, frozen parameters and minimal_size as the saved one."
)


def is_split(saved: Mapping[str, Any]) -> bool:
    return "offloaded" in saved and "state" not in saved


def joined(saved: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """As one ordinary state dict. torchao leaves out frozen parameters, and keeps the small ones under "on-device"."""
    minimal_size = optimizer.defaults.get(MINIMAL_OFFLOADED_SIZE, 4096)
    on_device = saved.get("on-device", {"param_groups": []})
    large_parts = iter([(group, each["state"]) for each in saved["offloaded"] for group in each["param_groups"]])
    small_parts = iter([(group, on_device["state"]) for group in on_device["param_groups"]])
    states: dict[int, Any] = {}
    groups = []
    for each in param_ranges(optimizer):
        trained = [ref for ref in each.refs() if ref.param.requires_grad]
        shares = [([ref], large_parts) for ref in trained if ref.param.numel() >= minimal_size]
        if small := [ref for ref in trained if ref.param.numel() < minimal_size]:
            shares.append((small, small_parts))
        options: Group = {}
        for refs, parts in shares:
            group, state = next(parts, ({"params": ()}, {}))
            if len(group["params"]) != len(refs):
                raise ValueError(_MISMATCH)
            own = {name: value for name, value in group.items() if name not in ("params", "param_names")}
            if differing := [name for name in options.keys() & own.keys() if options[name] != own[name]]:
                raise ValueError(f"{_MISMATCH} Parameters of one group were saved with different {differing}.")
            options |= own
            states |= {ref.position: state[key] for ref, key in zip(refs, group["params"]) if key in state}
        groups.append(options | {"params": [ref.position for ref in each.refs()]})
    if next(large_parts, None) or next(small_parts, None):
        raise ValueError(_MISMATCH)
    return {"state": states, "param_groups": groups}
