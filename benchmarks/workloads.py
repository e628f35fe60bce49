"""Step time on workloads that are hard in different ways, over fused AdamW on the same shapes in FP32."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.common import DEVICE, fused_adamw, parameters, print_table, seconds, smollm2_shapes, time_ratio
from lowbit.optim import AdamW8bit


def over_fused() -> Iterator[list[str]]:
    cases = {
        "BF16 weights, stochastic rounding": (smollm2_shapes(), torch.bfloat16, AdamW8bit),
        "BF16 weights, 32-bit masters": (smollm2_shapes(), torch.bfloat16, partial(AdamW8bit, master_weight_bits=32)),
    }
    for name, (shapes, dtype, factory) in cases.items():
        ratio = time_ratio(factory(parameters(shapes, dtype)).step, fused_adamw(parameters(shapes)).step, rounds=101)
        yield [name, f"{ratio:.2f}× fused AdamW"]


def over_clean_case() -> Iterator[list[str]]:
    def per_parameter(params: list[nn.Parameter], clean: list[nn.Parameter]) -> str:
        sizes = [sum(param.numel() for param in each) for each in (params, clean)]
        return (
            f"{time_ratio(AdamW8bit(params).step, AdamW8bit(clean).step, 51) * sizes[1] / sizes[0]:.2f}× the clean case"
        )

    clean = parameters([(512, 512, 3, 3)] * 12)
    yield ["Ten times the parameters", per_parameter(parameters([(512, 512, 3, 3)] * 120), clean)]
    yield ["Ragged rows of 333", per_parameter(parameters([(7000, 333)] * 12), clean)]

    strided, tiny = parameters([(512, 512, 3, 3)] * 12), parameters([(512, 512, 3, 3)] * 12)
    for param in strided:
        param.data, param.grad = (
            each.contiguous(memory_format=torch.channels_last) for each in (param.data, param.grad)
        )
    yield ["channels_last", per_parameter(strided, clean)]
    for param in tiny:
        param.grad.mul_(1e-16)
    yield ["Gradients whose squares are subnormal", per_parameter(tiny, clean)]


def over_copy_bandwidth() -> Iterator[list[str]]:
    (param,) = parameters([(65536, 4096 if DEVICE.type == "cuda" else 1024)])
    optimizer, target = AdamW8bit([param]), torch.empty_like(param)
    seconds(optimizer.step)
    ratio = time_ratio(optimizer.step, lambda: target.copy_(param.grad))
    yield ["One large tensor", f"{100 * 16 / 8 / ratio:.0f}% of copy bandwidth"]  # a step moves 16 bytes, a copy 8


if __name__ == "__main__":
    rows = (row for part in (over_fused, over_clean_case, over_copy_bandwidth) for row in part())
    print_table("AdamW8bit", ["Workload", "Step time per parameter"], rows)
