"""Where the bytes of a training run are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.optim.base import LowBitOptimizer, method_of, unwrapped
from lowbit.optim.params import ParamRef, param_refs
from lowbit.optim.peer_options import overrides_of
from lowbit.optim.state import storage
from lowbit.optim.state.spec import MASTER
from lowbit.tensor import QuantizedTensor, access

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """What this process holds now. Each dict of sizes has the keys weights, gradients, state and masters."""

    parameters: int
    bytes: dict[str, int]
    fp32_bytes: dict[str, int]
    unquantized: dict[str, list[str]]  # the names of tensors, by reason
    host_bytes: dict[str, int] = field(default_factory=dict)  # the part of `bytes` that is in the CPU's memory
    methods: list[str] = field(default_factory=list)  # how each optimizer steps

    @property
    def device_bytes(self) -> dict[str, int]:
        return {name: size - self.host_bytes.get(name, 0) for name, size in self.bytes.items()}

    @property
    def total_bytes(self) -> int:
        return sum(self.bytes.values())

    def __repr__(self) -> str:
        columns = {"Bytes": self.bytes, "In FP32": self.fp32_bytes}
        if any(self.host_bytes.values()) and any(self.device_bytes.values()):
            columns = {"On the device": self.device_bytes, "On the host": self.host_bytes} | columns
        columns = {title: sizes | {"total": sum(sizes.values())} for title, sizes in columns.items()}
        lines = [f"{'':10}{''.join(f'{title:>16}' for title in columns)}{'Bytes per parameter':>21}"]
        for name, size in columns["Bytes"].items():
            cells = "".join(f"{sizes[name]:16,}" for sizes in columns.values())
            lines.append(f"{name.capitalize():10}{cells}{size / max(self.parameters, 1):21.2f}")
        for reason, names in self.unquantized.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"Not quantized, {reason}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        return "\n".join(lines + self.methods)


def memory_report(
    model: nn.Module, optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None
) -> MemoryReport:
    """Count the bytes that this process holds now, beside those of the same run in FP32. Print the result.

    Args:
        model: The module, whose weights and gradients are counted.
        optimizer: One or a list. Their state and masters are counted too. There is none before the first step.

    Example:
        >>> lowbit.memory_report(lowbit.quantize_(model, "int8")).bytes["weights"]
        72864
    """
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    unquantized: dict[str, list[str]] = {}
    for param, name in names.items():
        if not isinstance(compat.local(param), QuantizedTensor):
            reason = "as quantize_ did not choose it" if param.dim() > 1 else "as it has under two dimensions"
            unquantized.setdefault(reason, []).append(name)

    state: list[Tensor] = []
    exact = [values for param in names if (values := access.unrounded_values(compat.local(param))) is not None]
    listed = optimizer if isinstance(optimizer, Sequence) else [optimizer] * (optimizer is not None)
    for owner, ref in ((each, ref) for each in dict.fromkeys(map(unwrapped, listed)) for ref in param_refs(each)):
        for key, value in owner.state.get(ref.param, {}).items():
            (exact if key == MASTER else state).extend(compat.tensors_in(value))
            if key != MASTER and (why := _why_unquantized(owner, ref, key, value)):
                unquantized.setdefault(why, []).append(f"{names.get(ref.param, ref.position)}:{key}")

    gradients = [param.grad for param in names if param.grad is not None]
    held = {"weights": names, "gradients": gradients, "state": state, "masters": exact}
    in_fp32 = held | {"gradients": [param for param in names if param.requires_grad], "masters": []}
    return MemoryReport(
        _elements(names),
        {name: _bytes(tensors) for name, tensors in held.items()},
        {name: 4 * _elements(tensors) for name, tensors in in_fp32.items()},
        unquantized,
        {name: _bytes(x for x in tensors if compat.local(x).is_cpu) for name, tensors in held.items()},
        [f"{type(each).__name__} steps {method_of(each)}" for each in dict.fromkeys(map(unwrapped, listed))],
    )


def _why_unquantized(optimizer: torch.optim.Optimizer, ref: ParamRef, key: str, value: object) -> str | None:
    if not isinstance(value, Tensor) or value.dim() == 0 or isinstance(compat.local(value), QuantizedTensor):
        return None
    if not isinstance(optimizer, LowBitOptimizer):
        return "as the optimizer is not low-bit"
    if value.numel() != ref.param.numel() or not storage.is_dense_float(value):
        return "as it is not one float for each weight"
    asked = ref.group | overrides_of(optimizer, ref)
    if value.numel() < (size := asked.get("min_8bit_size") or MIN_QUANTIZED_SIZE):
        return f"as it has under {size} elements"
    if asked.get("optim_bits") == 32:
        return "as its optim_bits is 32"
    if ref.group["state_format"] == "fp32":
        return "as its group's format is fp32"
    return "as it holds weights or learning rates, or state_formats says so"


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(compat.local(tensor).numel() for tensor in tensors)


def _bytes(tensors: Iterable[Tensor]) -> int:
    total = 0
    for shard in map(compat.local, tensors):
        if isinstance(shard, QuantizedTensor):
            total += shard.stored_bytes
        else:
            total += compat.sparse_bytes(shard) if shard.is_sparse else shard.nbytes
    return total
