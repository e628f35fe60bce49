"""Quantized weights in SmolLM2-135M: their size, the time of forward plus backward, and of a step."""

import copy
from collections.abc import Iterator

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

    for format in ("fp8", "int8", "int12", "nf4", "fp4"):
        model = lowbit.quantize_(copy.deepcopy(plain), format)
        report = lowbit.memory_report(model)
        passes = time_ratio(lambda: forward_and_backward(model), lambda: forward_and_backward(plain), rounds=3)  # noqa: B023
        step = time_ratio(lowbit.optim.AdamW8bit(model.parameters(), lr=1e-6).step, baseline.step)
        yield [format, f"{report.bytes['weights'] / report.parameters:.3f}", f"{passes:.2f}×", f"{step:.2f}×"]


if __name__ == "__main__":
    header = ["Weights", "Bytes per weight", "Forward and backward, 512 tokens", "AdamW8bit step"]
    print_table("SmolLM2-135M, as ratios to FP32", header, rows())
