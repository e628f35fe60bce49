"""How each piece of optimizer state is held. An encoding of `None` stands for plain FP32."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import FORMAT_VERSION, STATE_FORMATS, check_format, state_encoding
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import check_block_size
from lowbit.kernels.job import Operand
from lowbit.optim.member import shard_like
from lowbit.optim.rule import Group
from lowbit.tensor import QuantizedState, QuantizedTensor

# Smaller tensors, such as biases and norms, hold little memory and stay in FP32.
MIN_QUANTIZED_SIZE = 4096


def storage_options(
    state_format: str,
    state_formats: dict[str, str] | None,
    block_size: int | None,
    master_weight_bits: int | None,
    bf16_stochastic_round: bool,
    seed: int,
) -> Group:
    """What lowbit adds to each parameter group."""
    return {
        "state_format": state_format,
        "state_formats": dict(state_formats or {}),
        "block_size": block_size,
        "master_weight_bits": master_weight_bits,
        "bf16_stochastic_round": bf16_stochastic_round,
        "seed": seed,
        "format_version": FORMAT_VERSION,
    }


OPTION_NAMES = (*storage_options("fp32", None, None, None, True, 0), "granularity")


def check_storage_options(group: Group) -> None:
    for format in (group["state_format"], *group["state_formats"].values()):
        check_format(format, [*STATE_FORMATS, "fp32"])
    if group["block_size"] is not None:
        check_block_size(group["block_size"])
    if group["master_weight_bits"] not in (None, 24, 32):
        raise ValueError(f"master_weight_bits must be 32, 24 or None, not {group['master_weight_bits']!r}.")
    if type(group["seed"]) is not int:
        raise ValueError(f"seed must be an int, not {group['seed']!r}.")


def group_encoding(group: Group, key: str, signed: bool | None) -> Encoding | None:
    """The encoding of this key's large tensors."""
    format = group["state_formats"].get(key, group["state_format"])
    return None if format == "fp32" else state_encoding(format, signed, group["block_size"])


def zeros(encoding: Encoding | None, shape: Sequence[int], device: torch.device) -> Tensor:
    if encoding is None:
        return torch.zeros(shape, dtype=torch.float32, device=device)
    return QuantizedState._zeros(encoding, shape, torch.float32, device)


def is_dense_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def is_held_as(shard: Tensor | None, encoding: Encoding | None, device: torch.device) -> bool:
    if isinstance(shard, QuantizedTensor):
        return shard._packed is not None and shard._packed.encoding == encoding and shard._packed.device == device
    return shard is not None and encoding is None and shard.dtype == torch.float32 and shard.device == device


def operand(value: Tensor) -> Operand:
    """This rank's part of some state, as kernels take it."""
    shard = compat.local(value)
    return getattr(shard, "_packed", shard)


def copy_as(value: Tensor, encoding: Encoding | None, param: Tensor) -> Tensor:
    """A copy on the parameter's device."""
    shard, device = compat.local(value).detach(), compat.local(param).device
    if is_held_as(shard, encoding, shard.device) or (encoding is None and not isinstance(shard, QuantizedTensor)):
        shard = shard.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    else:
        shard = zeros(encoding, shard.shape, device).copy_(shard)
    return shard_like(value, shard)


def copy_of(value: Any, device: torch.device) -> Any:
    """A copy that keeps its dtype."""
    if isinstance(value, Tensor):
        return shard_like(value, compat.local(value).detach().to(device, copy=True))
    return copy.deepcopy(value)
