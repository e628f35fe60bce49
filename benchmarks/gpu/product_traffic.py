"""The bytes that a layer with 8-bit products moves outside those products, and its time on an H100 at best.

The GPU's code is followed, and nothing is computed. A launch counts each tensor that it reads or writes once.
"""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from benchmarks.common import print_table
from benchmarks.gpu.machine_code import H100_BYTES
from lowbit import compat
from lowbit.kernels import backends
from lowbit.kernels.job import Job, buffers_of
from lowbit.kernels.library import both_layouts, eight_bit_product, row_rounding
from lowbit.kernels.library import eight_bit_triton as kernels

H100_BF16_FLOPS = 800e12  # and twice that in 8 bits
TOKENS = 8192


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, lowbit.QuantizedTensor) for each in types):
            return NotImplemented
        if op.namespace == "lowbit":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        is_alias = not op.name().endswith("_") and isinstance(result, Tensor) and args and _share(result, args[0])
        if not (is_alias or "empty" in op.name()):
            read = () if "new_" in op.name() else compat.tensors_in(args)
            self.moved.append(sum(x.nbytes for x in (*read, *compat.tensors_in(result))))
        return result

    def add_job(self, function: Any, job: Job) -> None:
        source, target = job.operands["source"], job.operands["target"]
        written = buffers_of(target) if function is row_rounding.round_to_scales else [target.scales]
        self.moved.append(sum(x.nbytes for x in (*buffers_of(source), *written)))

    def add_launch(self, kernel: Any, grid: Any, *arguments: Any, **options: Any) -> None:
        if kernel is not kernels._multiply:
            self.moved.append(sum(x.nbytes for x in arguments if isinstance(x, Tensor)))


def _share(first: Tensor, second: Any) -> bool:
    return isinstance(second, Tensor) and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def traffic_of(matmul: str, width: int, tokens: int = TOKENS) -> list[int]:
    layer = lowbit.quantize_(nn.Linear(width, width, bias=False, dtype=torch.bfloat16), "int8", matmul=matmul)
    inputs = torch.empty(tokens, width, dtype=torch.bfloat16, requires_grad=True)
    upstream, traffic = torch.empty_like(inputs), Traffic()
    product = eight_bit_product.in_triton if matmul == "int8" else eight_bit_product.in_8_bits
    with (
        mock.patch.object(both_layouts, "backend_for", return_value=backends._load("triton")),
        mock.patch.object(both_layouts, "_checked_rounder", return_value=both_layouts.in_one_pass),
        mock.patch.object(eight_bit_product, "_product_for", return_value=product),
        mock.patch.object(eight_bit_product, "warn_if_slower"),
        mock.patch.object(compat, "fp8_product", lambda a, b, *_: inputs.new_empty(len(a), b.shape[1])),
        mock.patch.object(row_rounding, "run", traffic.add_job),
        mock.patch.object(kernels, "launch", traffic.add_launch),
        traffic,
    ):
        torch.autograd.grad(layer(inputs), [inputs, layer.weight], upstream)
    return traffic.moved


def over_bf16(moved: list[int], width: int, tokens: int = TOKENS) -> float:
    return 0.5 + sum(moved) / H100_BYTES / (6 * tokens * width**2 / H100_BF16_FLOPS)


def rows() -> Iterator[list[object]]:
    for matmul in ("int8", "fp8"):
        for width in (2048, 4096):
            moved = traffic_of(matmul, width)
            yield [matmul, width, len(moved), f"{sum(moved) / 1e9:.2f} GB", f"{over_bf16(moved, width):.2f}×"]


if __name__ == "__main__":
    header = ["matmul", "Width", "Other launches", "Their traffic", "Time over BF16's, at best"]
    print_table(f"A square layer's forward and backward pass on {TOKENS} tokens", header, rows())
