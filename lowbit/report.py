"""Where the bytes of a training run are."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.optim import masters, storage
from lowbit.optim.base import LowBitOptimizer
from lowbit.optim.member import Member, members
from lowbit.tensor import QuantizedTensor

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """What this process holds now. `bytes` and `fp32_bytes` have the keys weights, gradients, state and masters."""

    parameters: int
    bytes: dict[str, int]
    fp32_bytes: dict[str, int]
    unquantized: dict[str, list[str]]  # the names of tensors, by reason

    @property
    def total_bytes(self) -> int:
        return sum(self.bytes.values())

    def __repr__(self) -> str:
        rows = [(name, size, self.fp32_bytes[name]) for name, size in self.bytes.items()]
        lines = [f"{'':10}{'Bytes':>16}{'In FP32':>16}{'Bytes per parameter':>21}"]
        for name, size, in_fp32 in [*rows, ("total", self.total_bytes, sum(self.fp32_bytes.values()))]:
            lines.append(f"{name.capitalize():10}{size:16,}{in_fp32:16,}{size / max(self.parameters, 1):21.2f}")
        for reason, names in self.unquantized.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"Not quantized, {reason}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        return "\n".join(lines)


def memory_report(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> MemoryReport:
    """Count real bytes, beside those of the same run in FP32. An optimizer has no state before its first step."""
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    unquantized: dict[str, list[str]] = {}
    for param, name in names.items():
        if not isinstance(compat.local(param), QuantizedTensor):
            reason = "as quantize_ did not choose it" if param.dim() > 1 else "as it has under two dimensions"
            unquantized.setdefault(reason, []).append(name)

    state: list[Tensor] = []
    exact = [initial for param in names if (initial := _initial_values(param)) is not None]
    for member in members(optimizer) if optimizer else ():
        assert optimizer is not None
        for key, value in optimizer.state.get(member.param, {}).items():
            (exact if key == masters.KEY else state).extend(compat.tensors_in(value))
            if key != masters.KEY and (why := _why_unquantized(optimizer, member, key, value)):
                unquantized.setdefault(why, []).append(f"{names.get(member.param, member.position)}:{key}")

    gradients = [param.grad for param in names if param.grad is not None]
    held = {"weights": names, "gradients": gradients, "state": state, "masters": exact}
    in_fp32 = held | {"gradients": [param for param in names if param.requires_grad], "masters": []}
    return MemoryReport(
        _elements(names),
        {name: _bytes(tensors) for name, tensors in held.items()},
        {name: 4 * _elements(tensors) for name, tensors in in_fp32.items()},
        unquantized,
    )


def _why_unquantized(optimizer: torch.optim.Optimizer, member: Member, key: str, value: object) -> str | None:
    if not isinstance(value, Tensor) or value.dim() == 0 or isinstance(compat.local(value), QuantizedTensor):
        return None
    if not isinstance(optimizer, LowBitOptimizer):
        return "as the optimizer is not low-bit"
    if value.numel() != member.param.numel() or not storage.is_dense_float(value):
        return "as it is not one float for each weight"
    if value.numel() < storage.MIN_QUANTIZED_SIZE:
        return f"as it has under {storage.MIN_QUANTIZED_SIZE} elements"
    if member.group["state_format"] == "fp32":
        return "as its group's format is fp32"
    return "as it holds weights or learning rates, or state_formats says so"


def _initial_values(param: Tensor) -> Tensor | None:
    weight = compat.local(param)
    return weight._payload.initial if isinstance(weight, QuantizedTensor) else None


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(compat.local(tensor).numel() for tensor in tensors)


def _bytes(tensors: Iterable[Tensor]) -> int:
    total = 0
    for shard in map(compat.local, tensors):
        if isinstance(shard, QuantizedTensor):
            total += shard.stored_bytes
        else:
            total += shard._indices().nbytes + shard._values().nbytes if shard.is_sparse else shard.nbytes
    return total
