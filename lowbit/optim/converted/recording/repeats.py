"""Repeats one parameter's recorded step for the others of its kind. Only a stock elementwise class allows that."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from lowbit import compat
from lowbit.optim.converted.converted_store import count_rounding_step
from lowbit.optim.converted.recording.tape_kernel import Launch, run_launches
from lowbit.optim.params import ParamRef
from lowbit.optim.state.param_state import ParamState
from lowbit.optim.state.spec import OWN_KEYS
from lowbit.optim.step.driver import Step
from lowbit.tensor import access


def by_kind(step: Step, refs: list[ParamRef]) -> list[list[ParamRef]]:
    """Parameters of one group are of one kind if their tensors are stored alike, and their counters are equal."""
    kinds: dict[Hashable, list[ParamRef]] = {}
    for ref in refs:
        state, grad = step.store.prepare(ref, {}), compat.local(ref.param.grad)
        own = [(key, _kind_of(value)) for key, value in state.items()]
        kinds.setdefault((_kind_of(ref.param), _kind_of(grad), compat.is_writable(grad), *own), []).append(ref)
    return list(kinds.values())


def repeat_launches(step: Step, kinds: list[list[ParamRef]], launches: Mapping[Tensor, Launch]) -> list[ParamRef]:
    """The first of each kind has been stepped. Returns the others whose first did not become one kernel."""
    states, repeated, rest = step.store.optimizer.state, dict[Tensor, Launch](), list[ParamRef]()
    for first, *others in kinds:
        if (launch := launches.get(first.param)) is None:
            rest += others
            continue
        counters = {key: x for key, x in states[first.param].items() if key not in OWN_KEYS and _is_counter(x)}
        for ref in others:
            count_rounding_step(state := states[ref.param])
            repeated[ref.param] = launch.repeated_for(ParamState(step.store, ref))
            for key, value in counters.items():
                state[key].copy_(value)
    run_launches(repeated.values())
    step.finish(list(repeated))
    return rest


def _is_counter(value: Any) -> bool:
    return type(value) is Tensor and not value.dim() and value.is_cpu


def _kind_of(value: Any) -> Hashable:
    """Anything unexpected is of a kind of its own."""
    if _is_counter(value):
        return value.dtype, value.item()
    if not isinstance(shard := compat.local(value), Tensor) or not shard.dim():
        return object()
    operand = access.operand_of(shard)
    return type(shard), shard.dtype, shard.device, shard.is_contiguous(), getattr(operand, "encoding", None)
