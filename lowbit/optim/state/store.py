"""Creates, converts, places and loads an optimizer's state. All of it lives in `optimizer.state`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE, state_encoding
from lowbit.formats.codec import Encoding
from lowbit.notices import warn_once
from lowbit.optim import options, peer_options
from lowbit.optim.params import Group, ParamRef, check_parameter, note_first_step
from lowbit.optim.state import masters, storage
from lowbit.optim.state.placement import is_offloaded, pinned, state_device, wait_for_offloaded_state
from lowbit.optim.state.spec import MASTER, OWN_KEYS, ROUNDING_STEP, STEP, StateSpec
from lowbit.tensor import QuantizedTensor, access
from lowbit.tensor.transposed import transposition_of

_CPU = torch.device("cpu")


class StateStore(ABC):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def family(self) -> str:
        """Optimizers of one family can continue each other's runs. Checkpoints hold this name."""
        return family_of(type(self.optimizer))

    def declared(self, group: Group) -> Mapping[str, StateSpec]:
        """The state that each stepped parameter must have, as far as lowbit knows."""
        return {}

    def declared_for(self, ref: ParamRef) -> Mapping[str, StateSpec]:
        """The part of that which this parameter has."""
        return self.declared(ref.group)

    def full_size_keys(self, state: Mapping[str, Any]) -> list[str]:
        """Other keys of one parameter's state that are known to have its shape."""
        return []

    def completed(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        """One parameter's loaded state, with what another implementation of this optimizer leaves out."""
        return state

    @abstractmethod
    def load(self, ref: ParamRef, items: Iterable[tuple[str, Any]]) -> None:
        """Copy saved state in, one tensor at a time."""


def family_of(cls: type) -> str:
    """The name of the class that derives directly from `Optimizer`, for a class that is not lowbit's."""
    *_, base, _ = (each for each in cls.__mro__ if issubclass(each, torch.optim.Optimizer))
    name = base.__name__.lstrip("_")
    return "Adam" if name == "AdamW" else name  # before PyTorch 2.7, AdamW does not derive from Adam


class StockStore(StateStore):
    """For `load_checkpoint` into an optimizer that is not low-bit."""

    def load(self, ref: ParamRef, items: Iterable[tuple[str, Any]]) -> None:
        for key, value in items:
            if key not in OWN_KEYS:
                self.optimizer.state[ref.param][key] = self._adopt(ref, key, value)

    def _adopt(self, ref: ParamRef, key: str, value: Any) -> Any:
        weight = compat.local(ref.param)
        if key == STEP:
            is_on_device = ref.group.get("fused") or ref.group.get("capturable")
            return storage.copy_of(value, weight.device if is_on_device else _CPU)
        if storage.is_dense_float(value) and value.numel() == ref.param.numel():
            shard = compat.local(value)  # stock fused steps assume that state has its parameter's strides
            target = torch.zeros_like(weight) if shard.shape == weight.shape else weight.new_zeros(shard.shape)
            return compat.shard_like(value, target.copy_(shard))
        return storage.copy_of(value, weight.device)


class LowBitStore(StateStore):
    takes_sparse = False

    def check_group(self, group: Group) -> None:
        options.check_storage_options(group)
        peer_options.check_peer_options(self.peer_options_in(group))
        options.warn_of_misspelt_keys(group, self.optimizer.defaults)

    def check_param(self, ref: ParamRef) -> None:
        check_parameter(ref, self.takes_sparse)
        masters.master_dtype(ref)
        if ref.group["master_weight_bits"] and not self.optimizer.state.get(ref.param) and compat.is_within_deepspeed():
            raise ValueError("DeepSpeed keeps FP32 weights of its own, so master_weight_bits cannot act. Leave it out.")
        peer_options.overrides_of(self.optimizer, ref)
        for key, value in self.optimizer.state.get(ref.param, {}).items():
            if isinstance(value, Tensor) and not access.has_memory(compat.local(value)):
                raise RuntimeError(f"The memory of {key!r} of {ref} has been freed or shrunk. Load the state again.")

    def peer_options_in(self, group: Group) -> Group:
        return {name: group[name] for name in peer_options.PEER_OPTIONS if group.get(name) is not None}

    def spec(self, group: Group, key: str) -> StateSpec | None:
        """None for state that is never quantized."""
        return self.declared(group).get(key)

    def holds_in_low_bit(self, ref: ParamRef, key: str, numel: int) -> bool:
        return numel == ref.param.numel()

    def encoding_for(self, ref: ParamRef, key: str, numel: int) -> Encoding | None:
        """How a tensor with `numel` elements over all ranks is held."""
        group = ref.group
        asked = self.peer_options_in(group) | peer_options.overrides_of(self.optimizer, ref)
        if (
            numel < max(asked.get("min_8bit_size", MIN_QUANTIZED_SIZE), 2)  # a single number may be a counter
            or asked.get("optim_bits") == 32
            or not self.holds_in_low_bit(ref, key, numel)
            or (spec := self.spec(group, key)) is None
        ):
            return None
        usual = "8bit" if asked.get("optim_bits") == 8 else group["state_format"]
        format = group["state_formats"].get(key, "fp32" if spec.exact else usual)
        if format == "fp32":
            return None
        transposed = transposition_of(ref.param) if numel == ref.param.numel() else None
        return state_encoding(format, spec.signed, group["block_size"])._replace(transposed=transposed)

    def device_for(self, ref: ParamRef, value: Tensor) -> torch.device:
        """Reduced state, such as Adafactor's, is small and stays beside the parameter."""
        is_per_element = value.dim() and value.numel() == ref.param.numel()
        return state_device(ref) if is_per_element else compat.local(ref.param).device

    def prepare(self, ref: ParamRef, declared: Mapping[str, StateSpec]) -> dict[str, Any]:
        """Create what is missing, and bring the rest in line with a parameter that has moved or a changed format."""
        state, weight = self.optimizer.state[ref.param], compat.local(ref.param)
        if is_offloaded(ref.group) and weight.is_cpu:
            warn_once(
                "lowbit's offloading (offload=True, a paged optimizer or CPUOffloadOptimizer) saves nothing for "
                "parameters on the CPU. Leave it out, or move the model."
            )
        if state.keys() <= {MASTER, STEP}:
            note_first_step(ref.param)
        masters.prepare_master(ref, state)
        device = state_device(ref)
        for key, value in state.items():
            if key in declared or isinstance(compat.local(value), QuantizedTensor):
                encoding = self.encoding_for(ref, key, value.numel())
                if not storage.is_held_as(compat.local(value), encoding, device):
                    wait_for_offloaded_state(self.optimizer)
                    value = storage.copy_as(value, encoding, device)
                state[key] = pinned(ref, value)
        for key in [key for key in declared if key not in state]:
            encoding = self.encoding_for(ref, key, ref.param.numel())
            initial = storage.full(encoding, weight.shape, device, declared[key].initial)
            state[key] = pinned(ref, compat.shard_like(ref.param, initial))
        return state

    def load(self, ref: ParamRef, items: Iterable[tuple[str, Any]]) -> None:
        for key, value in items:
            adopted = self.adopt(ref, key, value)
            if adopted is not None or key != MASTER:
                self.optimizer.state[ref.param][key] = adopted
        masters.link(ref.param, self.optimizer.state.get(ref.param, {}))

    def adopt(self, ref: ParamRef, key: str, value: Any) -> Any:
        """A copy of some state, as this optimizer holds it. None for a master that it has no use for."""
        device = compat.local(ref.param).device
        if key == STEP:
            return torch.tensor(
                float(value), dtype=torch.float32, device=device if ref.group.get("capturable") else _CPU
            )
        if key == ROUNDING_STEP:
            return storage.copy_of(value, _CPU)
        if key == MASTER:
            if ref.group["master_weight_bits"] is None:
                warn_once(
                    "lowbit left out the saved master weights, so training continues from the rounded ones. "
                    "Build the optimizer with master_weight_bits to keep them."
                )
            return masters.adopt(ref, value)
        if storage.is_dense_float(value) and (value.dim() or value.dtype != torch.float64):
            encoding = self.encoding_for(ref, key, value.numel())
            return pinned(ref, storage.copy_as(value, encoding, self.device_for(ref, value)))
        return storage.copy_of(value, device)
