"""Reads and writes one parameter's weight, master, gradient and state. Every way of running a step does so here."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.dtypes import dtype_name, dtype_named
from lowbit.formats.layout import Layout, Region
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.library.conversions import convert
from lowbit.kernels.library.through_masters import exact_values, set_exact_values
from lowbit.kernels.packed import Packed
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.params import ParamRef, noise_for
from lowbit.optim.state import masters, storage
from lowbit.optim.state.placement import is_offloaded, pinned, put_back, state_device
from lowbit.optim.state.spec import MASTER, ROUNDING_STEP, STATE_DTYPES
from lowbit.optim.state.store import LowBitStore
from lowbit.tensor import QuantizedTensor, access
from lowbit.tensor.transposed import transposition_of


class ParamState:
    """It serves one step. With a `region`, it reads and writes only that chunk, as flat tensors."""

    def __init__(self, store: LowBitStore, ref: ParamRef, region: Region | None = None, purpose: str = "step") -> None:
        self.store, self.ref, self.stored, self.region = store, ref, store.optimizer.state[ref.param], region
        self.weight, grad = compat.local(ref.param), compat.local(ref.param.grad)
        self.device, self._whole = self.weight.device, Layout.of(self.weight.shape)
        self.layout = region.layout if region else self._whole
        is_dense = grad is not None and grad.layout == torch.strided
        self.grad = self.cut(self._operand_like_weight(grad)) if is_dense else None  # it is mixed into the noise
        self._purpose, self._roundings = purpose, Counter[str]()
        self._encodings: dict[Any, Encoding | None] = {}

    def _operand_like_weight(self, grad: Tensor) -> Operand:
        """A kernel cannot mix quantized operands that are stored transposed with ones that are not."""
        return access.gradient_operand(grad) if transposition_of(grad) == transposition_of(self.weight) else grad

    @property
    def is_stochastic(self) -> bool:
        return bool(self.ref.group["bf16_stochastic_round"]) or isinstance(self.weight, QuantizedTensor)

    @property
    def is_divided(self) -> bool:
        """Whether 4-bit state may be divided by wider state. A momentum that is rounded far up is a long step."""
        return self.ref.group["state_format"] == "4bit" and "8bit" in self.ref.group["state_formats"].values()

    def cut(self, operand: Any) -> Any:
        if self.region is None or operand is None:
            return operand
        if isinstance(operand, Packed):
            return operand.region(self.region)
        return operand.detach().view(-1).narrow(0, self._whole.start_of(self.region), self.layout.numel)

    def operands(self, *names: str) -> dict[str, Operand]:
        """For a kernel: any of "weight", which brings its master, "grad", and the keys of the state."""
        found: dict[str, Any] = {}
        for name in names:
            tensor = self.weight if name == "weight" else compat.local(self.stored.get(name))
            found[name] = self.grad if name == "grad" else self.cut(access.operand_of(tensor))
        if "weight" in names:
            found[MASTER] = self.cut(masters.shard_of(self.stored.get(MASTER)))
        return {name: operand for name, operand in found.items() if operand is not None}

    def job(self, operands: Mapping[str, Operand], noise: Noise) -> Job:
        return Job(self.layout, operands, noise=noise, is_offloaded=is_offloaded(self.ref.group)).in_stored_order()

    def next_noise(self, use: str) -> Noise:
        """For a converted optimizer, which may round the same tensor several times in a step."""
        self._roundings[use] += 1
        step = int(self.stored.get(ROUNDING_STEP, 0))
        noise = noise_for(self.ref, step, self._purpose, use, str(self._roundings[use]))
        return noise.within(self._whole, self.region) if self.region else noise

    def read(self, shard: Tensor) -> Tensor:
        """A gradient or state in contiguous FP32 on the parameter's device: its own memory if it is that already."""
        operand, shape = self.cut(access.gradient_operand(shard)), (self.layout.numel,) if self.region else shard.shape
        is_fp32 = isinstance(operand, Tensor) and is_plain_fp32(operand)
        if is_fp32 and operand.device == self.device and compat.is_plain_memory(operand):
            return operand.data
        values = torch.empty(shape, dtype=torch.float32, device=self.device)
        if not isinstance(operand, Packed):
            return compat.copy_across(values, operand)
        convert(values, operand)
        return values

    def read_weight(self) -> Tensor:
        """The exact values."""
        if is_plain_fp32(self.weight):
            return self.read(self.weight)
        operands: Any = self.operands("weight")
        values = exact_values(self.layout, operands["weight"], operands.get(MASTER))
        return values if self.region else values.view(self.weight.shape)

    def write_weight(self, values: Tensor) -> None:
        operands: Any = self.operands("weight")
        if is_plain_fp32(self.weight):  # if it is the same memory, PyTorch copies nothing
            operands["weight"].data.copy_(values.reshape(operands["weight"].shape))
        else:
            noise = self.next_noise("weight") if self.is_stochastic else None
            set_exact_values(self.layout, operands["weight"], operands.get(MASTER), values.float(), noise, self.grad)

    def encoding_for(self, key: Any, numel: int) -> Encoding | None:
        known = key, numel, self.ref.group["state_formats"].get(key)
        if known not in self._encodings:
            self._encodings[known] = self.store.encoding_for(self.ref, key, numel)
        return self._encodings[known]

    def is_held_right(self, key: Any, tensor: Tensor | None, numel: int) -> bool:
        """Whether state of `numel` elements over all ranks has the format and the device that it should."""
        return storage.is_held_as(compat.local(tensor), self.encoding_for(key, numel), self._device_for(numel))

    def new_state(self, key: Any, shape: Iterable[int], numel: int) -> Tensor:
        """This rank's part, as zeros."""
        return pinned(self.ref, storage.full(self.encoding_for(key, numel), tuple(shape), self._device_for(numel)))

    def write_state(self, key: Any, values: Tensor) -> None:
        target = self.cut(access.operand_of(compat.local(self.stored[key])))
        if isinstance(target, Packed):
            grad = self.grad if self.grad is not None and self.layout == target.layout else values
            operands = {"source": values.float(), "target": target, "grad": grad}
            run(_ROUNDERS[self.is_divided], Job(target.layout, operands, noise=self.next_noise(f"state {key}")))
        else:
            put_back(target, values.float().reshape(target.shape))

    def dtype_of(self, key: Any) -> torch.dtype:
        return dtype_named(self.stored.get(STATE_DTYPES, {}).get(key, "float32"))

    def note_dtype(self, key: Any, dtype: torch.dtype) -> None:
        """A class that keeps 16-bit state gets it back in that dtype, however lowbit holds it."""
        dtype = dtype if dtype.itemsize == 2 else torch.float32
        if dtype != self.dtype_of(key):
            self.stored[STATE_DTYPES] = self.stored.get(STATE_DTYPES, {}) | {key: dtype_name(dtype)}

    def _device_for(self, numel: int) -> torch.device:
        return state_device(self.ref) if numel == self.ref.param.numel() else self.device


def is_plain_fp32(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and not isinstance(weight, QuantizedTensor)


def _round_state(trace: Trace, source: Slot, target: Slot, grad: Slot, *, is_divided: bool) -> None:
    trace.noise.mix_in(grad.value)
    target.store(source.value, trace.stochastic()._replace(at_most_doubles=is_divided))


_ROUNDERS = {is_divided: functools.partial(_round_state, is_divided=is_divided) for is_divided in (False, True)}
