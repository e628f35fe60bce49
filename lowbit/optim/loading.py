"""Loads a state dict: checks all of it first, then converts it one tensor at a time."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowbit.formats.catalog import FORMAT_VERSION, check_version
from lowbit.optim import storage
from lowbit.optim.member import Member, members
from lowbit.optim.rule import Group
from lowbit.tensor import QuantizedTensor
from lowbit.tensor.quantized import has_negatives

if TYPE_CHECKING:
    from lowbit.optim.base import LowBitOptimizer

# These say how this optimizer holds and computes things, so a state dict does not change them.
_KEPT_OPTIONS = ("state_format", "fused", "foreach", "capturable", "differentiable", "format_version")


class Loader:
    def __init__(self, optimizer: LowBitOptimizer) -> None:
        self._optimizer = optimizer
        self._states: dict[int, Mapping[str, Any]] = {}  # by the parameter's position

    def check(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Raise if `saved` cannot be loaded. Otherwise keep its state, and return the rest."""
        optimizer = self._optimizer
        if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
            raise ValueError(
                f"This is no optimizer state dict: its keys are {list(saved)}. Pass optimizer.state_dict()."
            )
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The saved groups have {sizes[0]} parameters, and this optimizer's have {sizes[1]}. "
                "Build it with the same groups as the saved one."
            )
        groups = [_merge(live, group) for live, group in zip(optimizer.param_groups, saved["param_groups"])]
        for group in groups:
            optimizer._check_group(group)

        owners = [(key, group) for group in groups for key in group["params"]]
        if strays := set(saved["state"]) - {key for key, _ in owners}:
            raise ValueError(f"The state dict is damaged: no group has the parameters {strays}. Restore another copy.")
        for member, (key, group) in zip(members(optimizer), owners):
            if state := saved["state"].get(key):
                try:
                    _check_state(state, member.param, optimizer._required_keys(group))
                except ValueError as error:
                    raise ValueError(
                        f"Cannot load the state of {member}: {error}. Check that it was saved from the same "
                        "model and kind of optimizer, or restore another copy."
                    ) from None
                self._states[member.position] = dict(state)
        return {**saved, "state": {}, "param_groups": groups}

    def install(self) -> None:
        for member in members(self._optimizer):
            for key, value in self._states.pop(member.position, {}).items():
                self._optimizer.state[member.param][key] = self._adopt(member, key, value)

    def _adopt(self, member: Member, key: str, value: Any) -> Any:
        if key == "step":
            return torch.tensor(float(value), dtype=torch.float32, device="cpu")
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if not value.is_floating_point():
            return value.to(member.param.device, copy=True)
        return storage.copy_as(value, self._optimizer._encoding_for(member, key, value), member.param.device)


def _merge(live: Group, saved: Group) -> Group:
    check_version(saved.get("format_version", FORMAT_VERSION), "The optimizer's state dict")
    merged = live | {name: value for name, value in saved.items() if name not in _KEPT_OPTIONS}
    if live["block_size"] is not None or live["state_format"] != saved.get("state_format"):
        merged["block_size"] = live["block_size"]
    return merged


def _check_state(state: Mapping[str, Any], param: Tensor, required: dict[str, bool]) -> None:
    for key in ["step", *required] if required else []:
        if key not in state:
            raise ValueError(f"{key!r} is missing")
    if "step" in state and not _is_count(state["step"]):
        raise ValueError(f"'step' is {state['step']!r}, which is no count")
    for key, value in state.items():
        if isinstance(value, Tensor) and value.is_meta and not param.is_meta:
            raise ValueError(f"{key!r} is on the meta device, and holds no values")
        if isinstance(value, QuantizedTensor) and not value._payload.packed.has_valid_scales():
            raise ValueError(f"{key!r} is damaged, with scales that are negative, out of order or not finite")
    for key, signed in required.items():
        value = state[key]
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.layout != torch.strided:
            raise ValueError(f"{key!r} is {getattr(value, 'dtype', type(value))}, not a dense floating-point tensor")
        if value.shape != param.shape:
            raise ValueError(f"{key!r} has the shape {tuple(value.shape)}")
        if not signed and has_negatives(value):
            raise ValueError(f"{key!r} is damaged, with negative values")


def _is_count(step: Any) -> bool:
    if isinstance(step, Tensor) and step.numel() == 1 and not step.is_meta:
        step = step.item()
    return isinstance(step, numbers.Real) and float(step) >= 0 and float(step).is_integer()
