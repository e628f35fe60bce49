"""Each memory reads and writes bytes at one address for each thread, and raises where a GPU would fault."""

import ctypes

import numpy as np


class Fault(AssertionError):
    pass


class _Memory:
    def read(self, addresses, size):
        data, index = self._locate(addresses, size)
        return data[index]

    def write(self, addresses, rows):
        data, index = self._locate(addresses, rows.shape[1])
        data[index] = rows

    def _locate(self, addresses, size):
        if (addresses % size).any():
            raise Fault(f"An access of {size} bytes is misaligned.")
        data, offsets = self._bytes(addresses, size)
        return data, offsets[:, None] + np.arange(size)


class GlobalMemory(_Memory):
    """This process's own memory, as far as tensors were declared in it."""

    def __init__(self):
        self._sizes = {}

    def allow(self, address, size):
        self._sizes[address] = size

    def _bytes(self, addresses, size):
        starts, sizes = np.array(sorted(self._sizes.items())).T
        nearest = np.searchsorted(starts, addresses, "right") - 1
        if (nearest < 0).any() or (addresses + size > np.maximum.accumulate(starts + sizes)[nearest]).any():
            raise Fault("An access is outside every tensor.")
        first, length = int(addresses.min()), int(np.ptp(addresses)) + size
        start = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(first))
        return np.lib.stride_tricks.as_strided(start, (length,), (1,)), addresses - first


class SharedMemory(_Memory):
    """That of all thread blocks, one after the other."""

    SIZE = 1 << 16

    def __init__(self, blocks):
        self._data = np.full(blocks * self.SIZE, 0xA5, np.uint8)

    def _bytes(self, addresses, size):
        return self._data, addresses
