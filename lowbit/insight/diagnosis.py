"""Whether low bit puts any parameter's training at risk."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.insight.measures import sums_of
from lowbit.insight.report import bytes_of
from lowbit.insight.sizes import format_size, format_table
from lowbit.nn.filters import reasons_to_leave_plain
from lowbit.optim.params import Group, param_refs
from lowbit.optim.state.placement import wait_for_offloaded_state
from lowbit.optim.state.spec import MASTER
from lowbit.optim.step.base import LowBitOptimizer, store_of, unwrapped
from lowbit.tensor import QuantizedWeight, access

# Noise is a risk when it is over both of these shares: of the weight, and of the length of the path that it has taken.
_NOISE_OF_WEIGHT, _NOISE_OF_PATH = 0.05, 0.2
_MOST_ZEROS = 0.9
_LARGE_UPDATE = 0.01  # of a weight, in one step. A fine-tune takes a hundredth of this or less
_NOISY = "rounding adds much noise to its updates. {} master_weight_bits=32."
_LOST = "most of its updates are too small for {}, and are lost. {}."
_NOT_FINITE = "its {} went to NaN or infinity. Go back to a checkpoint, and lower the rate or clip the gradients."
_ZERO_MOMENTUM = (
    "a few large values round the rest of its momentum to zero. "
    "Give it a group with state_format='8bit' or 'fp32', or a smaller block_size."
)
_ROWS_SHOWN = 20


@dataclass(frozen=True)
class Finding:
    """One parameter's figures. Errors and noise are root mean squares, and None is for what is not known yet."""

    format: str
    bytes: int  # of the weight, over all ranks
    why_plain: str | None
    rounding_error: float  # of what its layer sees, over the weight
    update_to_resolution: float | None  # the mean update, over the gap between the values that the weight can hold
    update_to_weight: float | None  # the mean update, over the weight
    noise_to_weight: float | None  # what rounding the updates adds up to in the given number of steps
    noise_to_movement: float | None  # the same, over how far those steps will move it
    state_at_ends: float | None  # the share of its momentum that is zero, or the largest of its block
    not_finite: tuple[str, ...]  # "weight", "gradient", and keys of its state
    risk: float  # 1 or more is a problem
    problem: str | None


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` returns. Print it, or read `findings` and `problems`, which are by name and worst first."""

    findings: dict[str, Finding]
    order: tuple[str, ...]  # the names as the model has them
    steps: int

    @property
    def problems(self) -> dict[str, str]:
        """Each with its cause and its cure."""
        return {name: each.problem for name, each in self.findings.items() if each.problem}

    @property
    def update_to_weight(self) -> float:
        """The median over the parameters, or 0 if no update is known."""
        return statistics.median([x.update_to_weight for x in self.findings.values() if x.update_to_weight] or [0.0])

    def summary(self) -> dict[str, float]:
        """The worst of each figure, for a logger."""
        names = ("rounding_error", "noise_to_weight", "state_at_ends")
        worst = {name: max((getattr(x, name) or 0.0 for x in self.findings.values()), default=0.0) for name in names}
        return {"problems": len(self.problems), "update_to_weight": self.update_to_weight, **worst}

    def table(self, rows: int | None = None) -> str:
        """The worst `rows`, or all."""
        header = ["", "Format", "Bytes", "Rounding", "Update/gap", "Update/weight"]
        header += ["Noise/weight", "Noise/move", "State at ends"]
        shown = list(self.findings.items())[:rows]
        lines = format_table([header, *([name, *_cells(each)] for name, each in shown)])
        notes = ["", *(f"  plain, {x.why_plain}" if x.why_plain else "" for _, x in shown)]
        lines = [line + note for line, note in zip(lines, notes)]
        lines += [f"and {len(self.findings) - len(shown)} more, which .table() shows"] * (
            len(shown) < len(self.findings)
        )
        by_problem: dict[str, list[str]] = {}
        for name, problem in self.problems.items():
            by_problem.setdefault(problem, []).append(name)
        lines.append(f"\nNoise is after {self.steps:,} steps. " + ("At risk:" if by_problem else "Nothing is at risk."))
        for problem, (name, *others) in by_problem.items():
            lines.append(f"- {name}{f' and {len(others)} more' * bool(others)}: {problem}")
        if (typical := self.update_to_weight) > _LARGE_UPDATE:
            lines.append(
                f"A step moves a typical weight by {typical:.1%} of its size. For a fine-tune, lower the rate."
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table(_ROWS_SHOWN)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the matrices' figures by layer into an image file. This needs matplotlib."""
        from lowbit.insight.plot import plot

        plot({name: self.findings[name] for name in self.order}, self.steps, path)


def _cells(own: Finding) -> list[str]:
    shares = (own.noise_to_weight, own.noise_to_movement, own.state_at_ends)
    ratios = ["-" if each is None else f"{each:.2g}" for each in (own.update_to_resolution, own.update_to_weight)]
    percents = ["-" if share is None else f"{share:.1%}" for share in shares]
    return [own.format, format_size(own.bytes), f"{own.rounding_error:.2%}", *ratios, *percents]


@torch.no_grad()
def diagnose(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    steps: int = 2000,
) -> Diagnosis:
    """Measure what low bit does to each parameter, and name those that are at risk. It changes nothing. Print it.

    Args:
        model: The module. If it is sharded, call this on every rank, and each gets the whole model's figures.
        optimizer: One or a list, some tens of steps into the run. Updates are known for Adam, Lion and SGD.
        steps: The length of the run for which the noise is predicted.

    Example:
        >>> optimizer = lowbit.optim.AdamW8bit(lowbit.quantize_(model, "int12").parameters())
        >>> model(torch.randn(4, 256)).sum().backward()
        >>> optimizer.step()
        >>> lowbit.diagnose(model, optimizer).problems
        {}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}. Pass the model first.")
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a whole number from 1 up, not {steps!r}.")
    params = {compat.without_compile_prefix(name): param for name, param in model.named_parameters()}
    if absent := [name for name, param in params.items() if compat.local(param).is_meta]:
        raise ValueError(f"{absent[0]!r} has no values. For a model on the meta device, use lowbit.plan.")
    listed = optimizer if isinstance(optimizer, Sequence) else [optimizer] * (optimizer is not None)
    owners = {ref.param: (each, ref.group) for each in map(unwrapped, listed) for ref in param_refs(each)}
    for each in map(unwrapped, listed):
        wait_for_offloaded_state(each)
    sums = {name: _own_sums(param, *owners.get(param, (None, None))) for name, param in params.items()}
    if any(map(compat.is_dtensor, params.values())):
        sums = _over_all_ranks(sums, params)
    reasons = reasons_to_leave_plain(model)
    found = {x: _finding(y, sums[x], reasons[y], steps, *owners.get(y, (None, None))) for x, y in params.items()}
    return Diagnosis(dict(sorted(found.items(), key=lambda item: -item[1].risk)), tuple(params), steps)


def _own_sums(param: Tensor, optimizer: Any, group: Group | None) -> Counter[str]:
    state, family = (optimizer.state.get(param, {}), store_of(optimizer).family) if optimizer else ({}, None)
    sums = sums_of(param, state, group, family)
    sums.update({"bytes": bytes_of([param]), "masters": MASTER in state})
    return sums


def _over_all_ranks(sums: dict[str, Counter[str]], params: dict[str, Any]) -> dict[str, Counter[str]]:
    """Replicas count several times, which changes no share."""
    gathered: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, sums)
    totals = {name: sum((each.get(name, Counter()) for each in gathered), Counter[str]()) for name in sums}
    for name, total in totals.items():
        total["bytes"] = round(total["bytes"] * params[name].numel() / max(total["elements"], 1))
    return totals


class _Updates(NamedTuple):
    """What rounding does to a parameter's updates."""

    to_resolution: float | None = None
    to_weight: float | None = None
    noise_to_weight: float | None = None
    noise_to_movement: float | None = None
    risk: float = 0.0
    problem: str = ""


def _finding(param: Tensor, sums: Any, reason: str, steps: int, optimizer: Any, group: Any) -> Finding:
    weight = compat.local(param)
    updates = _updates_of(param, sums, steps, optimizer, group) if sums["update"] else _Updates()
    not_finite = tuple(key.partition(":")[2] for key, found in sums.items() if key.startswith("not finite") and found)
    risk, problem = max(
        (updates.risk, updates.problem),
        (sums["zero"] / max(sums["live"], 1) / _MOST_ZEROS, _ZERO_MOMENTUM),
        (math.inf if not_finite else 0.0, _NOT_FINITE.format(" and ".join(not_finite))),
    )
    return Finding(
        format=access.format_of(weight),
        bytes=sums["bytes"],
        why_plain=None if isinstance(weight, QuantizedWeight) else reason,
        rounding_error=math.sqrt(sums["served error²"] / sums["weight²"]) if sums["weight²"] else 0.0,
        update_to_resolution=updates.to_resolution,
        update_to_weight=updates.to_weight,
        noise_to_weight=updates.noise_to_weight,
        noise_to_movement=updates.noise_to_movement,
        state_at_ends=sums["at ends"] / sums["live"] if sums["live"] else None,
        not_finite=not_finite,
        risk=risk,
        problem=problem if risk >= 1 else None,
    )


def _updates_of(param: Tensor, sums: Any, steps: int, optimizer: Any, group: Group) -> _Updates:
    weight, rate = compat.local(param), float(group["lr"]) or float(group.get("initial_lr", 0))
    size, gap = (math.sqrt(x / sums["elements"]) for x in (sums["weight²"], 12 * sums["stored error²"]))
    if not rate or not size:
        return _Updates()
    if sums["masters"]:
        gap *= 2.0**-8 if group["master_weight_bits"] == 24 else 0
    gap, update = max(gap, size * 2.0**-24), rate * sums["update"] / sums["updated"]
    movement = rate * _movement(sums["update²"] / sums["updated"], group, optimizer.state[param], steps)
    is_quantized, is_low_bit = isinstance(weight, QuantizedWeight), isinstance(optimizer, LowBitOptimizer)
    if is_quantized or (is_low_bit and group["bf16_stochastic_round"]) or sums["masters"]:
        # An update under one gap moves by a whole gap with the chance update / gap. A longer one errs evenly.
        noise = math.sqrt(steps * min(update * gap, gap**2 / 6))
        risk = min(noise / (update * steps) / _NOISE_OF_PATH, noise / size / _NOISE_OF_WEIGHT)
        has_bare_codes = is_quantized and weight.format != "int12" and not weight.residual_bits
        problem = _NOISY.format("Leave out residual_bits=0, or pass" if has_bare_codes else "Pass")
    else:
        risk = gap / 2 / update
        noise = movement if risk > 1 else math.sqrt(steps / 12) * gap
        cure = "Leave out bf16_stochastic_round=False" if is_low_bit else "Use a lowbit optimizer or a recipe"
        problem = _LOST.format(access.format_of(weight), cure)
    return _Updates(update / gap, update / size, noise / size, noise / movement if movement else None, risk, problem)


def _movement(mean_square: float, group: Group, state: dict[str, Any], steps: int) -> float:
    """Over the learning rate. The steady part of the updates adds up in full, and the rest as a random walk.

    In Adam, pure noise leaves a known mean square in the momentum, so what it has beyond that is steady.
    """
    if "exp_avg_sq" not in state:
        return math.sqrt(mean_square * steps)
    beta, age = float(group["betas"][0]), float(state["step"])
    of_noise = (1 - beta) / (1 + beta) * (1 + beta**age) / (1 - beta**age)
    steady = min(max((mean_square - of_noise) / max(1 - of_noise, 1e-6), 0), 1)
    return math.sqrt(steady * steps**2 + (1 - steady) * steps)
