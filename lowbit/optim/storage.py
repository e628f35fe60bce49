"""How each piece of optimizer state is held."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowbit.formats.catalog import STATE_FORMATS, check_format, state_encoding
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import check_block_size
from lowbit.optim.rule import Group
from lowbit.tensor import QuantizedState, QuantizedTensor

# Smaller tensors, such as biases and norms, hold little memory and stay in FP32.
MIN_QUANTIZED_SIZE = 4096

STORAGE_OPTIONS = ("state_format", "block_size", "bf16_stochastic_round", "seed", "format_version")


def check_storage_options(group: Group) -> None:
    check_format(group["state_format"], [*STATE_FORMATS, "fp32"])
    if group["block_size"] is not None:
        check_block_size(group["block_size"])
    if type(group["seed"]) is not int:
        raise ValueError(f"seed must be an int, not {group['seed']!r}.")


def group_encoding(group: Group, signed: bool) -> Encoding | None:
    """The encoding of the group's large tensors. `None` stands for plain FP32, here and below."""
    if group["state_format"] == "fp32":
        return None
    return state_encoding(group["state_format"], signed, group["block_size"])


def zeros(encoding: Encoding | None, shape: Sequence[int], device: torch.device) -> Tensor:
    if encoding is None:
        return torch.zeros(shape, dtype=torch.float32, device=device)
    return QuantizedState._zeros(encoding, shape, torch.float32, device)


def is_held_as(value: Tensor, encoding: Encoding | None, device: torch.device) -> bool:
    if isinstance(value, QuantizedTensor):
        return value._packed is not None and value._packed.encoding == encoding and value.device == device
    return encoding is None and value.dtype == torch.float32 and value.device == device


def copy_as(value: Tensor, encoding: Encoding | None, device: torch.device) -> Tensor:
    value = value.detach()
    is_quantized = isinstance(value, QuantizedTensor)
    if is_held_as(value, encoding, value.device) or (encoding is None and not is_quantized):
        return value.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    return zeros(encoding, value.shape, device).copy_(value)
