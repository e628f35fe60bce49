"""Master weights: the exact values that an optimizer updates, and that the model's weights are rounded from."""

import math
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels.masters import converted, exact_values, set_exact_values
from lowbit.kernels.packed import Packed
from lowbit.kernels.residuals import reconcile_master
from lowbit.notices import warn_once
from lowbit.optim.params import ParamRef, noise_for
from lowbit.optim.state.placement import pinned, state_device
from lowbit.optim.state.spec import MASTER
from lowbit.tensor import QuantizedTensor, access

_LOW_BITS = {32: torch.int16, 24: torch.int8}


def master_dtype(ref: ParamRef) -> torch.dtype | None:
    """How the master is stored: as FP32, as the bits that a BF16 weight lacks, or not at all."""
    bits, weight = ref.group["master_weight_bits"], compat.local(ref.param)
    is_plain = bits is not None and not isinstance(weight, QuantizedTensor)
    if bits is None or (is_plain and weight.dtype == torch.float32):
        return None
    if is_plain and weight.dtype == torch.bfloat16:
        # FSDP1 can gather only state that has one dtype throughout, and its parameter's shape.
        return torch.float32 if compat.is_flattened_by_fsdp1(ref.param) else _LOW_BITS[bits]
    if bits != 32:
        raise ValueError(f"master_weight_bits={bits} is for plain BF16 weights, and {ref} is not one. Use 32.")
    return torch.float32


def for_state(param: Tensor, shard: Tensor) -> Tensor:
    """Low bits are stored as int8 with one more dimension, because NCCL and gloo cannot send int16."""
    if shard.dtype == torch.float32:
        return compat.shard_like(param, shard)
    return compat.shard_like(param, shard.unsqueeze(-1).view(torch.int8), (*param.shape, shard.itemsize))


def shard_of(master: Tensor | None) -> Any:
    """This rank's part of what `for_state` made, as kernels take it."""
    shard = compat.local(master)
    if shard is None or shard.dtype == torch.float32:
        return shard
    return shard.contiguous().view(torch.int16 if shard.shape[-1] == 2 else torch.int8).squeeze(-1)


def check_master(master: Any, param: Tensor) -> None:
    forms = [(torch.float32, param.shape), *((torch.int8, (*param.shape, size)) for size in (1, 2))]
    if not isinstance(master, Tensor) or (master.dtype, master.shape) not in forms:
        raise ValueError(
            f"{MASTER!r} is {getattr(master, 'dtype', type(master))} {tuple(getattr(master, 'shape', ()))}"
        )


def exact_shard(param: Tensor, state: dict[str, Any], device: torch.device | None = None) -> Tensor:
    """This rank's part of a parameter in FP32, as exactly as it is known, on `device` or else its own."""
    weight, master = compat.local(param), shard_of(state.get(MASTER))
    if master is not None and master.dtype != torch.float32 and not _has_low_bits(weight):
        master = None  # the weight has changed its dtype since
    if access.is_full_width(weight):
        return access.most_exact(weight, device).float().contiguous()
    operand = access.operand_of(weight)
    if master is not None and isinstance(operand, Packed) and access.has_residual(weight) and weight.numel():
        # The two are not linked, as after FSDP2 has padded a shard again. The next step compares them in the same way.
        reconcile_master(operand, exact := master.to(weight.device, copy=True, memory_format=torch.contiguous_format))
        return exact.to(device)
    return exact_values(Layout.of(weight.shape), operand, master, device).view(weight.shape)


def is_known_exactly(param: Tensor, state: dict[str, Any]) -> bool:
    """Whether `exact_shard` knows more than the weight's codes and residual can hold."""
    return MASTER in state or access.is_full_width(compat.local(param))


def start_from(ref: ParamRef, state: dict[str, Any], values: Tensor) -> None:
    """Make `values` this rank's master, and derive the weight from it."""
    weight = compat.local(ref.param)
    master = torch.empty(weight.shape, dtype=master_dtype(ref), device=state_device(ref))
    state[MASTER] = pinned(ref, for_state(ref.param, master))
    link(ref.param, state)
    exact = access.most_exact(values) if isinstance(values, QuantizedTensor) else values
    set_exact_values(Layout.of(weight.shape), access.operand_of(weight), shard_of(state[MASTER]), exact.float())
    access.share_scales(weight)


def adopt(ref: ParamRef, saved: Tensor) -> Tensor | None:
    """A copy of a saved master in the form that the group asks for, if it can be made from the saved one."""
    dtype = master_dtype(ref)
    if dtype == torch.float32 and saved.dtype != dtype:
        # Low bits need their weight, which may not be loaded yet. The next step joins the two.
        dtype = shard_of(saved).dtype if _has_low_bits(compat.local(ref.param)) else None
    if dtype is None:
        return None
    return pinned(ref, for_state(ref.param, converted(shard_of(saved).detach(), dtype, state_device(ref))))


def prepare_master(ref: ParamRef, state: dict[str, Any]) -> None:
    """Create, convert or drop the master to suit the group. A quantized weight without one gets its residual."""
    dtype, weight, master = master_dtype(ref), compat.local(ref.param), shard_of(state.get(MASTER))
    device = state_device(ref)
    if dtype == torch.float32 and ref.group["master_weight_bits"] == 24:
        warn_once("Under FSDP1, lowbit keeps whole FP32 masters, so master_weight_bits=24 saves nothing. Use FSDP2.")
    if dtype is None:
        if isinstance(weight, QuantizedTensor):
            access.start_training(weight, noise_for(ref, 0, "residual"), bool(ref.group.get("capturable")))
        state.pop(MASTER, None)
        return
    if master is None and isinstance(weight, QuantizedTensor):
        if not (access.is_full_width(weight) or access.has_residual(weight)):
            warn_once(
                "lowbit's master weights start from weights that were already rounded. "
                "Call quantize_(..., preserve_init=True) to start them from the original values."
            )
            access.start_residual(weight, noise_for(ref, 0, "residual"))
        state[MASTER] = pinned(
            ref, for_state(ref.param, torch.full(weight.shape, math.nan, dtype=dtype, device=device))
        )
    elif master is None or master.dtype != dtype:
        exact = exact_shard(ref.param, state, device)
        state[MASTER] = pinned(ref, for_state(ref.param, converted(exact, dtype, device)))
    elif master.device != device or not compat.local(state[MASTER]).is_contiguous():
        state[MASTER] = adopt(ref, state[MASTER])
    else:
        state[MASTER] = pinned(ref, state[MASTER])
    if isinstance(weight, QuantizedTensor):
        access.move_into_master(weight, compat.local(state[MASTER]))


def link(param: Tensor, state: dict[str, Any]) -> None:
    """Make a master that was loaded the weight's exact value."""
    weight, master = compat.local(param), compat.local(state.get(MASTER))
    if isinstance(weight, QuantizedTensor) and master is not None and master.dtype == torch.float32:
        access.link_master(weight, master)


def _has_low_bits(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and not isinstance(weight, QuantizedTensor)
