"""Runs any optimizer in low bit, by showing its own `step` FP32 copies of the weights and the state."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region
from lowbit.optim import masters, storage
from lowbit.optim.adam import AdamRule
from lowbit.optim.base import LowBitOptimizer
from lowbit.optim.fused import fused_step
from lowbit.optim.member import Member, check_parameter, members, showing
from lowbit.optim.piece import COUNTER, OWN_KEYS, Piece, can_be_chunked, is_plain_fp32
from lowbit.optim.rule import Group
from lowbit.optim.treatments import GRANULARITIES, Treatment, check_supported, own_step, resembles, treatment_of
from lowbit.tensor import QuantizedTensor

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)

# Elements in a chunk: enough to outweigh the cost of calling `step`, and on a CPU few enough to stay in cache.
CPU_CHUNK_SIZE = 1 << 20
ACCELERATOR_CHUNK_SIZE = 1 << 24


def quantize_optimizer_(
    optimizer: AnyOptimizer,
    format: str,
    *,
    state_formats: dict[str, str] | None = None,
    block_size: int | None = None,
    master_weight_bits: int | None = None,
    bf16_stochastic_round: bool = True,
    seed: int = 0,
    granularity: str | None = None,
) -> AnyOptimizer:
    """Hold an optimizer's state as "8bit", "fp8", "4bit" or "fp32", from now on, and return the optimizer.

    `state_formats` overrides the format for some keys of the state. `granularity` promises that `step`
    gives the same result when it is shown one "parameter" at a time, or one flat "chunk" of a parameter.
    lowbit knows that for the stock classes, and shows any other "all" parameters at once.
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        raise TypeError(
            f"Expected a torch.optim.Optimizer, not {type(optimizer).__name__}. Convert before you wrap it."
        )
    if isinstance(optimizer, LowBitOptimizer):
        raise TypeError("This optimizer is low-bit already. To change its format, set 'state_format' in its groups.")
    if granularity not in (None, *GRANULARITIES):
        raise ValueError(f"granularity must be one of {GRANULARITIES}, not {granularity!r}.")
    options = storage.storage_options(
        format, state_formats, block_size, master_weight_bits, bf16_stochastic_round, seed
    )
    options["granularity"] = granularity or treatment_of(type(optimizer)).granularity
    if taken := options.keys() & optimizer.defaults.keys():
        raise TypeError(
            f"{type(optimizer).__name__} has its own options named {sorted(taken)}, so it cannot be converted."
        )
    for member in members(optimizer):
        check_supported(optimizer, member.group)
        storage.check_storage_options(options | member.group)
        if member.param.requires_grad:
            check_parameter(member, takes_sparse=True)
            masters.master_dtype(member._replace(group=options | member.group))

    optimizer.defaults.update(options)
    for group in optimizer.param_groups:
        group.update(options | group)
    compat.change_optimizer_class(optimizer, _converted_class(type(optimizer)))
    assert isinstance(optimizer, Converted)
    optimizer._convert_state()
    return optimizer


