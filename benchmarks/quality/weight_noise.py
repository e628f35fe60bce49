"""How much noise stochastic rounding leaves in weights without masters, beside what training moved them by."""

from collections.abc import Iterator

import torch
from pretrained import LanguageModel
from torch import Tensor, nn

import lowbit
from benchmarks.common import print_table
from benchmarks.quality.finetune import NAME, TRAINER_DEFAULT

STEPS = 2000


def noise_over_update(start: Tensor, format: str, is_stock: bool, residual_bits: int | None) -> str:
    """The FP32 twin starts from the exact weights, and gets the same gradients and the same kind of optimizer.

    In brackets is what `lowbit.diagnose` predicted after a tenth of the steps.
    """
    param = nn.Parameter(
        start.bfloat16() if format == "bf16" else lowbit.quantize(start, format, residual_bits=residual_bits)
    )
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
    for step in range(STEPS):
        if step == STEPS // 10:
            predicted = lowbit.diagnose(nn.ParameterList([param]), optimizers[0], STEPS).findings["0"].noise_to_movement
        grad = (signal + torch.randn(start.shape, generator=generator)).bfloat16()
        for each, optimizer in zip(params, optimizers):
            each.grad = grad.to(each.dtype)
            optimizer.step()
    rounded, exact = (torch.empty(start.shape).copy_(each.detach()) for each in params)
    return f"{(rounded - exact).norm() / (exact - first).norm():.3f} ({predicted:.3f})"


def rows() -> Iterator[list[str]]:
    start = LanguageModel(NAME).model.gpt_neox.layers[3].mlp.dense_h_to_4h.weight.detach()
    usual = [
        (format, None) for format in ("int12", "bf16", "int8", "fp8", "nf4", "fp4", "int4", "mxfp8", "mxfp4", "nvfp4")
    ]
    for format, bits in (*usual, *((format, 0) for format in ("int8", "fp8", "nf4"))):
        label = format + ", no residual" * (bits == 0)
        yield [label, *(noise_over_update(start, format, is_stock, bits) for is_stock in (False, True))]


if __name__ == "__main__":
    print_table(f"Noise over the update after {STEPS} steps", ["Weights", "AdamW4bit", "torch AdamW"], rows())
