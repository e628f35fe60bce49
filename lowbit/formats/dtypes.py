"""dtypes by name, since JSON cannot hold them and older restricted unpicklers refuse some."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"Unknown dtype {name!r}. Upgrade PyTorch.")
    return dtype
