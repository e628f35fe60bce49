"""Compiles the main Triton kernels for sm_90, which needs no GPU, and reads their machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.common import print_table
from benchmarks.stub_driver import SM_90, stub_driver
from lowbit.formats.catalog import state_encoding, weight_encoding
from lowbit.formats.codec import Encoding
from lowbit.kernels.program import Program, Storage, record
from lowbit.kernels.triton.compiler import compile_kernel, kernel_for, options_for
from lowbit.kernels.triton.dialects import Dialect, dialects_for
from lowbit.kernels.triton.source import Variant, tile_size
from lowbit.optim.adam import AdamRule
from lowbit.optim.fused.kernel import StepKernel


def adamw(format: str, weight: Storage, grad: Storage, master: torch.dtype | None = None) -> Program:
    state = {"exp_avg": state_encoding(format, True), "exp_avg_sq": state_encoding(format, False)}
    masters = {"master_weight": master} if master else {}
    return record(StepKernel(AdamRule(False, False)), weight=weight, grad=grad, **state, **masters)


MAIN_KERNELS = {
    "AdamW8bit, FP32": adamw("8bit", torch.float32, torch.float32),
    "AdamWFp8, FP32": adamw("fp8", torch.float32, torch.float32),
    "AdamW4bit, FP32": adamw("4bit", torch.float32, torch.float32),
    "AdamW8bit, BF16": adamw("8bit", torch.bfloat16, torch.bfloat16),
    "AdamW8bit, BF16 with 32-bit masters": adamw("8bit", torch.bfloat16, torch.bfloat16, torch.int16),
    "AdamW8bit, FP8 weights": adamw("8bit", weight_encoding("fp8"), torch.bfloat16),
}


def compile_program(
    program: Program, target: GPUTarget, aligned: bool = True, has_table: bool = True, dialect: Dialect | None = None
) -> Any:
    kernel = kernel_for(program, Variant(aligned, has_table), dialect or dialects_for(target.backend)[0])
    with stub_driver(target):
        return compile_kernel(kernel, options_for(program))


class MachineCode(NamedTuple):
    loads: Counter[int]  # instructions by their width in bits, without those of the table and the scales
    stores: Counter[int]
    registers: int
    spilled_bytes: int
    instructions: int
    elements_per_thread: int


def read_machine_code(program: Program) -> MachineCode:
    compiled = compile_program(program, SM_90)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage, listing = (
            subprocess.check_output([tool, flag, file.name], text=True) for flag in ("-res-usage", "-sass")
        )
    # What follows the last store is the slow path of divisions and roots, and padding.
    main_path = re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^;]*);", listing[: listing.rindex("STG")] + "STG;")

    def widths(operation: str) -> Counter[int]:
        accesses = re.findall(rf"@%p\d+ {operation}\.global(?:\.v(\d))?\.b(\d+)", compiled.asm["ptx"])
        return Counter(int(count or 1) * int(bits) for count, bits in accesses)

    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    per_thread = tile_size(program) // (32 * options_for(program)["num_warps"])
    return MachineCode(widths("ld"), widths("st"), registers, stack, len(main_path), per_thread)


def floor_bytes(program: Program) -> float:
    """What the format makes a step read and write, for each element."""
    sizes = [
        each.codec.bits / 8 + 4 * each.codec.scale_count / each.block_size
        if isinstance(each, Encoding)
        else each.itemsize
        for each in program.storages.values()
    ]
    return sum(size * (1 + (name in program.written_operands)) for size, name in zip(sizes, program.storages))


def row(name: str) -> list[object]:
    program = MAIN_KERNELS[name]
    code = read_machine_code(program)
    shown = [", ".join(f"{count}×{bits}" for bits, count in sorted(each.items(), reverse=True)) for each in code[:2]]
    # All threads of a block name the same scales, and memory serves those once.
    scales = 2 * sum(each.codec.scale_count for each in program.storages.values() if isinstance(each, Encoding))
    bits = sum(width * count for each in code[:2] for width, count in each.items()) - 32 * scales
    per_element = [f"{total / code.elements_per_thread:.1f}" for total in (code.instructions, bits / 8)]
    return [name, *shown, code.registers, code.spilled_bytes, *per_element, f"{floor_bytes(program):.1f}"]


if __name__ == "__main__":
    header = ["Kernel", "Loads (bits)", "Stores (bits)", "Registers", "Spills", "Instructions", "Bytes", "Floor"]
    print_table(
        f"sm_90 code from Triton {triton.__version__}; the last three are per element", header, map(row, MAIN_KERNELS)
    )
