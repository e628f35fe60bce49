"""Where the bytes of a training run are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.insight.forecast import state_to_come
from lowbit.nn.gradients import gradient_to_come
from lowbit.optim.hooks.backward import steps_in_backward
from lowbit.optim.params import ParamRef, param_refs
from lowbit.optim.peer_options import overrides_of
from lowbit.optim.state import storage
from lowbit.optim.state.placement import state_device
from lowbit.optim.state.spec import MASTER
from lowbit.optim.step.base import LowBitOptimizer, method_of, store_of, unwrapped
from lowbit.tensor import QuantizedTensor, QuantizedWeight, access

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """What this process holds. Each dict of sizes has the keys weights, gradients, state and masters."""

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
        optimizer: One or a list. Their state and masters are counted too. Before the first step, so is all that the
            step will allocate: gradients, residuals, state and masters.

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
    owned = {param: values for param in names if (values := access.master_of(compat.local(param))) is not None}
    exact = list(owned.values())
    listed = optimizer if isinstance(optimizer, Sequence) else [optimizer] * (optimizer is not None)
    for owner, ref in ((each, ref) for each in dict.fromkeys(map(unwrapped, listed)) for ref in param_refs(each)):
        for key, value in owner.state.get(ref.param, {}).items():
            if (
                key != MASTER
                or ref.param not in owned
                or not access.has_as_master(*map(compat.local, (ref.param, value)))
            ):
                (exact if key == MASTER else state).extend(compat.tensors_in(value))
            if key != MASTER and (why := _why_unquantized(owner, ref, key, value)):
                unquantized.setdefault(why, []).append(f"{names.get(ref.param, ref.position)}:{key}")

    gradients = [param.grad for param in names if param.grad is not None]
    held = {"weights": names, "gradients": gradients, "state": state, "masters": exact}
    in_fp32 = held | {"gradients": [param for param in names if param.requires_grad], "masters": []}
    sizes = {name: bytes_of(tensors) for name, tensors in held.items()}
    fp32_sizes = {name: 4 * _elements(tensors) for name, tensors in in_fp32.items()}
    host_sizes = {name: bytes_of(x for x in tensors if compat.local(x).is_cpu) for name, tensors in held.items()}
    methods = []
    for owner in dict.fromkeys(map(unwrapped, listed)):
        methods.append(f"{type(owner).__name__} steps {method_of(owner)}")
        if not any(own.keys() - {MASTER} for own in owner.state.values() if isinstance(own, dict)):
            coming = list(_first_step_of(owner))
            for each in coming:
                sizes[each.part] += each.size
                host_sizes[each.part] += each.size * each.is_on_host
                fp32_sizes[each.part] += 4 * each.elements
            is_known = all(each.is_known for each in coming)
            methods[-1] += ". What its first step allocates is counted" + ("" if is_known else ", but not its state")
    return MemoryReport(_elements(names), sizes, fp32_sizes, unquantized, host_sizes, methods)


class _Change(NamedTuple):
    part: str
    size: int
    is_on_host: bool
    elements: int = 0  # of state
    is_known: bool = True


def _first_step_of(optimizer: torch.optim.Optimizer) -> Iterator[_Change]:
    store, known = store_of(optimizer), dict[object, object]()
    for ref in (each for each in param_refs(optimizer) if each.param.requires_grad):
        weight, state = compat.local(ref.param), state_to_come(store, ref, known)
        is_on_host = weight.is_cpu or (isinstance(optimizer, LowBitOptimizer) and state_device(ref).type == "cpu")
        if ref.param.grad is None and not steps_in_backward(optimizer):
            yield _Change("gradients", bytes_of([gradient_to_come(ref.param)]), weight.is_cpu)
        if state is None:
            yield _Change("state", 0, is_on_host, is_known=False)
        for key, value in (state or {}).items():
            if key != MASTER:
                yield _Change("state", bytes_of([value]), is_on_host, value.numel())
            elif MASTER not in optimizer.state.get(ref.param, ()):
                yield _Change("masters", bytes_of([value]), is_on_host)
        if isinstance(weight, QuantizedWeight):
            if (own := access.master_of(weight)) is not None and MASTER not in optimizer.state.get(ref.param, ()):
                yield _Change("masters", -own.nbytes, own.is_cpu)
            if not access.has_residual(weight) and not ref.group.get("master_weight_bits"):
                yield _Change("weights", weight.numel() * weight.residual_bits // 8, weight.is_cpu)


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


def bytes_of(tensors: Iterable[Tensor]) -> int:
    total = 0
    for shard in map(compat.local, tensors):
        if isinstance(shard, QuantizedTensor):
            total += shard.stored_bytes
        else:
            total += compat.sparse_bytes(shard) if shard.is_sparse else shard.nbytes
    return total
