"""Makes BF16 training bearable on a CPU without BF16 instructions, where PyTorch's products are twenty times slower.

They are computed in small FP32 tiles, as the instructions would. Every recipe gets the same few megabytes of them.
"""

import functools
from typing import Any

import torch
from torch import Tensor

_TILE = 512


def _add_product(result: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    for row in range(0, len(left), 2 * _TILE):
        rows = slice(row, row + 2 * _TILE)
        for column in range(0, right.shape[1], _TILE):
            target = result[rows, column : column + _TILE]
            total = target.float().mul_(beta) if beta else torch.zeros(target.shape)
            for parts in zip(left[rows].split(_TILE, 1), right[:, column : column + _TILE].split(_TILE)):
                total.addmm_(*(part.float() for part in parts), alpha=alpha)
            target.copy_(total)
    return result


_REPLACEMENTS = {
    "mm": lambda left, right: _add_product(left.new_empty(len(left), right.shape[1]), left, right, beta=0),
    "mm.out": lambda left, right, out: _add_product(out, left, right, beta=0),
    "addmm_": _add_product,
    "addmm.out": lambda bias, left, right, out, **scales: _add_product(out.copy_(bias), left, right, **scales),
}


def _choose(original: Any, replacement: Any, keys: Any, *args: Tensor, **options: Any) -> Tensor:
    is_bf16 = args[0].dtype == torch.bfloat16
    return replacement(*args, **options) if is_bf16 else original.call_boxed(keys, *args, **options)


@functools.cache
def install() -> torch.library.Library | None:
    if torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported():
        return None
    library = torch.library.Library("aten", "IMPL")
    for name, replacement in _REPLACEMENTS.items():
        original = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, functools.partial(_choose, original, replacement), "CPU", with_keyset=True)
    return library
