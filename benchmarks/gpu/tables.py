"""The measurements of `gpu_report`, on a stack of square BF16 or FP32 matrices: 268M parameters, or 0.3M if tiny."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import RMSprop

import lowbit
from benchmarks.common import DEVICE, Factory, fused_adamw, peak_extra_bytes, peers, print_table, seconds, state_bytes
from lowbit.optim import AdamW4bit, AdamW8bit, AdamWFp8


class Recipe(NamedTuple):
    optimizer: Factory
    dtype: torch.dtype = torch.bfloat16
    weights: str | None = None  # with 8-bit gradients


RECIPES = {
    "torch AdamW (fused), FP32": Recipe(fused_adamw, torch.float32),
    "torch AdamW (fused), BF16": Recipe(fused_adamw),
    "AdamW8bit, BF16": Recipe(AdamW8bit),
    "AdamWFp8, BF16": Recipe(AdamWFp8),
    "safest: AdamW4bit, BF16 with 32-bit masters": Recipe(partial(AdamW4bit, master_weight_bits=32)),
    "balanced: AdamW4bit, BF16": Recipe(AdamW4bit),
    "smallest: AdamW4bit, int12 weights, 8-bit gradients": Recipe(AdamW4bit, weights="int12"),
    "The same with FP8 weights": Recipe(AdamW4bit, weights="fp8"),
    "The same with MXFP4 weights": Recipe(AdamW4bit, weights="mxfp4"),
}
OTHER_STEPS = {
    "balanced, offloaded": Recipe(partial(AdamW4bit, offload=True)),
    "RMSprop, recorded": Recipe(lambda *args, **options: lowbit.quantize_optimizer_(RMSprop(*args, **options), "8bit")),
}
DECODED = ("int12", "int8", "fp8", "nf4", "fp4", "int4", "mxfp4", "mxfp8", "nvfp4")


class Stack(nn.Sequential):
    def __init__(self, width: int, recipe: Recipe) -> None:
        super().__init__(*(nn.Linear(width, width, bias=False, device=DEVICE, dtype=recipe.dtype) for _ in range(16)))
        self.inputs = torch.randn(64, width, device=DEVICE, dtype=recipe.dtype)
        self.count = 16 * width**2
        if recipe.weights:
            lowbit.quantize_gradients_(lowbit.quantize_(self, recipe.weights), "8bit")

    def backward(self) -> None:
        hidden = self.inputs
        for layer in self:
            hidden = nn.functional.layer_norm(layer(hidden), hidden.shape[1:])
        (hidden * self.inputs).float().sum().div(hidden.numel()).backward()


def steady_seconds(call: Callable[[], Any]) -> float:
    """Ten calls are queued at a time, as in training, so the host's share counts only if the device has to wait."""
    call()
    return statistics.median(seconds(lambda: [call() for _ in range(10)]) for _ in range(5)) / 10


def copy_bandwidth(width: int) -> float:
    source = torch.ones(16 * width, width, device=DEVICE)
    return 2 * source.nbytes / steady_seconds(partial(torch.empty_like(source).copy_, source))


def stored(tensor: torch.Tensor) -> int:
    return tensor.stored_bytes if isinstance(tensor, lowbit.QuantizedTensor) else tensor.nbytes


def speed(name: str, call: Callable[[], Any], count: int, moved: int, bandwidth: float) -> list[str]:
    taken = steady_seconds(call)
    return [name, f"{taken / count * 1e12:.2f}", f"{moved / count:.1f}", f"{moved / taken / bandwidth:.0%}"]


def step(name: str, recipe: Recipe, width: int, bandwidth: float) -> list[str]:
    model = Stack(width, recipe)
    optimizer = recipe.optimizer(model.parameters(), lr=1e-5)
    model.backward()
    optimizer.step()
    moved = 2 * state_bytes(optimizer) + sum(2 * stored(param) + stored(param.grad) for param in model.parameters())
    return speed(name, optimizer.step, model.count, moved, bandwidth)


def decode(format: str, width: int, bandwidth: float) -> list[str]:
    weight = lowbit.quantize(torch.randn(16 * width, width, device=DEVICE, dtype=torch.bfloat16), format)
    return speed(format, weight.dequantize, weight.numel(), stored(weight) + 2 * weight.numel(), bandwidth)


def peak(name: str, recipe: Recipe, width: int) -> list[str]:
    def iterate(model: Stack, optimizer: torch.optim.Optimizer) -> None:
        for _ in range(2):
            model.backward(), model.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    model = Stack(width, recipe)
    iterate(model, recipe.optimizer(model.parameters(), lr=1e-5))  # so that compiling is not counted
    extra = peak_extra_bytes(lambda: iterate(model, recipe.optimizer(model.parameters(), lr=1e-5)))
    return [name, f"{(extra + sum(map(stored, model.parameters()))) / model.count:.2f}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["step", "decode", "peak", "peers"])
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    width, failures = 128 if arguments.tiny else 4096, []

    def each(row: Callable[..., list[str]], cases: Any, *rest: Any) -> Iterator[list[str]]:
        for case in cases:
            try:
                yield row(*case, width, *rest)
            except Exception as error:
                failures.append(error)
                yield [case[0], f"**FAILED**: {error!r}"[:300]]

    if arguments.table == "peak":
        title = "Two steps of two micro-batches, with clipping"
        print_table(title, ["Recipe", "Peak bytes per parameter"], each(peak, RECIPES.items()))
        return int(bool(failures))
    bandwidth = copy_bandwidth(width)
    if arguments.table == "decode":
        rows = each(decode, [[format] for format in DECODED], bandwidth)
    elif arguments.table == "step":
        rows = each(step, (RECIPES | OTHER_STEPS).items(), bandwidth)
    else:  # torchao compiles for long, so it comes last
        found = sorted(peers().items(), key=lambda item: "torchao" in item[0])[: 1 if arguments.tiny else None]
        rows = each(step, [(f"{name}, BF16", Recipe(factory)) for name, factory in found], bandwidth)
    header = ["Case", "ms per billion parameters", "Bytes moved per parameter", "Share of a copy's bandwidth"]
    print_table(f"A plain copy moves {bandwidth / 1e9:.0f} GB/s", header, rows)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
