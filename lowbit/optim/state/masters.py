"""Master weights: the exact values that an optimizer updates, and that the model's weights are rounded from."""

import math
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels.library.conversions import convert
from lowbit.kernels.library.residuals import reconcile_master
from lowbit.kernels.library.through_masters import converted, exact_values, set_exact_values
from lowbit.kernels.packed import Packed
from lowbit.notices import warn_once
from lowbit.optim.params import ParamRef, noise_for
from lowbit.optim.state.placement import pinned, state_device
from lowbit.optim.state.spec import MASTER
from lowbit.tensor import QuantizedTensor, QuantizedWeight, access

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
    if access.master_of(weight) is not None:
        return access.exact_values(weight, device).float().contiguous()
    operand = access.operand_of(weight)
    if master is not None and isinstance(operand, Packed) and weight.numel():
        # The weight was replaced since the last step. The master counts in the blocks where it still rounds to it.
        reconcile_master(operand, exact := master.to(weight.device, copy=True, memory_format=torch.contiguous_format))
        return exact.to(device)
    return exact_values(Layout.of(weight.shape), operand, master, device).view(weight.shape)


def start_from(ref: ParamRef, state: dict[str, Any], values: Tensor) -> None:
    """Make `values` this rank's master, and derive the weight from it."""
    weight = compat.local(ref.param)
    master = torch.zeros(weight.shape, dtype=master_dtype(ref), device=state_device(ref))
    state[MASTER] = pinned(ref, for_state(ref.param, master))
    exact = (access.exact_values(values) if isinstance(values, QuantizedTensor) else values).float()
    if isinstance(weight, QuantizedWeight):
        access.share_master(weight, shard_of(state[MASTER]))
        weight.detach().copy_(values if access.has_same_format(weight, values) else access.in_format_of(weight, exact))
    else:
        set_exact_values(Layout.of(weight.shape), weight, shard_of(state[MASTER]), exact)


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
            access.place_residual(weight, lambda residual: pinned(ref, residual.to(device)))
        state.pop(MASTER, None)
        return
    if isinstance(weight, QuantizedTensor):
        if master is None and access.master_of(weight) is None and not access.has_residual(weight):
            warn_once(
                "lowbit's master weights start from weights that were already rounded. "
                "Call quantize_(..., preserve_init=True) to start them from the original values."
            )
            access.start_residual(weight, noise_for(ref, 0, "residual"))
        _share_with_weight(ref, state)
    elif master is None or master.dtype != dtype:
        exact = exact_shard(ref.param, state, device)
        state[MASTER] = pinned(ref, for_state(ref.param, converted(exact, dtype, device)))
    elif master.device != device or not compat.local(state[MASTER]).is_contiguous():
        state[MASTER] = adopt(ref, state[MASTER])
    else:
        state[MASTER] = pinned(ref, state[MASTER])


def _share_with_weight(ref: ParamRef, state: dict[str, Any]) -> None:
    """A quantized weight owns its master. The optimizer's state names the same memory."""
    weight, master, device = compat.local(ref.param), shard_of(state.get(MASTER)), state_device(ref)
    if master is None or master.device != device or not access.has_as_master(weight, master):
        is_usable = master is not None and master.dtype == torch.float32
        earlier = master if is_usable else torch.tensor(math.nan).expand(weight.shape)  # which rounds to no weight
        master = exact_shard(ref.param, {MASTER: earlier}, device)
        state[MASTER] = for_state(ref.param, master)
        if _has_exact_value(weight):  # its codes and scales may not be those that the master rounds to
            access.share_master(weight, master)
            convert(access.operand_of(weight), master)
    state[MASTER] = pinned(ref, state[MASTER])
    access.share_master(weight, shard_of(state[MASTER]))


def refresh(ref: ParamRef, state: dict[str, Any]) -> None:
    """Before a save. The weight may have been written, moved or replaced since the last step."""
    weight, master = compat.local(ref.param), shard_of(state.get(MASTER))
    if master is None or master.dtype != torch.float32 or weight.is_meta or not access.has_memory(weight):
        return
    if not isinstance(weight, QuantizedTensor) or not access.has_as_master(weight, master):
        compat.copy_across(master, exact_shard(ref.param, state))


def link(param: Tensor, state: dict[str, Any]) -> None:
    """Make a master that was loaded the weight's exact value.

    One from another moment must not replace what the weight knows. It waits for the model's load, or the next step.
    """
    weight, master = compat.local(param), compat.local(state.get(MASTER))
    is_master = isinstance(weight, QuantizedWeight) and master is not None and master.dtype == torch.float32
    if is_master and _has_exact_value(weight) and not _rounds_to(weight, master):
        access.offer_master(weight, master)
    elif is_master:
        access.share_master(weight, master, is_loaded=True)


def _has_exact_value(weight: QuantizedWeight) -> bool:
    return access.has_memory(weight) and (access.has_residual(weight) or access.master_of(weight) is not None)


def _rounds_to(weight: QuantizedWeight, master: Tensor) -> bool:
    served = access.operand_of(access.served_alias(weight, weight.dtype))
    return exact_values(Layout.of(weight.shape), served, master, master.device).equal(master.flatten())


def _has_low_bits(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and not isinstance(weight, QuantizedTensor)
