"""How much noise stochastic rounding leaves in weights without masters, beside what training moved them by."""

from collections.abc import Iterator

import torch
from pretrained import LanguageModel
from torch import Tensor, nn

import lowbit
from benchmarks.common import print_table
from benchmarks.finetune import NAME, TRAINER_DEFAULT

STEPS = 2000


def noise_over_update(start: Tensor, format: str, is_stock: bool) -> float:
    """The FP32 twin starts from the exact weights, and gets the same gradients and the same kind of optimizer."""
    param = nn.Parameter(start.bfloat16() if format == "bf16" else lowbit.quantize(start, format))
    if format != "bf16":
        lowbit.optim.SGD8bit([param], lr=0).step(lambda: param.sum().backward())  # it starts the residual
    first = torch.empty(start.shape).copy_(param.detach())
    params = [param, nn.Parameter(first.clone())]
    build = torch.optim.AdamW if is_stock else lowbit.optim.AdamW4bit
    optimizers = [build([each], lr=TRAINER_DEFAULT.rate) for each in params]
    for optimizer in optimizers:  # or the state's rounding would differ too
        optimizer.param_groups[0]["seed"] = 0
    if is_stock and format == "bf16":  # it would round to nearest, and lose most updates
        lowbit.quantize_optimizer_(optimizers[0], "fp32")
    generator = torch.Generator().manual_seed(0)
    signal = 0.1 * torch.randn(start.shape, generator=generator)
    for _ in range(STEPS):
        grad = (signal + torch.randn(start.shape, generator=generator)).bfloat16()
        for each, optimizer in zip(params, optimizers):
            each.grad = grad.to(each.dtype)
            optimizer.step()
    rounded, exact = (torch.empty(start.shape).copy_(each.detach()) for each in params)
    return float((rounded - exact).norm() / (exact - first).norm())


def rows() -> Iterator[list[str]]:
    start = LanguageModel(NAME).model.gpt_neox.layers[3].mlp.dense_h_to_4h.weight.detach()
    for format in ("int12", "bf16", "int8", "fp8", "nf4"):
        yield [format, *(f"{noise_over_update(start, format, is_stock):.3f}" for is_stock in (False, True))]


if __name__ == "__main__":
    print_table(f"Noise over the update after {STEPS} steps", ["Weights", "AdamW4bit", "torch AdamW"], rows())
