"""How `nn.DataParallel`, DDP and `ZeroRedundancyOptimizer` copy parameters. None has a hook for a tensor subclass."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm


def replicate_by_moving(cls: type) -> None:
    """`nn.DataParallel` copies parameters through their memory. Have it copy those of this class with `to`."""
    original = comm.broadcast_coalesced

    @functools.wraps(original)
    def broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        others = [each for each in tensors if not isinstance(each, cls)]
        if len(others) == len(tensors):
            return original(tensors, devices, *args, **kwargs)
        copies = map(iter, original(others, devices, *args, **kwargs) if others else [()] * len(devices))
        return [
            [x.to(torch.device(x.device.type, index)) if isinstance(x, cls) else next(rest) for x in tensors]
            for index, rest in zip(map(torch._utils._get_device_index, devices), copies)
        ]

    comm.broadcast_coalesced = broadcast_coalesced


def broadcast_in_ddp_as(cls: type, parts_of: Callable[[Any], list[Tensor]]) -> None:
    """DDP broadcasts the parameters when it starts. For each of this class, have it send these tensors in turn."""
    if not (original := getattr(torch.distributed, "_broadcast_coalesced", None)):
        return

    def broadcast_coalesced(group: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> None:
        parts = [parts_of(each) if isinstance(each, cls) else [each] for each in tensors]
        for chosen in filter(None, ([x for *first, _ in parts for x in first], [last for *_, last in parts])):
            original(group, chosen, *args, **kwargs)

    torch.distributed._broadcast_coalesced = broadcast_coalesced  # type: ignore[assignment]


def broadcast_in_zero_as(optimizer: Any, cls: type, parts_of: Callable[[Any], list[Tensor]]) -> None:
    """The same after each step, if this is a `ZeroRedundancyOptimizer`."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module and isinstance(optimizer, module.ZeroRedundancyOptimizer):
        _override_broadcast(module.ZeroRedundancyOptimizer, cls, parts_of)


@functools.cache
def _override_broadcast(zero: Any, cls: type, parts_of: Callable[[Any], list[Tensor]]) -> None:
    original = zero._broadcast_params_from_rank

    def broadcast_from(self: Any, rank: int) -> list[Any]:
        params = [param.data for group in self._partition_parameters()[rank] for param in group["params"]]
        if not any(isinstance(param, cls) for param in params):
            return original(self, rank)
        # One by one even with `parameters_as_bucket_view`, since such a parameter cannot be a view of a bucket.
        source = torch.distributed.get_global_rank(self.process_group, rank)
        for part in (x for param in params for x in (parts_of(param) if isinstance(param, cls) else [param])):
            torch.distributed.broadcast(part, source, self.process_group)
        return []

    zero._broadcast_params_from_rank = broadcast_from
