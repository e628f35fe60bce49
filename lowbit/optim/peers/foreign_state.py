"""Decodes the optimizer state that torchao and bitsandbytes write. Neither needs to be installed."""

from typing import Any

import torch
from torch import Tensor

from lowbit import compat

TORCHAO_CLASSES = {
    "OptimState8bit": "subclass_8bit",
    "OptimState4bit": "subclass_4bit",
    "OptimStateFp8": "subclass_fp8",
}

_BITSANDBYTES_NEST = "__bnb_optimizer_quant_state__"
_BITSANDBYTES_KEYS = {"1": "exp_avg", "2": "exp_avg_sq"}


def is_foreign(state: dict[str, Any]) -> bool:
    return is_from_bitsandbytes(state) or any(map(is_torchao, state.values()))


def is_from_bitsandbytes(state: dict[str, Any]) -> bool:
    return _BITSANDBYTES_NEST in state or "state1" in state


def decode_state(state: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state in FP32, under stock PyTorch's names."""
    state = state | state.get(_BITSANDBYTES_NEST, {})
    if "state1" not in state:
        return {key: decode_torchao(value) if is_torchao(value) else value for key, value in state.items()}
    if "state2" not in state:
        raise ValueError("of bitsandbytes' optimizers, only Adam and AdamW can be loaded")
    return {"step": state.get("step")} | {
        key: _bitsandbytes(state, number) for number, key in _BITSANDBYTES_KEYS.items()
    }


def is_torchao(value: Any) -> bool:
    return type(compat.local(value)).__name__ in TORCHAO_CLASSES


def decode_torchao(value: Tensor) -> Tensor:
    shard = compat.local(value)
    codes = shard.codes.flatten()
    if type(shard).__name__ == "OptimState4bit":
        codes = torch.stack([codes >> 4, codes & 15], dim=1).flatten()
    levels = codes.float() if type(shard).__name__ == "OptimStateFp8" else shard.qmap.float()[codes.int()]
    scales = shard.scale.float().view(-1, 1)
    return compat.shard_like(value, levels.view(len(scales), -1).mul_(scales).view(shard.shape))


def _bitsandbytes(state: dict[str, Any], number: str) -> Tensor:
    codes = state[f"state{number}"]
    if f"absmax{number}" not in state:
        return codes
    scales, count = state[f"absmax{number}"].float(), codes.numel()
    # The block size is not saved. It was 2048 before version 0.44.
    sizes = [size for size in (256, 2048) if -(-count // size) == len(scales)]
    if not sizes:
        raise ValueError(f"'absmax{number}' has {len(scales)} scales for {count} values")
    levels = state[f"qmap{number}"].float()[codes.flatten().int()]
    return levels.mul_(scales.repeat_interleave(sizes[0])[:count]).view(codes.shape)
