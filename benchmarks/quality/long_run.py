"""20,000 steps of made-up gradients with spikes and long silences, beside FP32 AdamW."""

from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.common import OURS, fused_adamw, print_table

STEPS, LR, SHAPE = 20_000, 1e-3, (32, 256)


def gradients() -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    signal, sizes = torch.randn(SHAPE, generator=generator), torch.logspace(-2, 0, SHAPE[1])
    for step in range(STEPS):
        grad = (0.3 * signal + torch.randn(SHAPE, generator=generator)) * sizes
        if step % 1000 == 500:  # a spike in one element of a hundred
            grad *= 1 + 100 * (torch.rand(SHAPE, generator=generator) < 0.01)
        if 4000 <= step < 9000:  # whole blocks fall silent, and then single elements
            grad[:8] = 0
        if 11000 <= step < 16000:
            grad[:, ::3] = 0
        yield grad


def rows(beta2: float) -> Iterator[list[object]]:
    factories = {"torch AdamW": fused_adamw} | OURS
    params = {name: nn.Parameter(torch.zeros(SHAPE)) for name in factories}
    optimizers = {name: make([params[name]], LR, (0.9, beta2), weight_decay=0.0) for name, make in factories.items()}
    longest = dict.fromkeys(factories, 0.0)
    for step, grad in enumerate(gradients()):
        if step == STEPS - 2000:
            earlier = {name: param.detach().clone() for name, param in params.items()}
        for name, param in params.items():
            before, param.grad = param.detach().clone(), grad
            optimizers[name].step()
            longest[name] = max(longest[name], (param - before).abs().max().item() / LR)

    def summary(name: str) -> tuple[torch.Tensor, ...]:
        param = params[name]
        return param.detach(), (param - earlier[name]).norm(), optimizers[name].state[param]["exp_avg_sq"].median()

    weights, travel, second_moment = summary("torch AdamW")
    for name in factories:
        own = summary(name)
        figures = (own[0] - weights).norm() / weights.norm(), own[1] / travel, own[2] / second_moment
        yield [name, beta2, *(f"{figure:.3f}" for figure in figures), f"{longest[name]:.1f}"]


if __name__ == "__main__":
    header = ["Optimizer", "β₂", "Drift", "Travel in the last 2,000 steps", "Final second moment", "Longest step / lr"]
    print_table("Long replay; travel and second moment are over FP32's", header, [*rows(0.999), *rows(0.95)])
