"""Checkpoints of FP8 weights with FP32 masters and 8-bit state: their size, and the memory to save and load."""

import tempfile
from pathlib import Path

import torch
from gpt import GPT

import lowbit
from benchmarks.common import DEVICE, peak_extra_bytes, print_table


def row(width: int, layers: int) -> list[str]:
    model = lowbit.quantize_(GPT(width=width, layers=layers).to(DEVICE), "fp8", preserve_init=True)
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), master_weight_bits=32)
    model(torch.randint(256, (1, 9), device=DEVICE)).backward()
    optimizer.step()
    optimizer.zero_grad()
    sizes = [param.numel() for param in model.parameters()]
    with tempfile.TemporaryDirectory() as folder:
        calls = [
            lambda: lowbit.save_checkpoint(folder, model, optimizer),
            lambda: lowbit.load_checkpoint(folder, model, optimizer),
        ]
        for call in calls:  # imports and compiles what it needs
            call()
        peaks = [f"{peak_extra_bytes(call) / 1e6:.0f} MB" for call in calls]
        on_disk = sum(file.stat().st_size for file in Path(folder).rglob("*"))
    return [f"{sum(sizes) / 1e6:.0f}M", f"{on_disk / sum(sizes):.2f}", f"{4 * max(sizes) / 1e6:.0f} MB", *peaks]


if __name__ == "__main__":
    header = [
        "Parameters",
        "Bytes per parameter",
        "Largest tensor in FP32",
        "Extra memory to save",
        "Extra memory to load",
    ]
    print_table("Checkpoints", header, (row(*size) for size in [(640, 6), (1024, 24)]))
