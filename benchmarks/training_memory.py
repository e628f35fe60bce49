"""Memory of full-parameter training of a GPT with 300M parameters, each recipe in a process of its own."""

import subprocess
import sys

import torch
from gpt import GPT

import lowbit
from benchmarks.common import FP32, fused_adamw, print_table, resident_bytes

LEAN = "FP8 weights, AdamW4bit, step_in_backward"


def measure(recipe: str) -> list[str]:
    with torch.device("meta"):
        model = GPT(width=1024, layers=24)
    if recipe == LEAN:
        lowbit.quantize_(model, "fp8")
    model.to_empty(device="cpu").initialise()
    optimizer = (lowbit.optim.AdamW4bit if recipe == LEAN else fused_adamw)(model.parameters())
    if recipe == LEAN:
        lowbit.step_in_backward(optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randint(256, (1, 65))).backward()
        optimizer.step()
    report = lowbit.memory_report(model, optimizer)
    held, peak = report.total_bytes / report.parameters, resident_bytes("VmHWM") / 1e9
    return [recipe, f"{report.parameters / 1e6:.0f}M", f"{held:.2f}", f"{peak:.2f} GB"]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(*measure(sys.argv[1]), sep="\n")
    else:
        runs = (
            subprocess.check_output([sys.executable, "-m", __spec__.name, name], text=True) for name in (FP32, LEAN)
        )
        header = ["Recipe", "Parameters", "Bytes per parameter between steps", "Peak of the process"]
        print_table("Training with 64 tokens a step", header, (run.splitlines() for run in runs))
