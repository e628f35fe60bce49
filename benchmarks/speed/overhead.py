"""What the host spends in Python, which decides the speed of small tensors and of a GPU that is kept waiting."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

import lowbit
from benchmarks.common import fused_adamw, parameters, print_table, time_ratio
from lowbit.kernels import cpu
from lowbit.optim import AdamW8bit


def microseconds(call: Callable[[], Any], calls: int = 100) -> float:
    """The median of nine rounds."""
    call()
    rounds = []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        rounds.append((time.perf_counter() - start) / calls * 1e6)
    return sorted(rounds)[4]


def python_per_tensor(has_new_gradients: bool) -> float:
    """The slope between two numbers of tensors, with the kernel's launch left out."""

    def cost(count: int) -> float:
        params = parameters([(32, 128)] * count)
        optimizer, spares = AdamW8bit(params), [param.grad.clone() for param in params]

        def swap_gradients() -> None:
            for number, param in enumerate(params if has_new_gradients else ()):
                param.grad, spares[number] = spares[number], param.grad

        optimizer.step()
        with mock.patch.object(cpu, "run_on_threads", lambda *_: None):  # noqa: PT008  (a Mock would record each call)
            return microseconds(lambda: (swap_gradients(), optimizer.step())) - microseconds(swap_gradients)

    return (cost(500) - cost(100)) / 400


def small_layer_over_plain() -> float:
    inputs = torch.ones(1, 128, requires_grad=True)
    quantized, plain = lowbit.quantize_(nn.Linear(128, 32, bias=False), "fp8"), nn.Linear(128, 32, bias=False)
    return time_ratio(lambda: quantized(inputs).sum().backward(), lambda: plain(inputs).sum().backward(), rounds=1001)


def decode_on_stubbed_triton() -> str:
    code = """
import torch, lowbit
from benchmarks.speed.overhead import microseconds
from benchmarks.gpu.stub_driver import stubbed_triton
weight = lowbit.quantize(torch.ones(32, 128), "fp8")
with stubbed_triton() as driver:
    weight.dequantize()
    driver.uploads = 0
    print(f"{microseconds(weight.dequantize):.0f} µs, {driver.uploads} uploads")
"""
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def rows() -> Iterator[list[str]]:
    lora = [(16, 1024), (1024, 16)] * 200
    ratio = time_ratio(AdamW8bit(parameters(lora)).step, fused_adamw(parameters(lora)).step, rounds=101)
    yield ["AdamW8bit on 400 LoRA tensors, over fused FP32 AdamW", f"{ratio:.2f}×"]
    yield ["Python per tensor in a steady step", f"{python_per_tensor(False):.1f} µs"]
    yield ["The same, when every gradient has a new address", f"{python_per_tensor(True):.1f} µs"]
    yield ["Forward and backward of a quantized Linear(128, 32), over a plain one", f"{small_layer_over_plain():.1f}×"]
    yield ["Decoding one weight through Triton, with the launch stubbed", decode_on_stubbed_triton()]


if __name__ == "__main__":
    print_table("Host overhead", ["Case", "Result"], rows())
