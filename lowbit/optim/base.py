"""What all low-bit optimizers share: their options, the frame of a step, and loading."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.optim import masters, storage
from lowbit.optim.loading import Loader
from lowbit.optim.member import Member, check_parameter, members
from lowbit.optim.rule import Group


class LowBitOptimizer(torch.optim.Optimizer):
    """Everything that a step depends on lives in `param_groups` and `state`, which alone get saved or copied."""

    _takes_sparse: ClassVar[bool] = False

    def _update(self, chosen: list[Member]) -> None:
        """Step these parameters, which have valid gradients."""
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        storage.check_storage_options(group)

    def _required_keys(self, group: Group) -> dict[str, bool]:
        """The state that each stepped parameter must have in its own shape, and whether it is signed."""
        raise NotImplementedError

    def _encoding_for(self, member: Member, key: str, value: Tensor) -> Encoding | None:
        raise NotImplementedError

    def _complete(self, state: dict[str, Any]) -> dict[str, Any]:
        """One parameter's loaded state, with what another implementation of this optimizer leaves out."""
        return state

    def _adopt(self, member: Member, key: str, value: Any) -> Any:
        """A copy of loaded state, as this optimizer holds it. `None` for a master that it has no use for."""
        device = compat.local(member.param).device
        if key == "step":
            return torch.tensor(
                float(value), dtype=torch.float32, device=device if member.group.get("capturable") else "cpu"
            )
        if key == masters.KEY:
            dtype = masters.master_dtype(member)
            if dtype is None or (dtype == torch.float32 and value.dtype != dtype):
                return None
            return masters.for_state(member.param, masters.converted(masters.shard_of(value).detach(), dtype, device))
        if storage.is_dense_float(value) and (value.dim() or value.dtype != torch.float64):
            return storage.copy_as(value, self._encoding_for(member, key, value), member.param)
        return storage.copy_of(value, device)

    def _check_member(self, member: Member) -> None:
        check_parameter(member, self._takes_sparse)
        if member.group["master_weight_bits"]:
            masters.master_dtype(member)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
            for member in members(self):
                if member.group is self.param_groups[-1] and member.param.requires_grad:
                    self._check_member(member)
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
            self._check_member(member)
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
