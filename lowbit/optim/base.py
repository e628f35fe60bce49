"""What all low-bit optimizers share: their options, the frame of a step, and loading."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.optim.loading import Loader
from lowbit.optim.member import Member, check_parameter, members
from lowbit.optim.rule import Group
from lowbit.optim.storage import check_storage_options


class LowBitOptimizer(torch.optim.Optimizer):
    """Everything that a step depends on lives in `param_groups` and `state`, which alone get saved or copied."""

    def _update(self, chosen: list[Member]) -> None:
        """Step these parameters, which have valid gradients."""
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        check_storage_options(group)

    def _required_keys(self, group: Group) -> dict[str, bool]:
        """The state that each stepped parameter must have in its own shape, and whether it is signed."""
        raise NotImplementedError

    def _encoding_for(self, member: Member, key: str, value: Tensor) -> Encoding | None:
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
            for member in members(self):
                if member.group is self.param_groups[-1] and member.param.requires_grad:
                    check_parameter(member)
        except Exception:
            self.param_groups.pop()
            raise

    @compat.outside_compile
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_members([member for member in members(self) if member.param.grad is not None])
        return loss

    def _step_members(self, chosen: list[Member]) -> None:
        for group in {id(member.group): member.group for member in chosen}.values():
            self._check_group(group)
        for member in chosen:
            check_parameter(member)
        with torch.no_grad():
            self._update(chosen)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state from a lowbit or a stock optimizer, into this one's own formats and devices."""
        # The stock method would cast every tensor to its parameter's dtype, so it only gets the groups.
        loader = Loader(self)
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: loader.check(saved)),
            self.register_load_state_dict_post_hook(lambda _: loader.install(), prepend=True),
        ):
            super().load_state_dict(state_dict)
