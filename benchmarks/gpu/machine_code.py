"""Reads NVIDIA's machine code for what an ordinary tile executes, and for how long that takes an H100 on paper."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import triton

H100_CLOCKS, H100_BYTES = 132 * 1.755e9, 3.0e12  # a second: those of all multiprocessors, and what a copy moves

# How many threads' instructions each unit of a multiprocessor takes in a clock, and their names. The figures are the
# CUDA programming guide's. Every instruction has to be issued.
_UNITS = {
    "issue": (128, ".*"),
    "integer and logic": (
        64,
        "IADD3|VIADD|LOP3|PLOP3|SHF|LEA|PRMT|SGXT|[IF]SETP|F?SEL|.*MNMX3?|IABS|MOV|I2FP|F2FP|[PR]2[PR]",
    ),
    "integer multiplier": (64, "IMAD"),
    "shuffle": (32, "SHFL|REDUX"),
    "special functions": (16, "MUFU|I2F|F2I|F2F|FRND|POPC|FLO"),
}


class MachineCode(NamedTuple):
    executed: Counter[str]  # by one thread, by each instruction's full name
    registers: int
    spilled_bytes: int
    elements: int  # of one thread

    @property
    def per_element(self) -> float:
        return self.executed.total() / self.elements

    def busiest_unit(self) -> tuple[str, float]:
        """Its name, and the milliseconds that it needs for a billion elements."""
        clocks = {
            unit: sum(n for name, n in self.executed.items() if re.fullmatch(names, name.split(".")[0])) / rate
            for unit, (rate, names) in _UNITS.items()
        }
        unit = max(clocks, key=clocks.__getitem__)
        return unit, clocks[unit] / self.elements * 1e12 / H100_CLOCKS


def read_machine_code(compiled: Any, elements: int) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage, listing = (subprocess.check_output([tool, x, file.name], text=True) for x in ("-res-usage", "-sass"))
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^;]*?)\s*;", listing)
    return MachineCode(Counter(ordinary_path(lines)), registers, stack, elements)


def ordinary_path(lines: list[str]) -> list[str]:
    """The names of the instructions on the shortest way to store a whole tile that calls no slow routine.

    The way after a failed guard stores only a slice in each round, so it has fewer stores and is not chosen.
    """
    names = [re.sub(r"^@\S+ ", "", line).split()[0] for line in lines]
    targets = {number: int(lines[number].split()[-1], 16) // 16 for number, name in enumerate(names) if name == "BRA"}
    best = {len(lines): (0, 0, -1)}  # from each line on: minus the stores, the length, and the next line
    for number, name in reversed(list(enumerate(names))):
        is_conditional = lines[number].startswith("@") or (name == "BRA" and "," in lines[number])
        onward = [number + 1] * (is_conditional or name not in ("BRA", "EXIT"))
        onward += [len(lines)] if name == "EXIT" else [targets[number]] if targets.get(number, 0) > number else []
        ways = [(*best[each][:2], each) for each in onward if each in best]
        if ways and not name.startswith(("CALL", "RET")):
            stores, length, following = min(ways)
            best[number] = stores - name.startswith("STG"), length + 1, following
    path, number = [], 0
    while number < len(lines):
        path.append(names[number])
        number = best[number][2]
    return path
