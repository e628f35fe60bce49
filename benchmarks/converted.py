"""Stock optimizers after `quantize_optimizer_(..., "8bit")`: time over their stock selves, and working memory."""

from collections.abc import Iterator

import torch

import lowbit
from benchmarks.common import parameters, peak_extra_bytes, print_table, smollm2_shapes, time_ratio


def rows() -> Iterator[list[str]]:
    for cls in (torch.optim.RMSprop, torch.optim.NAdam):
        for layers in (3, 30):
            params = parameters(smollm2_shapes(layers))
            optimizer = lowbit.quantize_optimizer_(cls(params), "8bit")
            ratio = time_ratio(optimizer.step, cls(params).step, rounds=7)
            yield [cls.__name__, str(len(params)), f"{ratio:.2f}×", f"{peak_extra_bytes(optimizer.step) / 1e6:.0f} MB"]


if __name__ == "__main__":
    print_table(
        "SmolLM2-135M's shapes, with 3 and 30 layers", ["Optimizer", "Tensors", "Step time", "Extra memory"], rows()
    )
