"""Muon (Jordan et al., 2024), with the scaling of Liu et al. (2025), and AdamW for what is no matrix."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit import compat
from lowbit.ir import fma
from lowbit.kernels.backends import use_backend
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Operand
from lowbit.kernels.library.newton_schulz import matrix_shape, orthogonalised
from lowbit.kernels.library.through_masters import read_weight, write_weight
from lowbit.kernels.program import KernelFunction
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.adam import AdamRule
from lowbit.optim.options import require_betas, require_momentum, require_non_negative
from lowbit.optim.params import Group, ParamRange, ParamRef, noise_for
from lowbit.optim.state.param_state import ParamState
from lowbit.optim.state.spec import STEP, StateSpec
from lowbit.optim.step.counters import place_counter
from lowbit.optim.step.driver import Step
from lowbit.optim.step.fused_optimizer import FusedOptimizer, RuleStore
from lowbit.optim.step.fused_step import FusedRange, check_fused, fused_step
from lowbit.optim.step.keywords import SharedOptions
from lowbit.optim.step.rule import Number, store_momentum

_STATE = {"momentum_buffer": StateSpec()}
_HAD_MATRICES = "_lowbit_had_matrices"
_SCALINGS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@dataclass(frozen=True)
class _OthersRule(AdamRule):
    """AdamW, under names that do not clash with Muon's options."""

    family = "Muon"

    @classmethod
    def of(cls, group: Group) -> _OthersRule:
        require_non_negative(group, "lr", "eps", "adamw_eps", "weight_decay")
        require_betas({"betas": group["adamw_betas"]})
        require_momentum(group)
        if len(group["ns_coefficients"]) != 3 or group["ns_steps"] not in range(100):
            raise ValueError("Give three ns_coefficients, and ns_steps from 0 to 99.")
        if group["adjust_lr_fn"] not in (None, *_SCALINGS):
            raise ValueError(f"adjust_lr_fn must be None or one of {list(_SCALINGS)}, not {group['adjust_lr_fn']!r}.")
        if group["capturable"]:
            raise ValueError("lowbit's Muon cannot be captured. Build it without capturable=True.")
        return cls(False, False)

    def scalars(self, group: Group, lr: Number, step: Number) -> dict[str, Number]:
        return super().scalars(group | {"betas": group["adamw_betas"], "eps": group["adamw_eps"]}, lr, step)


def _advance(trace: Trace, update: Slot, grad: Slot, momentum_buffer: Slot) -> None:
    scalars = trace.scalars
    gradient = grad.value * scalars.multiplier
    momentum = fma(gradient - momentum_buffer.value, scalars.one_minus_momentum, momentum_buffer.value)
    store_momentum(momentum_buffer, momentum, gradient)
    update.store(fma(gradient - momentum, scalars.look_ahead, momentum))


@dataclass(frozen=True)
class _Descend:
    is_stochastic: bool

    def __call__(self, trace: Trace, weight: Slot, update: Slot, master_weight: Slot | None = None) -> None:
        trace.noise.mix_in(update.value)
        value = fma(update.value, trace.scalars.step_size, read_weight(weight, master_weight) * trace.scalars.shrinkage)
        write_weight(trace, value, weight, master_weight, self.is_stochastic)


def _takes_muon(ref: ParamRef) -> bool:
    return bool(ref.group["use_muon"]) and ref.param.dim() > 1 and ref.param.numel() > 0


def _is_flattened(optimizer: torch.optim.Optimizer, ref: ParamRef) -> bool:
    """DeepSpeed replaces the parameters of an optimizer that was built for matrices."""
    has_lost_matrices = _HAD_MATRICES in vars(optimizer) and not _has_matrices(optimizer)
    return has_lost_matrices or compat.is_flattened_by_fsdp1(ref.param)


def _has_matrices(optimizer: torch.optim.Optimizer) -> bool:
    """ZeRO 3 may have emptied a parameter before the optimizer is built, and then keeps its shape in `ds_shape`."""
    return any(len(getattr(x, "ds_shape", x.shape)) > 1 for group in optimizer.param_groups for x in group["params"])


