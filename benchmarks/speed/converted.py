"""Optimizers after `quantize_optimizer_(..., "8bit")`: time over `AdamW8bit`'s, and the extra memory of a step."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch

import lowbit
from benchmarks.common import parameters, peak_extra_bytes, print_table, smollm2_shapes, time_ratio


class Unknown(torch.optim.Optimizer):
    """AdaBelief's rule, of which lowbit knows nothing."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {"lr": 1e-3})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            if not state:
                state.update(mean=torch.zeros_like(param), variance=torch.zeros_like(param))
            surprise = param.grad - state["mean"].lerp_(param.grad, 0.1)
            state["variance"].mul_(0.999).addcmul_(surprise, surprise, value=0.001)
            param.addcdiv_(state["mean"], state["variance"].sqrt().add_(1e-8), value=-self.param_groups[0]["lr"])


def prodigy(params: Any) -> torch.optim.Optimizer:
    from prodigyopt import Prodigy

    return Prodigy(params)


CLASSES: dict[str, Callable[..., torch.optim.Optimizer]] = {
    **{name: getattr(torch.optim, name) for name in ("RMSprop", "Adagrad", "NAdam", "RAdam")},
    "An unknown elementwise class": Unknown,
    "Prodigy": prodigy,
}


def rows(names: list[str]) -> Iterator[list[str]]:
    small, params = parameters(smollm2_shapes(3)), parameters(smollm2_shapes())
    baseline = lowbit.optim.AdamW8bit(params)
    for name in names:
        extras = []
        for own in (small, params):
            optimizer = lowbit.quantize_optimizer_(CLASSES[name](own), "8bit")
            for _ in range(7 if name == "RAdam" else 2):  # RAdam takes its usual branch from step 6
                optimizer.step()
            extras.append(f"{peak_extra_bytes(optimizer.step) / 1e6:.0f} MB")
        yield [name, f"{time_ratio(optimizer.step, baseline.step, rounds=2 if name == 'Prodigy' else 7):.2f}×", *extras]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CLASSES, default=list(CLASSES))
    header = ["Optimizer", "Over AdamW8bit", "Extra memory, 3 layers", "30 layers"]
    print_table("SmolLM2-135M's shapes", header, rows(parser.parse_args().only))
