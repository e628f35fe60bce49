"""Quantized weights in SmolLM2-135M: their size, the time of forward plus backward, and of a step."""

import copy
from collections.abc import Callable, Iterator

import torch
from pretrained import LanguageModel

import lowbit
from benchmarks.common import DEVICE, fused_adamw, print_table, time_ratio


def rows() -> Iterator[list[str]]:
    plain = LanguageModel("HuggingFaceTB/SmolLM2-135M").to(DEVICE)
    tokens, baseline = torch.randint(49152, (1, 512), device=DEVICE), fused_adamw(plain.parameters(), lr=1e-6)

    def forward_and_backward(model: torch.nn.Module) -> None:
        model.zero_grad()
        model(tokens).backward()

    def ratios(model: torch.nn.Module, other: torch.nn.Module, other_step: Callable[[], object]) -> list[str]:
        passes = time_ratio(lambda: forward_and_backward(model), lambda: forward_and_backward(other), rounds=3)
        step = time_ratio(lowbit.optim.AdamW8bit(model.parameters(), lr=1e-6).step, other_step)
        return [f"{passes:.2f}×", f"{step:.2f}×"]

    def quantized(format: str) -> torch.nn.Module:
        return lowbit.quantize_(copy.deepcopy(plain), format)

    for format in ("int12", "int8", "fp8", "nf4", "fp4"):
        report = lowbit.memory_report(model := quantized(format))
        yield [format, f"{report.bytes['weights'] / report.parameters:.3f}", *ratios(model, plain, baseline.step)]
    int8 = quantized("int8")
    yield [
        "int12, over int8",
        "",
        *ratios(quantized("int12"), int8, lowbit.optim.AdamW8bit(int8.parameters(), 1e-6).step),
    ]


if __name__ == "__main__":
    header = ["Weights", "Bytes per weight", "Forward and backward, 512 tokens", "AdamW8bit step"]
    print_table("SmolLM2-135M, as ratios to FP32", header, rows())
