"""Pinned host memory of the size that is asked for. PyTorch's own allocator rounds each buffer up to a power of two."""

import contextlib
import mmap
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

from lowbit.formats.layout import ceil_div
from lowbit.notices import warn_once

_SHARED_ARENA = 1 << 21  # bytes. A buffer of over a sixteenth of this gets an arena of its own
_ALIGNMENT = 256
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


class _Arenas:
    """An arena stays pinned until the last tensor in it is gone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._rest = np.empty(0, np.uint8)  # of the arena that small buffers now share

    def take(self, size: int) -> np.ndarray:
        if size > _SHARED_ARENA // 16:
            return _new_arena(size)
        with self._lock:
            rest = self._rest if len(self._rest) >= size else _new_arena(_SHARED_ARENA)
            self._rest = rest[ceil_div(size, _ALIGNMENT) * _ALIGNMENT :]
        return rest[:size]


_arenas = _Arenas()


def pinned_copy(buffer: Tensor) -> Tensor:
    """It has a storage of its own, so saving it does not save its neighbours."""
    try:
        memory = _arenas.take(buffer.nbytes)
    except torch.cuda.CudaError as error:
        with contextlib.suppress(RuntimeError):  # CUDA keeps the error until a launch reports it
            torch.ones(1, device="cuda")
        warn_once(f"lowbit cannot pin memory itself ({error}). PyTorch does it, and may pin up to twice as much.")
        return buffer.pin_memory()
    return torch.from_numpy(memory).view(buffer.dtype).view(buffer.shape).copy_(buffer)


def _new_arena(size: int) -> np.ndarray:
    """Whole pages, since no page can be pinned twice."""
    length, runtime = ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE, torch.cuda.cudart()
    memory = np.empty(length + mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    address = memory.ctypes.data + start
    torch.cuda.check_error(runtime.cudaHostRegister(address, length, _FOR_ALL_DEVICES))
    weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
    return memory[start : start + size]
