"""Compiles the main Triton kernels for sm_90, which needs no GPU, and counts what an ordinary tile executes."""

import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.common import print_table
from benchmarks.gpu.machine_code import H100_BYTES, MachineCode, read_machine_code
from benchmarks.gpu.stub_driver import SM_90, stub_driver
from lowbit.formats.catalog import (
    RESIDUAL_CODECS,
    WEIGHT_FORMATS,
    gradient_encoding,
    residual_bits_for,
    state_encoding,
    weight_encoding,
)
from lowbit.formats.codec import Encoding
from lowbit.formats.schemes import WeightFormat
from lowbit.ir import Op
from lowbit.kernels.library import conversions
from lowbit.kernels.program import Program, Storage, record
from lowbit.kernels.triton.dialects import Dialect
from lowbit.kernels.triton.jit import compile_kernel, dialects_for, kernel_for, options_for
from lowbit.kernels.triton.ptx import PTX
from lowbit.kernels.triton.tiling import Rows, Variant, tiling_of
from lowbit.optim.adam import AdamRule
from lowbit.optim.step.step_kernel import StepKernel


def adamw(format: str, weight: Storage, grad: Storage, master: torch.dtype | None = None) -> Program:
    state = {"exp_avg": state_encoding(format, True), "exp_avg_sq": state_encoding(format, False)}
    masters = {"master_weight": master} if master else {}
    return record(StepKernel(AdamRule(False, False)), weight=weight, grad=grad, **state, **masters)


def trained(format: str) -> Encoding:
    codec, block_size, _ = WeightFormat(format).storage((256, 256), torch.bfloat16).encoding
    return Encoding(RESIDUAL_CODECS[codec, residual_bits_for(codec)], block_size)


_GRADIENTS = gradient_encoding("8bit")
MAIN_KERNELS = {
    "AdamW8bit, FP32": adamw("8bit", torch.float32, torch.float32),
    "AdamWFp8, FP32": adamw("fp8", torch.float32, torch.float32),
    "AdamW4bit, FP32": adamw("4bit", torch.float32, torch.float32),
    "AdamW8bit, BF16": adamw("8bit", torch.bfloat16, torch.bfloat16),
    "AdamW8bit, BF16 with 32-bit masters": adamw("8bit", torch.bfloat16, torch.bfloat16, torch.int16),
    "AdamW8bit, FP8 weights": adamw("8bit", weight_encoding("fp8"), torch.bfloat16),
    "AdamW4bit, int12 weights, 8-bit gradients": adamw("4bit", weight_encoding("int12"), _GRADIENTS),
    "AdamW4bit, BF16": adamw("4bit", torch.bfloat16, torch.bfloat16),
    "AdamW4bit, BF16 with 32-bit masters": adamw("4bit", torch.bfloat16, torch.bfloat16, torch.int16),
    "AdamW4bit, FP8 weights with residuals, 8-bit gradients": adamw("4bit", trained("fp8"), _GRADIENTS),
    "AdamW4bit, MXFP4 weights with residuals, 8-bit gradients": adamw("4bit", trained("mxfp4"), _GRADIENTS),
    "AdamW8bit, MXFP4 weights with residuals": adamw("8bit", trained("mxfp4"), torch.bfloat16),
    **{
        f"Decoding {name} to BF16": record(conversions._round_to_nearest, target=torch.bfloat16, source=encoding)
        for name, encoding in WEIGHT_FORMATS.items()
    },
}


def compile_program(
    program: Program, target: GPUTarget, rows: Rows = Rows.WHOLE, has_table: bool = True, dialect: Dialect | None = None
) -> Any:
    dialect = dialect or dialects_for(target)[0]
    kernel = kernel_for(program, Variant(rows, has_table), dialect)
    with stub_driver(target):
        return compile_kernel(kernel, options_for(program, Variant(rows, has_table), dialect))


def machine_code_of(name: str, rows: Rows = Rows.WHOLE) -> MachineCode:
    """As it is launched: a step from a table, and a decode alone."""
    compiled = compile_program(MAIN_KERNELS[name], SM_90, rows, has_table=not name.startswith("Decoding"))
    return read_machine_code(compiled, tiling_of(MAIN_KERNELS[name], PTX).per_thread)


def floor_bytes(program: Program) -> float:
    """What the formats make a kernel read and write, for each element."""
    loaded = {node.detail for node in program.general.nodes if node.op is Op.LOAD}
    return sum(field.bits / 8 / field.span for field in [*loaded, *program.stores])


def flashoptim(has_masters: bool) -> tuple[MachineCode, float]:
    """Its own launcher chooses the kernel. It is given one tile for each instance, as lowbit's is."""
    from flashoptim import optimizers

    kernel, compiled, size = optimizers._triton_adam_kernel, [], 1 << 20
    launcher = mock.MagicMock()
    launcher.__getitem__.return_value = lambda *args, **more: compiled.append(kernel.warmup(*args, grid=(1,), **more))
    m, v, errors = (torch.zeros(size, dtype=dtype) for dtype in (torch.int8, torch.uint8, torch.int8))
    scales, weight = torch.zeros(size // 32, dtype=torch.float16), torch.zeros(size, dtype=torch.bfloat16)
    with stub_driver(), mock.patch.object(optimizers, "_triton_adam_kernel", launcher):
        optimizers._fused_adam_step(
            m, scales, v, scales, weight, weight, errors if has_masters else None, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, 2
        )
    return read_machine_code(compiled[0], 1024 // (32 * compiled[0].metadata.num_warps)), 10.25 + 2 * has_masters


def row(name: str, code: MachineCode, floor: float, masked: MachineCode | None = None) -> list[object]:
    unit, milliseconds = code.busiest_unit()
    counts = f"{code.per_element:.1f}", f"{masked.per_element:.1f}" if masked else ""
    times = f"{milliseconds:.1f} ms, {unit}", f"{floor * 1e12 / H100_BYTES:.1f} ms"
    spills = max(code.spilled_bytes, masked.spilled_bytes if masked else 0)
    return [name, code.registers, spills, *counts, f"{floor:.1f}", *times]


def rows() -> Iterator[list[object]]:
    for name, program in MAIN_KERNELS.items():
        yield row(name, machine_code_of(name), floor_bytes(program), machine_code_of(name, Rows.ALIGNED))
    if importlib.util.find_spec("flashoptim"):
        yield row("FlashOptim, BF16", *flashoptim(has_masters=False))
        yield row("FlashOptim, BF16 with 24-bit masters", *flashoptim(has_masters=True))


if __name__ == "__main__":
    header = ["Kernel", "Registers", "Spills", "Instructions", "With part blocks", "Bytes", "Busiest unit", "Memory"]
    print_table(f"sm_90 code from Triton {triton.__version__}; times are an H100's for 1B, on paper", header, rows())
