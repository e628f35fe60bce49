"""Time and error of 8-bit products, on int8 weights. A GPU gets larger sizes, and BF16 around the products."""

import argparse
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gpt import GPT
from torch import nn

import lowbit
from benchmarks import bf16_products
from benchmarks.common import DEVICE, all_but_the_head, fused_adamw, print_table, time_ratio

IS_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if IS_GPU else torch.float32
Convert = Callable[[nn.Module], Any]


def contenders() -> dict[str, Convert]:
    def ours(matmul: str | None) -> Convert:
        return lambda model: lowbit.quantize_(model, "int8", **all_but_the_head(matmul, getattr(model, "head", None)))

    found = {"Ordinary": ours(None), "int8": ours("int8"), "fp8": ours("fp8")}
    with contextlib.suppress(ImportError):
        from torchao import quantize_
        from torchao.prototype.quantized_training import int8_mixed_precision_training as config

        found["torchao int8, uncompiled"] = lambda model: quantize_(model, config(module_swap=True), is_inner_linear)
    return found


def is_inner_linear(module: nn.Module, name: str) -> bool:
    return isinstance(module, nn.Linear) and name != "head"


def layer_rows(width: int, tokens: int, rounds: int) -> Iterator[list[str]]:
    plain = nn.Sequential(nn.Linear(width, width, device=DEVICE, dtype=DTYPE))
    nn.init.normal_(plain[0].weight, std=0.02)
    lowbit.dequantize_(lowbit.quantize_(plain, "int8"))  # so that the error is the product's alone
    inputs = torch.randn(tokens, width, device=DEVICE, dtype=DTYPE, requires_grad=True)
    upstream = torch.randn_like(inputs)

    def both_ways(layer: nn.Module) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(layer(inputs), [inputs, *layer.parameters()], upstream)

    for name, convert in contenders().items():
        convert(layer := copy.deepcopy(plain))
        expected = plain(inputs).float()
        error = (layer(inputs) - expected).norm() / expected.norm()
        yield [name, f"{time_ratio(both_ways(layer), both_ways(plain), rounds):.2f}×", f"{error:.2%}"]


def step_rows(width: int, tokens: int, rounds: int) -> Iterator[list[str]]:
    bf16_products.install()  # or BF16 takes minutes on a CPU without instructions for it
    batch = torch.randint(256, (tokens // 128, 129), device=DEVICE)

    def stepper(dtype: torch.dtype, convert: Convert | None = None) -> Callable[[], None]:
        model = GPT(width=width).to(DEVICE, dtype)
        if convert:
            convert(model)
        is_ours = isinstance(model.head.weight, lowbit.QuantizedWeight)
        optimizer = (lowbit.optim.AdamW8bit if is_ours else fused_adamw)(model.parameters(), lr=1e-5)

        def step() -> None:
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    baselines = [stepper(torch.float32), stepper(torch.bfloat16)]
    for name, convert in contenders().items():
        step = stepper(DTYPE, convert)
        yield [name, *(f"{time_ratio(step, baseline, rounds):.2f}×" for baseline in baselines)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    width, tokens = (256, 256) if arguments.tiny else (8192, 16384) if IS_GPU else (2048, 2048)
    title = f"Linear({width}, {width}) on {tokens} tokens, forward and backward, over plain {DTYPE}"
    print_table(title, ["Products", "Time", "Output error"], layer_rows(width, tokens, arguments.rounds))
    title = f"A step of a two-layer GPT of width {width // 2} on {tokens // 2} tokens"
    print_table(title, ["Products", "Over FP32", "Over BF16"], step_rows(width // 2, tokens // 2, arguments.rounds))


if __name__ == "__main__":
    main()
