"""The base of the optimizers that lowbit defines itself."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.optim.options import (
    GIVEN_BY_GROUP,
    STORAGE_OPTIONS,
    check_keywords,
    storage_options,
)
from lowbit.optim.params import Group, ParamRange
from lowbit.optim.peer_options import is_paged, translated, without_unsupported
from lowbit.optim.state.spec import STEP, StateSpec
from lowbit.optim.state.store import LowBitStore
from lowbit.optim.step.base import LowBitOptimizer
from lowbit.optim.step.driver import Step
from lowbit.optim.step.fused_step import FusedRange, fused_step
from lowbit.optim.step.keywords import SHARED_DEFAULTS, SharedOptions, docstring_of, signature_of
from lowbit.optim.step.rule import Rule


class FusedOptimizer(LowBitOptimizer):
    """A subclass names its `rule_class` and its state's `format`, and passes its own options on as `defaults`."""

    rule_class: ClassVar[type[Rule]]
    default_format: ClassVar[str] = "8bit"
    shared_defaults: ClassVar[Mapping[str, Any]] = SHARED_DEFAULTS  # the shared keywords that it takes

    def __init__(self, params: ParamsT, defaults: Group, **options: Unpack[SharedOptions]) -> None:
        given = without_unsupported(options)
        known = (*inspect.signature(type(self)).parameters.keys() & defaults.keys(), *self.shared_defaults)
        check_keywords(type(self).__name__, given, known)
        given = {**self.shared_defaults, **defaults, **given}
        given = translated(given, given["state_format"] or self.default_format)
        storage = {name: given.pop(name) for name in STORAGE_OPTIONS if name in given}
        storage["state_format"] = storage["state_format"] or self.default_format
        super().__init__(params, defaults | given | storage_options(**storage))

    def __init_subclass__(cls, format: str | None = None, **options: Any) -> None:
        """Gives `help()` all the options."""
        super().__init_subclass__(**options)
        cls.default_format = format or cls.default_format
        cls.__signature__ = signature_of(cls, cls.shared_defaults)  # type: ignore[attr-defined]
        if cls.__doc__ and cls.__module__.startswith("lowbit."):
            cls.__doc__ = docstring_of(cls)

    def add_param_group(self, param_group: Group) -> None:
        """As in PyTorch. A group that lowbit cannot step is refused, and is not added."""
        if isinstance(param_group, dict):
            others = param_group.keys() - self.defaults.keys() - {"args"}  # a script may use that key itself
            without_unsupported({name: param_group[name] for name in others})
            if "is_paged" in param_group:
                param_group.setdefault("offload", is_paged(param_group))
        given = set(param_group)
        super().add_param_group(param_group)
        vars(self).setdefault(GIVEN_BY_GROUP, []).append(given)

    def _lowbit_store(self) -> RuleStore:
        return RuleStore(self)

    def _lowbit_update(self, step: Step, ranges: Sequence[ParamRange]) -> None:
        fused_step(step, [FusedRange(each, self.rule_class.of(each.group), each.group["fused"]) for each in ranges])


class RuleStore(LowBitStore):
    optimizer: FusedOptimizer

    @property
    def family(self) -> str:
        return self.optimizer.rule_class.family

    def declared(self, group: Group) -> Mapping[str, StateSpec]:
        return self.optimizer.rule_class.of(group).state

    def spec(self, group: Group, key: str) -> StateSpec | None:
        """SGD keeps a momentum that it has while its `momentum` is zero."""
        return super().spec(group, key) or (StateSpec() if key == "momentum_buffer" else None)

    def completed(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        return state if self.optimizer.rule_class.counts_steps else {STEP: 1} | state

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        keys = self.declared(group).keys()
        if unknown := group["state_formats"].keys() - keys:
            raise ValueError(f"state_formats names {sorted(unknown)}, but the state is {list(keys)}.")
        for name in ("foreach", "differentiable"):
            if group[name]:
                raise ValueError(f"lowbit's optimizers do not support {name}=True. Leave the option out.")