class Converted(LowBitOptimizer):
    _original: ClassVar[type[torch.optim.Optimizer]]
    _treatment: ClassVar[Treatment]
    _takes_sparse = True

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_converted, (self._original,), self.__getstate__()

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_supported(self, group)
        if self._is_adam:
            AdamRule.of(self._as_adam(group))

    @property
    def _is_adam(self) -> bool:
        return any(own_step(self._original) is own_step(cls) for cls in (torch.optim.Adam, torch.optim.AdamW))

    def _as_adam(self, group: Group) -> Group:
        """Older releases of PyTorch do not say in the group how weights decay. And stock `fused` is not ours."""
        return {"decoupled_weight_decay": isinstance(self, torch.optim.AdamW), **group, "fused": None}

    def _is_fused(self, group: Group) -> bool:
        return self._is_adam and group["state_format"] != "fp32"

    def _required_keys(self, group: Group) -> dict[str, bool]:
        return AdamRule.of(self._as_adam(group)).moments if self._is_adam else {}

    def _encoding_for(self, member: Member, key: str, value: Tensor) -> Encoding | None:
        is_exact = key in (self._treatment.exact_keys or ()) and key not in member.group["state_formats"]
        if is_exact or value.numel() != member.param.numel() or value.numel() < storage.MIN_QUANTIZED_SIZE:
            return None
        known = self._treatment.non_negative_keys
        return storage.group_encoding(member.group, key, None if known is None else key not in known)

    def _adopt(self, member: Member, key: str, value: Any) -> Any:
        group, device = member.group, compat.local(member.param).device
        if key == "step" and not self._is_fused(group):
            on_device = group.get("fused") and isinstance(value, Tensor)
            return storage.copy_of(value, device if on_device else torch.device("cpu"))
        if key == COUNTER:
            return storage.copy_of(value, torch.device("cpu"))
        is_unexamined = self._treatment.exact_keys is None and not isinstance(compat.local(value), QuantizedTensor)
        if is_unexamined and storage.is_dense_float(value) and key not in OWN_KEYS:
            # It may hold weights. The next step can tell, and the weights may not be loaded yet.
            return storage.copy_as(value, None, member.param)
        return super()._adopt(member, key, value)

    @torch.no_grad()
    def _convert_state(self) -> None:
        stepped = [member for member in members(self) if self.state.get(member.param)]
        for member in stepped:
            state = self.state[member.param]
            if self._treatment.exact_keys is None:
                self._exempt_weights(member, state, masters.exact_shard(member.param, state))
        for member in stepped:
            state = self.state[member.param]
            for key, value in state.items():
                state[key] = self._adopt(member, key, value) if key == "step" else super()._adopt(member, key, value)

    def _exempt_weights(self, member: Member, state: dict[str, Any], weight: Tensor) -> None:
        """Look at each tensor that is about to be quantized for the first time."""
        stored = self.state[member.param]
        for key, value in state.items():
            is_new = storage.is_dense_float(value) and not isinstance(compat.local(stored.get(key)), QuantizedTensor)
            if not is_new or compat.local(value).numel() != weight.numel() or key in member.group["state_formats"]:
                continue
            if self._encoding_for(member, key, member.param) and resembles(compat.local(value).float(), weight):
                for options in (self.defaults, *self.param_groups):
                    options["state_formats"] = {key: "fp32"} | options["state_formats"]

    def _update(self, chosen: list[Member]) -> None:
        fused = [member for member in chosen if self._is_fused(member.group)]
        for member in fused:
            check_parameter(member, takes_sparse=False)
        rest = [member for member in chosen if not self._is_fused(member.group)]
        as_adam = {id(group): self._as_adam(group) for group in self.param_groups}
        fused_step(AdamRule, self.state, [member._replace(group=as_adam[id(member.group)]) for member in fused])

        for member in rest:
            self._prepare(member)
        if self.defaults["granularity"] == "all" and not self._is_adam:
            self._step_together(rest)
        else:
            for member in rest:
                self._step_alone(member)
        compat.bump_versions([member.param for member in rest])
        for member in chosen[:1]:
            for key in member.group["state_formats"].keys() - self.state[member.param].keys():
                _warn_of_unknown_key(key)

    def _prepare(self, member: Member) -> None:
        stored = self.state[member.param]
        masters.prepare_master(member, stored)
        stored.setdefault(COUNTER, torch.tensor(0, device="cpu")).add_(1)
        for key, value in stored.items():
            shard = compat.local(value)
            if isinstance(shard, QuantizedTensor):
                encoding = self._encoding_for(member, key, value)
                if not storage.is_held_as(shard, encoding, compat.local(member.param).device):
                    stored[key] = storage.copy_as(value, encoding, member.param)

    def _step_together(self, chosen: list[Member]) -> None:
        pieces = {member.param: Piece(member, self.state[member.param]) for member in chosen}
        shown = [[pieces[p].param if p in pieces else p for p in group["params"]] for group in self.param_groups]
        others = {key: state for key, state in self.state.items() if key not in pieces}
        with self._showing(list(pieces.values()), self.param_groups, shown, others) as state:
            own_step(self._original)(self)
        self.state.update({key: value for key, value in state.items() if value})
        for piece in pieces.values():
            self.state[piece.member.param].update(self._commit(piece))

    def _step_alone(self, member: Member) -> None:
        stored = self.state[member.param]
        before = dict(stored)
        for region in self._regions(member, stored):
            piece = Piece(member, before, region)
            with self._showing([piece], [member.group], [[piece.param]], {}):
                own_step(self._original)(self)
            rest = self._commit(piece)
        for key, value in rest.items():
            # Counters that were allocated anew between the large buffers would fragment the heap.
            is_counter = region and isinstance(value, Tensor) and value.dim() == 0 and key in stored
            stored[key] = stored[key].copy_(value) if is_counter else value

    def _regions(self, member: Member, stored: dict[str, Any]) -> list[Region | None]:
        shard = compat.local(member.param)
        is_all_fp32 = member.group["state_format"] == "fp32" and is_plain_fp32(shard)
        if self.defaults["granularity"] != "chunk" or is_all_fp32 or not can_be_chunked(member.param, stored):
            return [None]
        return list(Layout.of(shard.shape).regions(CPU_CHUNK_SIZE if shard.is_cpu else ACCELERATOR_CHUNK_SIZE))

    @contextmanager
    def _showing(
        self, pieces: list[Piece], groups: list[Group], params: list[list[Tensor]], others: dict[Any, Any]
    ) -> Iterator[dict[Any, Any]]:
        """Yields the state that the step sees. Afterwards that holds only what belongs to no piece."""
        for piece in pieces:
            if self._treatment.repair and piece.was_rounded:
                self._treatment.repair(piece.state)
        stored, shown = self.state, defaultdict(dict, others | {piece.param: piece.state for piece in pieces})
        self.state = shown
        try:
            with showing(self, groups, params):
                yield shown
        finally:
            self.state = stored
        for piece in pieces:
            piece.state = shown.pop(piece.param)
        if self._treatment.exact_keys is None:
            for piece in pieces:
                self._exempt_weights(piece.member, piece.state, compat.local(piece.param))

    def _commit(self, piece: Piece) -> dict[str, Any]:
        return piece.commit(self.state[piece.member.param], functools.partial(self._encoding_for, piece.member))


@functools.cache
def _warn_of_unknown_key(key: str) -> None:
    warnings.warn(f"lowbit's state_formats names {key!r}, but the optimizer keeps no such state.", stacklevel=1)


_classes: dict[type, type[Converted]] = {}


def _converted_class(original: type) -> type[Converted]:
    if original not in _classes:
        attributes = {"_original": original, "_treatment": treatment_of(original), "__doc__": original.__doc__}
        _classes[original] = type(original.__name__, (Converted, original), attributes)
    return _classes[original]


def _blank_converted(original: type[torch.optim.Optimizer]) -> Converted:
    """Pickles of whole optimizers name this function, so its path must stay."""
    return object.__new__(_converted_class(original))
