"""Runs all threads of a grid side by side. A register is an array with each thread's bits."""

import math

import numpy as np

from ptx.instructions import INSTRUCTIONS, dtype_of
from ptx.memory import Fault, SharedMemory

_UNWRITTEN = 0x7FDEADBE7FDEADBE  # as a float, a NaN


class Machine:
    def __init__(self, kernel, grid, threads, arguments, memory):
        self.kernel, self.arguments = kernel, dict(zip(kernel.parameters, arguments))
        self.memories = {"global": memory, "shared": SharedMemory(math.prod(grid))}
        self.thread = np.arange(math.prod(grid) * threads)
        self.block, self.lane = self.thread // threads, self.thread % 32
        special = {
            "%tid.x": self.thread % threads,
            "%laneid": self.lane,
            "%lanemask_eq": 1 << self.lane,
            "%ctaid.x": self.block % grid[0],
            "%ctaid.y": self.block // grid[0],
            "global_smem": 0 * self.thread,
        }
        self._registers = {name: value.astype(np.uint64) for name, value in special.items()}
        self.active = np.ones(len(self.thread), bool)

    @np.errstate(all="ignore")
    def run(self):
        """The threads that are furthest behind go first, so those that a branch has parted meet again after it."""
        instructions, places = self.kernel.instructions, np.zeros_like(self.thread)
        while (place := places.min()) < len(instructions):
            guard, name, modifiers, operands = instructions[place]
            here = places == place
            places += here
            self.active = here & self.read(guard, "pred") if guard else here
            if name == "bra":
                places[self.active] = self.kernel.labels[operands[0]]
            elif name in ("ret", "exit"):
                places[self.active] = len(instructions)
            elif self.active.any():
                INSTRUCTIONS[name](self, modifiers, *operands)

    def read(self, operand, type):
        if operand.startswith("!"):
            return ~self.read(operand[1:], type)
        bits = self._bits(operand)
        if type == "pred":
            return bits & 1 != 0
        return bits.astype(f"u{dtype_of(type).itemsize}").view(dtype_of(type))

    def write(self, register, value):
        """A signed value is extended, as it is when a narrow load fills a wider register."""
        bits = (value.view(f"u{value.itemsize}") if value.dtype.kind == "f" else value).astype(np.uint64)
        self._registers[register] = np.where(self.active, bits, self._registers.get(register, np.uint64(_UNWRITTEN)))

    def addresses(self, operand, space):
        base, _, offset = operand.strip("[ ]").partition("+")
        if space == "global":
            return self.read(base.strip(), "s64") + int(offset or 0)
        own = self.read(base.strip(), "s32") + int(offset or 0)
        if ((own < 0) | (own >= SharedMemory.SIZE))[self.active].any():
            raise Fault("An access is outside shared memory.")
        return own + self.block * SharedMemory.SIZE

    def require_whole_warps(self):
        warps = self.active.reshape(-1, 32)
        if (warps.any(1) != warps.all(1)).any():
            raise Fault("Only some threads of a warp reached an instruction that needs them all.")

    def _bits(self, operand):
        if operand not in self._registers:
            value = _UNWRITTEN
            if not operand.startswith("%"):
                value = int(operand[2:], 16) if operand[:2].lower() == "0f" else int(operand.rstrip("U"), 0)
            self._registers[operand] = np.full(len(self.thread), value % 2**64, np.uint64)
        return self._registers[operand]
