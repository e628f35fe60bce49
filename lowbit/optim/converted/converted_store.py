"""The state of a converted optimizer, whose keys and their meaning lowbit may not know."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.converted.aliases import note_aliases
from lowbit.optim.converted.traits import check_supported, may_divide, resembles, traits_of
from lowbit.optim.params import Group, ParamRef, param_refs
from lowbit.optim.state import masters, storage
from lowbit.optim.state.placement import pinned
from lowbit.optim.state.spec import MASTER, OWN_KEYS, ROUNDING_STEP, STEP, StateSpec
from lowbit.optim.state.store import LowBitStore, family_of
from lowbit.optim.step.rule import Rule
from lowbit.optim.step.stock_steps import replacement_for
from lowbit.tensor import QuantizedTensor

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "moment1", "moment2")


class ConvertedStore(LowBitStore):
    takes_sparse = True

    def __init__(self, optimizer: torch.optim.Optimizer, original: type) -> None:
        super().__init__(optimizer)
        self.original, self.traits, self.replacement = original, traits_of(original), replacement_for(original)

    @property
    def family(self) -> str:
        return family_of(self.original)

    @property
    def granularity(self) -> str | None:
        is_all = any(group.get("granularity") == "all" for group in self.optimizer.param_groups)
        return "all" if is_all else self.optimizer.defaults["granularity"]

    def fused_rule(self, group: Group) -> Rule | None:
        """The rule that steps this group. With FP32 state the class's own step runs, and gives its own bits."""
        if (
            not self.replacement
            or group["state_format"] == "fp32"
            or not self.replacement.rule_class.can_replace(group)
        ):
            return None
        return self.replacement.rule(group)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_supported(self.original, group)
        self.declared(group)

    def peer_options_in(self, group: Group) -> Group:
        """A class may have options of its own by these names."""
        return {name: x for name, x in super().peer_options_in(group).items() if name not in self.optimizer.defaults}

    def declared(self, group: Group) -> Mapping[str, StateSpec]:
        is_replaced = self.replacement and self.replacement.rule_class.can_replace(group)
        return self.replacement.rule(group).state if self.replacement and is_replaced else {}

    def full_size_keys(self, state: Mapping[str, Any]) -> list[str]:
        is_elementwise = self.traits.granularity == "chunk"
        return [
            key for key, x in state.items() if is_elementwise and key != MASTER and isinstance(x, Tensor) and x.dim()
        ]

    def spec(self, group: Group, key: str) -> StateSpec:
        known = self.traits.non_negative_keys
        return StateSpec(None if known is None else key not in known, exact=key in (self.traits.exact_keys or ()))

    def holds_in_low_bit(self, ref: ParamRef, key: str, numel: int) -> bool:
        """Stacked or projected moments are as safe to round as others. A preconditioner is not, so the name decides."""
        is_moment = self.traits.exact_keys is None and (key in _MOMENTS or key in ref.group["state_formats"])
        return super().holds_in_low_bit(ref, key, numel) or (is_moment and not compat.is_dtensor(ref.param))

    def adopt(self, ref: ParamRef, key: str, value: Any) -> Any:
        needs_format_check = self.traits.exact_keys is None and not isinstance(compat.local(value), QuantizedTensor)
        needs_format_check &= storage.is_dense_float(value) and value.dtype != torch.float64
        if needs_format_check and key not in (*OWN_KEYS, STEP):
            # It may be a copy of the weights. Those may not be loaded yet, so the next step has to find out.
            if value.dim() == 2 and not ref.group.get("fused"):  # a transposed matrix decides the order of sums
                return pinned(ref, storage.copy_of(value.float(), self.device_for(ref, value)))
            return pinned(ref, storage.copy_as(value, None, self.device_for(ref, value)))
        return self._adopt_examined(ref, key, value)

    def _adopt_examined(self, ref: ParamRef, key: str, value: Any) -> Any:
        if storage.is_dense_float(value) and value.dtype == torch.float64 and self.traits.exact_keys is None:
            return storage.copy_of(value, compat.local(ref.param).device)  # the class has asked for that precision
        if key == STEP and self.fused_rule(ref.group) is None:
            is_on_device = ref.group.get("fused") and isinstance(value, Tensor)
            return storage.copy_of(value, compat.local(ref.param).device if is_on_device else torch.device("cpu"))
        return super().adopt(ref, key, value)

    @torch.no_grad()
    def converted_state(self) -> dict[Tensor, dict[str, Any]]:
        """Low-bit copies of the state that the optimizer had before it was converted."""
        states = self.optimizer.state
        stepped = [ref for ref in param_refs(self.optimizer) if states.get(ref.param)]
        for ref in stepped:
            self.choose_formats(ref, states[ref.param], masters.exact_shard(ref.param, states[ref.param]))
        converted = {
            ref.param: {
                key: self._adopt_examined(ref, key, value)
                for key, value in self.completed(ref.group, states[ref.param]).items()
            }
            for ref in stepped
        }
        for param, state in converted.items():
            note_aliases(state, states[param], param, param)
        return converted

    def completed(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        """The state of an unconverted optimizer has its aliases as such, and stock SGD's has no step count."""
        found: dict[str, Any] = {STEP: 1} if self.replacement and not self.replacement.rule_class.counts_steps else {}
        note_aliases(found, state, None, None)
        return found | state

    def choose_formats(self, ref: ParamRef, state: dict[str, Any], weight: Tensor) -> None:
        stored = self.optimizer.state[ref.param]
        for key, value in state.items():
            if storage.is_dense_float(value) and not isinstance(compat.local(stored.get(key)), QuantizedTensor):
                self.choose_format(ref, key, compat.local(value), weight)

    def choose_format(self, ref: ParamRef, key: str, shard: Tensor, weight: Tensor) -> None:
        """Look at a tensor before it is first quantized, and note in the groups if it needs a wider format."""
        is_open = shard.numel() == weight.numel() and key not in ref.group["state_formats"]
        if not is_open or self.fused_rule(ref.group) or not self.encoding_for(ref, key, ref.param.numel()):
            return
        is_unknown = self.traits.exact_keys is None
        if key in self.traits.fp32_keys or (is_unknown and resembles(shard.float(), weight)):
            format = "fp32"
        elif ref.group["state_format"] == "4bit" and (may_divide(shard) if is_unknown else key in self.traits.divisors):
            format = "8bit"  # 4 bits can round it down by orders of magnitude, and only a rule can cap the step
        else:
            return
        for options in (self.optimizer.defaults, *self.optimizer.param_groups):
            options["state_formats"] = {key: format} | options["state_formats"]


def count_rounding_step(stored: dict[str, Any], count: int = 1) -> None:
    stored.setdefault(ROUNDING_STEP, torch.tensor(0, device="cpu")).add_(count)
