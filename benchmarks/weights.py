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

    int12 = quantized("int12")
    for format in ("int12", "int8", "fp8", "nf4", "fp4"):
        frozen = bytes_per_weight(model := quantized(format))
        over_fp32 = ratios(model, plain, baseline.step)
        forward_and_backward(int12)
        steps = (lowbit.optim.AdamWFp8(each.parameters(), lr=1e-6).step for each in (model, int12))
        yield [format, frozen, bytes_per_weight(model), *over_fp32, f"{time_ratio(*steps):.2f}×"]


def bytes_per_weight(model: torch.nn.Module) -> str:
    weights = [param for param in model.parameters() if isinstance(param, lowbit.QuantizedWeight)]
    return f"{sum(each.stored_bytes for each in weights) / sum(each.numel() for each in weights):.3f}"


if __name__ == "__main__":
    header = ["Weights", "Bytes, frozen", "Bytes, trained", "Forward and backward, 512 tokens", "AdamW8bit step"]
    print_table("SmolLM2-135M, as ratios to FP32", [*header, "AdamWFp8 step, over int12's"], rows())
