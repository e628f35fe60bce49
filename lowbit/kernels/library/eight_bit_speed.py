"""Finds out whether 8-bit products pay on the user's device."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from lowbit.kernels.library.both_layouts import round_both
from lowbit.kernels.library.row_rounding import Rounded
from lowbit.notices import warn_once

_LONGEST_SIDE = 4096  # of the matrices that are timed, so that they take little memory
_FEWEST_MULTIPLICATIONS = 1 << 30  # a smaller product is too quick to matter
_settled: set[tuple[object, ...]] = set()


def warn_if_slower(
    product: Callable[..., Tensor],
    format: str,
    left: Tensor,
    right: Tensor,
    dtype: torch.dtype,
) -> None:
    """Times `left @ right.T` with its rounding, once for each order of size, until one turns out slower."""
    (rows, inner), columns, device = left.shape, len(right), left.device
    kind = format, device, dtype
    size = (*kind, min(rows, inner, columns, _LONGEST_SIDE).bit_length())
    if rows * inner * columns < _FEWEST_MULTIPLICATIONS or kind in _settled or size in _settled:
        return
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    _settled.add(size)
    generator = torch.Generator(device).manual_seed(0)
    shapes = [(min(count, _LONGEST_SIDE), min(inner, _LONGEST_SIDE)) for count in (rows, columns)]
    x, y = (torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes)
    rounded = Rounded(*round_both(y, None, None, False, format)[:2])  # three products round three matrices

    def in_8_bits() -> None:
        product(Rounded(*round_both(x, None, None, True, format)[:2]), rounded, dtype)

    with torch.autocast(device.type, enabled=False):
        ratio = _seconds(in_8_bits, device) / _seconds(lambda: x @ y.t(), device)
    if ratio > 1:
        _settled.add(kind)
        warn_once(
            f"lowbit's matmul={format!r} takes {ratio:.1f} times as long as the ordinary product on {device}, for a "
            f"{rows} × {inner} matrix times a {inner} × {columns} one. Leave out such layers with matmul_filter_fn."
        )


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """The least of a few rounds, since the first compiles."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(8 if device.type == "cuda" else 1):  # so that launches overlap, as they do in a model
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
