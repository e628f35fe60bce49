"""The base of the optimizers that lowbit defines itself."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT

from lowbit.optim.base import GradientControl, LowBitOptimizer
from lowbit.optim.fused.plan import FusedRange, fused_step
from lowbit.optim.fused.rule import Rule
from lowbit.optim.options import (
    GIVEN_BY_GROUP,
    STORAGE_OPTIONS,
    check_keywords,
    refusing_unknown_keywords,
    storage_options,
)
from lowbit.optim.params import Group, ParamRange
from lowbit.optim.peer_options import PEER_KEYWORDS, is_paged, translated, without_unsupported
from lowbit.optim.state.spec import STEP, StateSpec
from lowbit.optim.state.store import LowBitStore

_STOCK_OPTIONS = {"maximize": False, "fused": None, "foreach": None, "capturable": False, "differentiable": False}


class FusedOptimizer(LowBitOptimizer):
    """A subclass names its `rule_class` and its `default_format`, and passes its own options on as `defaults`."""

    rule_class: ClassVar[type[Rule]]
    default_format: ClassVar[str] = "8bit"

    def __init__(self, params: ParamsT, defaults: Group, **options: Any) -> None:
        """Keyword Args:
        maximize: Follow the gradient up, not down.
        state_format: "8bit", "fp8", "4bit" or "fp32", in place of the class's. Small tensors stay in FP32.
        state_formats: Formats for single keys of the state, as in `{"exp_avg_sq": "8bit"}`.
        block_size: How many values share their scales: a power of two from 16 to 4096.
        master_weight_bits: 32 updates an exact master and derives the weight from it. BF16 weights also take 24.
        bf16_stochastic_round: Round BF16 and FP16 weights stochastically, so that small updates add up.
        seed: Selects the rounding noise. PyTorch's generators are never used.
        offload: Keep state and masters in pinned host memory. The step still runs on the parameter's device.
        fused: True raises if the device has no fused kernel. False uses plain PyTorch.
        capturable: Keep the step count on the device, for CUDA graphs.
        foreach, differentiable: Accepted as in PyTorch, and refused if true.
        is_paged: bitsandbytes' name for `offload`. The `Paged` classes take only this one.
        min_8bit_size: Tensors with fewer elements stay in FP32. None stands for 4096.
        optim_bits: In a group, 32 or 8 sets its state's width. As a keyword it changes nothing, as in bitsandbytes.
        """
        check_keywords(type(self).__name__, options, (*defaults, *_STOCK_OPTIONS, *STORAGE_OPTIONS, *PEER_KEYWORDS))
        given = defaults | options
        given = translated(given, given.get("state_format") or self.default_format)
        storage = {name: given.pop(name) for name in STORAGE_OPTIONS if name in given}
        storage["state_format"] = storage.get("state_format") or self.default_format
        own = {name: value for name, value in given.items() if name not in _STOCK_OPTIONS}
        super().__init__(params, own | _STOCK_OPTIONS | given | storage_options(**storage))

    def __init_subclass__(cls, **options: Any) -> None:
        """lowbit's own classes get a clear error for a mistyped keyword, and all their options in `help()`."""
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("lowbit."):
            return
        if "__init__" in vars(cls) and not inspect.getfullargspec(cls.__init__).varkw:
            cls.__init__ = refusing_unknown_keywords(cls.__init__)  # type: ignore[method-assign]
        if cls.__doc__:
            summary, _, example = inspect.cleandoc(cls.__doc__).partition("\n\n")
            shared = (inspect.getdoc(FusedOptimizer.__init__) or "").replace("\n", "\n    ")
            own = next(text for base in cls.__mro__ if (text := vars(base).get("__init__", cls.__init__).__doc__))
            cls.__doc__ = "\n\n".join(filter(None, [summary, inspect.cleandoc(own), shared, example]))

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

    def _lowbit_update(self, store: RuleStore, ranges: Sequence[ParamRange], control: GradientControl) -> None:
        fused_step(store, [FusedRange(x, self.rule_class.of(x.group), x.group["fused"]) for x in ranges], control)


def arguments_in(local_variables: Mapping[str, Any]) -> Group:
    """The options among an `__init__`'s `locals()`, so that its signature is the only place that lists them."""
    return {name: value for name, value in local_variables.items() if name not in ("self", "params", "__class__")}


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
