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

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.ir import fma
from lowbit.kernels.backends import use_backend
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Operand
from lowbit.kernels.masters import read_weight, write_weight
from lowbit.kernels.program import KernelFunction
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.adam import AdamRule
from lowbit.optim.base import GradientControl
from lowbit.optim.fused import FusedOptimizer, Group, Number, StateSpec, arguments_in, store_momentum
from lowbit.optim.fused.counters import place_counter
from lowbit.optim.fused.optimizer import RuleStore
from lowbit.optim.fused.plan import FusedRange, check_fused, fused_step
from lowbit.optim.options import require_betas, require_momentum, require_non_negative
from lowbit.optim.orthogonal import matrix_shape, orthogonalised
from lowbit.optim.params import ParamRange, ParamRef, noise_for
from lowbit.optim.state import masters
from lowbit.optim.state.placement import is_offloaded
from lowbit.optim.state.spec import MASTER, STEP
from lowbit.tensor import access

_STATE = {"momentum_buffer": StateSpec()}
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

    def __call__(self, trace: Trace, weight: Slot, update: Slot, master: Slot | None = None) -> None:
        trace.noise.mix_in(update.value)
        value = fma(update.value, trace.scalars.step_size, read_weight(weight, master) * trace.scalars.shrinkage)
        write_weight(trace, value, weight, master, self.is_stochastic)


def _takes_muon(ref: ParamRef) -> bool:
    return bool(ref.group["use_muon"]) and ref.param.dim() > 1 and ref.param.numel() > 0


def _refuse_flattened(ref: ParamRef) -> None:
    """A flattened matrix looks like a vector, and would silently take AdamW."""
    if ref.group["use_muon"] and (compat.is_flattened_by_fsdp1(ref.param) or compat.is_within(compat.Need.MUON_ERROR)):
        raise TypeError(
            "Muon needs whole matrices, and FSDP1 and DeepSpeed's ZeRO flatten them. "
            "Shard with torch.distributed.fsdp.fully_shard (FSDP2), or use AdamW8bit."
        )


class _MuonStore(RuleStore):
    def check_param(self, ref: ParamRef) -> None:
        super().check_param(ref)
        if ref.param.dim() == 1:
            _refuse_flattened(ref)

    def declared(self, group: Group) -> Mapping[str, StateSpec]:
        return {**super().declared(group), **_STATE}

    def declared_for(self, ref: ParamRef) -> Mapping[str, StateSpec]:
        return _STATE if _takes_muon(ref) else super().declared(ref.group)

    def completed(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        return {STEP: 1} | state if "momentum_buffer" in state else state  # PyTorch's Muon counts no steps


class _MatrixStep:
    def __init__(self, store: _MuonStore, multiplier: float) -> None:
        self._store, self._multiplier = store, multiplier

    def update_of(self, ref: ParamRef) -> Tensor:
        group, weight, state = ref.group, compat.local(ref.param), self._store.prepare(ref, _STATE)
        place_counter(state, torch.device("cpu"))
        state[STEP] += 1
        update = torch.empty(weight.shape, dtype=torch.bfloat16, device=weight.device)
        operands = {"update": update, "grad": access.gradient_operand(compat.local(ref.param.grad))}
        operands["momentum_buffer"] = access.operand_of(compat.local(state["momentum_buffer"]))
        rest = 1 - group["momentum"]
        scalars = {"one_minus_momentum": rest, "look_ahead": rest * bool(group["nesterov"])}
        self._run(
            _advance, ref, operands, scalars | {"multiplier": self._multiplier * (-1 if group["maximize"] else 1)}
        )
        return update

    def apply(self, ref: ParamRef, update: Tensor) -> None:
        group, state, lr = ref.group, self._store.optimizer.state[ref.param], float(ref.group["lr"])
        operands = {"weight": access.operand_of(compat.local(ref.param)), "update": update}
        operands |= {"master": masters.shard_of(state[MASTER])} if MASTER in state else {}
        scaling = _SCALINGS[group["adjust_lr_fn"] or "original"](*matrix_shape(ref))
        scalars = {"step_size": -lr * scaling, "shrinkage": 1 - lr * group["weight_decay"]}
        self._run(_Descend(bool(group["bf16_stochastic_round"])), ref, operands, scalars)
        compat.bump_versions([ref.param])

    def _run(self, kernel: KernelFunction, ref: ParamRef, operands: Mapping[str, Operand], scalars: Group) -> None:
        noise = noise_for(ref, int(self._store.optimizer.state[ref.param][STEP]))
        job = Job(Layout.of(compat.local(ref.param).shape), operands, (), noise, is_offloaded(ref.group))
        with use_backend("reference" if ref.group["fused"] is False else None):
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
        maximize: bool = False,
        state_format: str | None = None,
        state_formats: dict[str, str] | None = None,
        block_size: int | None = None,
        master_weight_bits: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        offload: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        is_paged: bool = False,
        min_8bit_size: int | None = None,
        optim_bits: int | None = None,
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
        super().__init__(params, arguments_in(locals()))

    def _lowbit_store(self) -> _MuonStore:
        return _MuonStore(self)

    def _lowbit_is_fused(self) -> bool:
        return False  # so that GradScaler decides about skipping itself

    def _lowbit_update(self, store: Any, ranges: Sequence[ParamRange], control: GradientControl) -> None:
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
            check_fused(store, ref, ref.group["fused"])
        fused_step(store, others, control)
        if matrices and not (control.skip is not None and control.skip.item()):
            step = _MatrixStep(store, 1.0 if control.multiplier is None else float(control.multiplier))
            orthogonalised(matrices, step.update_of, step.apply)


class Muon8bit(_Muon):
    """Muon with 8-bit momentum, for a whole model.

    Example:
        >>> optimizer = lowbit.optim.Muon8bit(model.parameters(), lr=1e-3, adjust_lr_fn="match_rms_adamw")
    """

    default_format = "8bit"


class MuonFp8(_Muon):
    """Muon with FP8 momentum, for a whole model.

    Example:
        >>> optimizer = lowbit.optim.MuonFp8(model.parameters(), lr=1e-3, adjust_lr_fn="match_rms_adamw")
    """

    default_format = "fp8"


class Muon4bit(_Muon):
    """Muon with 4-bit momentum, for a whole model.

    Example:
        >>> optimizer = lowbit.optim.Muon4bit(model.parameters(), lr=1e-3, adjust_lr_fn="match_rms_adamw")
    """

    default_format = "4bit"
