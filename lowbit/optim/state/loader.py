"""Loads a state dict: checks all of it first, then converts it one tensor at a time."""

import copy
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import FORMAT_VERSION, check_version
from lowbit.optim.options import OPTIONAL_KEYS
from lowbit.optim.params import Group, ParamRef, param_refs
from lowbit.optim.peer_options import has_l2_decay, overrides_of, warn_of_l2_decay
from lowbit.optim.peers import foreign_state as peer_state
from lowbit.optim.peers import torchao_offload
from lowbit.optim.state import masters, storage
from lowbit.optim.state.spec import MASTER, ROUNDING_STEP, STEP, StateSpec
from lowbit.optim.state.store import LowBitStore
from lowbit.released_shapes import in_shape_of_weights
from lowbit.tensor import QuantizedTensor, access
from lowbit.tensor.quantized import has_negatives

# These say how this optimizer holds and computes things, so a state dict does not change them.
KEPT_OPTIONS = (
    "state_format",
    "master_weight_bits",
    "granularity",
    "offload",
    "fused",
    "foreach",
    "capturable",
    "differentiable",
    "format_version",
    *OPTIONAL_KEYS,
)


class Loader:
    def __init__(self, store: LowBitStore) -> None:
        self._store = store
        self._states: dict[int, Mapping[str, Any]] = {}  # by the parameter's position
        self._shared_state: dict[Any, Any] = {}  # some optimizers keep state under a name of their own

    def check(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Raise if `saved` cannot be loaded. Otherwise keep its state, and return the rest."""
        optimizer = self._store.optimizer
        if torchao_offload.is_split(saved):
            saved = torchao_offload.joined(saved, optimizer)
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
        try:
            groups = [_merge(live, group) for live, group in zip(optimizer.param_groups, saved["param_groups"])]
            for group in groups:
                self._store.check_group(group)
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"A saved option is damaged: {error}. Restore another copy.") from None

        owners = [(key, group) for group in groups for key in group["params"]]
        others = set(saved["state"]) - {key for key, _ in owners}
        self._shared_state = {key: saved["state"][key] for key in others if isinstance(key, str)}
        if strays := others - self._shared_state.keys():
            raise ValueError(f"The state dict is damaged: no group has the parameters {strays}. Restore another copy.")
        states = {ref.param: saved["state"].get(key, {}) for ref, (key, _) in zip(param_refs(optimizer), owners)}
        states |= in_shape_of_weights(states)
        for ref, (_, group) in zip(param_refs(optimizer), owners):
            state = states[ref.param]
            if any(value is not None for value in state.values()):  # older SGD saves a momentum of None
                self._states[ref.position] = self.checked(ref, group, dict(state))
        return {**saved, "state": {}, "param_groups": groups}

    def checked(self, live: ParamRef, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        """One parameter's saved state, under this optimizer's names. `group` is its group after loading."""
        store, ref = self._store, live._replace(group=group)
        declared = store.declared_for(ref)
        overrides_of(store.optimizer, ref)  # a bad one must raise before the old state is dropped
        if peer_state.is_from_bitsandbytes(state) and has_l2_decay(group):
            warn_of_l2_decay()
        try:
            if peer_state.is_foreign(state):  # rounded at once, so that only one parameter's state is ever in FP32
                state = peer_state.decode_state(state)
                _check_state(state, ref.param, declared)
                state = {key: store.adopt(ref, key, value) for key, value in state.items()}
            state = state if state.keys() == {MASTER} else store.completed(ref.group, state)
            _check_state(state, ref.param, declared, store.full_size_keys(state))
        except ValueError as error:
            raise ValueError(
                f"Cannot load the state of {live}: {error}. Check that it was saved from the same "
                "model and kind of optimizer, or restore another copy."
            ) from None
        return state

    def install(self) -> None:
        for ref in param_refs(self._store.optimizer):
            self._store.load(ref, self._states.pop(ref.position, {}).items())
        self._store.optimizer.state.update(copy.deepcopy(self._shared_state))


def _merge(live: Group, saved: Group) -> Group:
    check_version(saved.get("format_version", FORMAT_VERSION), "The optimizer's state dict")
    merged = live | {name: value for name, value in saved.items() if name not in KEPT_OPTIONS}
    if live["block_size"] is not None or live["state_format"] != saved.get("state_format"):
        merged["block_size"] = live["block_size"]
    if isinstance(live.get("lr"), Tensor):  # it may be on a device, for a capturable step
        merged["lr"] = live["lr"].new_tensor(float(merged["lr"]))
    elif isinstance(merged.get("lr"), Tensor):  # torchao saves a tensor
        merged["lr"] = float(merged["lr"])
    # The first release saved "all" for every unknown class. Its groups are those without "offload".
    if saved.get("granularity") == "all" and "offload" in saved and live.get("granularity", "") is None:
        merged["granularity"] = "all"  # the class may need plain tensors, and only a first step can find that out
    merged["state_formats"] = saved.get("state_formats", {}) | live["state_formats"]
    return merged


def _check_state(
    state: Mapping[str, Any], param: Tensor, required: Mapping[str, StateSpec], full_size: Collection[str] = ()
) -> None:
    if state.keys() == {MASTER}:  # loaded with the weights, before the first step
        required = {}
    for key in [STEP, *required] if required else []:
        if key not in state:
            raise ValueError(f"{key!r} is missing")
    for key in state.keys() & {STEP, ROUNDING_STEP}:
        if not _is_count(state[key]):
            raise ValueError(f"{key!r} is {state[key]!r}, which is no count")
    for key, spec in required.items():
        value = state[key]
        if not storage.is_dense_float(value):
            raise ValueError(f"{key!r} is {getattr(value, 'dtype', type(value))}, not a dense floating-point tensor")
        if spec.signed is False and has_negatives(compat.local(value)):
            raise ValueError(f"{key!r} is damaged, with negative values")
    for key, value in state.items():
        if key == MASTER:
            masters.check_master(value, param)
        if isinstance(value, Tensor):
            _check_tensor(key, value, param, must_fit=key in required or key in full_size)


def _check_tensor(key: str, value: Tensor, param: Tensor, must_fit: bool) -> None:
    shard = compat.local(value)
    # An unknown class's state may have any shape, such as a preconditioner's or a projection's.
    if value.shape != param.shape and must_fit:
        raise ValueError(f"{key!r} has the shape {tuple(value.shape)}")
    if value.dim() and value.shape == param.shape and compat.placements(value) != compat.placements(param):
        raise ValueError(f"{key!r} is not sharded like the parameter, as torch.distributed.checkpoint would load it")
    if value.is_meta and not param.is_meta:
        raise ValueError(f"{key!r} is on the meta device, and holds no values")
    if isinstance(shard, QuantizedTensor) and not access.stored_blocks(shard).has_valid_scales():
        raise ValueError(f"{key!r} is damaged, with scales that are negative, out of order or not finite")


def _is_count(step: Any) -> bool:
    if isinstance(step, Tensor) and step.numel() == 1 and not step.is_meta:
        step = step.item()
    return isinstance(step, numbers.Real) and float(step) >= 0 and float(step).is_integer()