class _MuonStore(RuleStore):
    def check_param(self, ref: ParamRef) -> None:
        """A flattened matrix looks like a vector, and would silently take AdamW."""
        super().check_param(ref)
        if ref.param.dim() == 1 and ref.group["use_muon"] and _is_flattened(self.optimizer, ref):
            raise TypeError(
                "Muon needs whole matrices, and FSDP1 and DeepSpeed's ZeRO flatten them. "
                "Shard with torch.distributed.fsdp.fully_shard (FSDP2), or use AdamW8bit."
            )

    def declared(self, group: Group) -> Mapping[str, StateSpec]:
        return {**super().declared(group), **_STATE}

    def declared_for(self, ref: ParamRef) -> Mapping[str, StateSpec]:
        return _STATE if _takes_muon(ref) else super().declared(ref.group)

    def completed(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        return {STEP: 1} | state if "momentum_buffer" in state else state  # PyTorch's Muon counts no steps


class _MatrixStep:
    def __init__(self, step: Step) -> None:
        self._step = step

    def update_of(self, ref: ParamRef) -> Tensor:
        group, state, multiplier = ref.group, self._step.prepare(ref, _STATE), self._step.control.multiplier
        place_counter(state.stored, torch.device("cpu"))
        state.stored[STEP] += 1
        update = torch.empty(state.weight.shape, dtype=torch.bfloat16, device=state.device)
        rest = 1 - group["momentum"]
        scalars = {"one_minus_momentum": rest, "look_ahead": rest * bool(group["nesterov"])}
        scalars["multiplier"] = (1.0 if multiplier is None else float(multiplier)) * (-1 if group["maximize"] else 1)
        _run(_advance, state, {"update": update, **state.operands("grad", "momentum_buffer")}, scalars)
        return update

    def apply(self, ref: ParamRef, update: Tensor) -> None:
        group, state, lr = ref.group, ParamState(self._step.store, ref), float(ref.group["lr"])
        scaling = _SCALINGS[group["adjust_lr_fn"] or "original"](*matrix_shape(ref))
        scalars = {"step_size": -lr * scaling, "shrinkage": 1 - lr * group["weight_decay"]}
        _run(_Descend(state.is_stochastic), state, {**state.operands("weight"), "update": update}, scalars)
        self._step.finish([ref.param])


def _run(kernel: KernelFunction, state: ParamState, operands: Mapping[str, Operand], scalars: Group) -> None:
    job = state.job(operands, noise_for(state.ref, int(state.stored[STEP])))
    with use_backend("reference" if state.ref.group["fused"] is False else None):
        run(kernel, job._replace(scalars=job.program(kernel).ordered(scalars)))


class _Muon(FusedOptimizer):
    rule_class = _OthersRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool = True,
        stacked: bool | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[SharedOptions],
    ) -> None:
        """Each step updates the matrix w with the gradient g, as `torch.optim.Muon` does:

            m = momentum * m + (1 - momentum) * g
            w = (1 - lr * weight_decay) * w - lr * scaling * orthogonalised(momentum * m + (1 - momentum) * g)

        Args:
            params: Parameters, or groups of them. A group may set any of the other arguments for itself.
            lr: The learning rate, of AdamW too.
            weight_decay: The share of the weight that a step removes, over `lr`.
            momentum: How much of m each step keeps.
            nesterov: False orthogonalises m itself.
            ns_coefficients, ns_steps: The polynomial of the Newton-Schulz iteration, and how often it is applied.
            eps: The least norm by which a matrix is divided before that.
            adjust_lr_fn: The scaling: "original" or None, or "match_rms_adamw", with which AdamW's rate suits Muon.
            use_muon: False takes AdamW, as an embedding or a head should. So does anything under two dimensions.
            stacked: Whether dimension 0 counts separate matrices, as of experts. Otherwise the later dimensions are
                flattened, as of a convolution. None says so for three dimensions whose last two are 32 or more.
            adamw_betas, adamw_eps: AdamW's `betas` and `eps`.
        """
        own: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        own |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        own |= {"use_muon": use_muon, "stacked": stacked, "adamw_betas": adamw_betas, "adamw_eps": adamw_eps}
        super().__init__(params, own, **options)
        if _has_matrices(self):
            vars(self)[_HAD_MATRICES] = True

    def _lowbit_store(self) -> _MuonStore:
        return _MuonStore(self)

    def _lowbit_is_fused(self) -> bool:
        return False  # so that GradScaler decides about skipping itself

    def _lowbit_update(self, step: Step, ranges: Sequence[ParamRange]) -> None:
        matrices, others = [], []
        for each in ranges:
            for takes_muon, run_of in itertools.groupby(each.refs(), _takes_muon):
                refs = list(run_of)
                if takes_muon:
                    matrices += [ref for ref in refs if ref.param.grad is not None]
                else:
                    own = ParamRange([ref.param for ref in refs], each.group, refs[0].position)
                    others.append(FusedRange(own, _OthersRule.of(each.group), each.group["fused"]))
        for ref in matrices:
            check_fused(step, [ref], ref.group["fused"])
        fused_step(step, others)
        if matrices and not step.is_skipped:
            matrix_step = _MatrixStep(step)
            orthogonalised(matrices, matrix_step.update_of, matrix_step.apply)


class Muon8bit(_Muon, format="8bit"):
    """Muon with 8-bit momentum, for a whole model."""


class MuonFp8(_Muon, format="fp8"):
    """Muon with FP8 momentum, for a whole model."""


class Muon4bit(_Muon, format="4bit"):
    """Muon with 4-bit momentum, for a whole model."""
