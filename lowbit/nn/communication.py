"""Puts 8-bit collectives into FSDP2 and DDP, through the hooks that those have for it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.nn.eight_bit_collectives import Collectives

_HOOK = "_lowbit_communication"  # an attribute of a DDP wrapper, which takes only one hook in its life


class Communication:
    """Once it is removed, its hooks communicate as PyTorch does."""

    def __init__(self, model: nn.Module, encoding: Encoding, seed: int) -> None:
        self.collectives: Collectives | None = Collectives(encoding, seed)
        sharded: list[Any] = [each for each in model.modules() if hasattr(each, "set_requires_gradient_sync")]
        wrapper = None if sharded else _ddp_around(model)
        self.is_ddp = wrapper is not None
        if sharded and not hasattr(sharded[0], "set_custom_reduce_scatter"):
            raise RuntimeError("communicate=True under FSDP2 needs PyTorch 2.9 or newer. Upgrade, or leave it out.")
        if not sharded and wrapper is None:
            raise ValueError(
                "communicate=True needs a model that is wrapped already, by fully_shard or DistributedDataParallel. "
                "Call quantize_gradients_ after that, or leave communicate out."
            )
        for module in sharded:
            module.set_custom_reduce_scatter(_ReduceScatter(self))
        if wrapper is not None:
            _hook_of(wrapper).communication = self

    def start_step(self) -> None:
        """A resumed run then draws the same noise. The gradients themselves make one step's differ from another's."""
        if self.collectives:
            self.collectives.round = 0

    def remove(self) -> None:
        self.collectives = None

    def for_dtype(self, dtype: torch.dtype) -> Collectives | None:
        return self.collectives if dtype in FLOAT_DTYPES else None


class _ReduceScatter:
    """FSDP2's `ReduceScatter`."""

    def __init__(self, communication: Communication) -> None:
        self._communication = communication

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = torch.empty(*size, dtype=dtype, device=device).as_subclass(_Buffer)
        buffer.communication = self._communication
        return buffer

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        output, values = output_tensor.as_subclass(Tensor), input_tensor.as_subclass(Tensor)
        if collectives := self._communication.for_dtype(values.dtype):
            output.copy_(collectives.reduce_scatter(values, group, _factor_of(op, group)))
            collectives.round += 1
        else:
            compat.reduce_scatter(output, values, op, group)


class _Buffer(Tensor):
    """HSDP has no hook in place of its all-reduce between replicas. It runs that on a buffer which it got from here."""

    communication: Communication

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with compat.without_subclass_functions():
            group = (kwargs.get("group") or dist.group.WORLD) if function.__name__ == "all_reduce" else None
            collectives = group and group.size() > 1 and args[0].communication.for_dtype(args[0].dtype)
            if not collectives or kwargs["async_op"]:
                return function(*args, **kwargs)
            buffer = args[0].as_subclass(Tensor)
            buffer.copy_(collectives.all_reduce(buffer, group, _factor_of(kwargs["op"], group)))
            collectives.round += 1
            return None


def _factor_of(op: Any, group: Any) -> float:
    if op == dist.ReduceOp.AVG:
        return 1 / group.size()
    return 1.0 if op == dist.ReduceOp.SUM else float(op.__getstate__()[1])  # a sum of premultiplied terms


class _BucketHook:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.communication: Any = None
        self._streams: dict[torch.device, Any] = {}

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """On a GPU it has a stream of its own, so that backward goes on meanwhile."""
        buffer = bucket.buffer()
        stream = self._stream_for(buffer.device)
        with torch.cuda.stream(stream) if stream else nullcontext():
            collectives = self.communication.for_dtype(buffer.dtype)
            if collectives and buffer.layout == torch.strided and self._group.size() > 1:
                self._average(buffer, [each.numel() for each in bucket.gradients()], collectives)
            else:
                dist.all_reduce(buffer.div_(self._group.size()), group=self._group)
            if self.communication.collectives and bucket.is_last():
                self.communication.collectives.round += 1
            future: Any = torch.futures.Future(devices=[buffer.device] if stream else None)
            future.set_result(buffer)
        return future

    def _stream_for(self, device: torch.device) -> Any:
        if device.type != "cuda":
            return None
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        self._streams[device].wait_stream(torch.cuda.current_stream(device))
        return self._streams[device]

    def _average(self, buffer: Tensor, sizes: list[int], collectives: Collectives) -> None:
        """Each gradient starts a new block, so that a small one does not share a large one's scale."""
        zeros = buffer.new_zeros(collectives.encoding.block_size)
        pieces = [part for each in buffer.split(sizes) for part in (each, zeros[: -len(each) % len(zeros)])]
        average = collectives.all_reduce(torch.cat(pieces), self._group, 1 / self._group.size())
        torch.cat(average.split(list(map(len, pieces)))[::2], out=buffer)


def _hook_of(wrapper: DistributedDataParallel) -> _BucketHook:
    if _HOOK not in vars(wrapper):
        hook = _BucketHook(wrapper.process_group)
        wrapper.register_comm_hook(hook, _BucketHook.reduce)
        vars(wrapper)[_HOOK] = hook
    return vars(wrapper)[_HOOK]


def _ddp_around(model: nn.Module) -> DistributedDataParallel | None:
    """A Trainer's callback, for one, is given the model inside."""
    if given := next((each for each in model.modules() if isinstance(each, DistributedDataParallel)), None):
        return given
    wrappers = compat.reducing_wrappers(set(map(id, model.parameters())))
    around = [each for each in wrappers if isinstance(each, DistributedDataParallel)]
    if len(around) > 1:
        raise ValueError("This model is inside several DistributedDataParallel wrappers. Pass the one that you call.")
    return next(iter(around), None)
