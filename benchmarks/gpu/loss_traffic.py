"""The launches of `linear_cross_entropy` on a GPU, and the bytes that it moves outside its products."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from benchmarks.common import print_table
from lowbit import compat


class Traffic(TorchDispatchMode):
    """Each of lowbit's own operators is one kernel, which reads its arguments and writes its result once."""

    launches = moved = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or "empty" in op.name()):
            self.launches += 1
            read = () if op.overloadpacket.__name__.startswith("new_") else args
            is_product = op.overloadpacket is torch.ops.aten.mm
            self.moved += 0 if is_product else sum(each.nbytes for each in compat.tensors_in((read, result)))
        return result


def loss_traffic(tokens: int = 8192, width: int = 4096, classes: int = 128256) -> tuple[int, float]:
    """Launches, and bytes for each logit."""
    hidden, weight = (torch.empty(rows, width, dtype=torch.bfloat16, device="meta") for rows in (tokens, classes))
    targets = torch.empty(tokens, dtype=torch.long, device="meta")
    with Traffic() as traffic:
        lowbit.linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), targets).backward()
    return traffic.launches, traffic.moved / (tokens * classes)


if __name__ == "__main__":
    launches, moved = loss_traffic()
    title = "8,192 tokens of width 4,096, and 128,256 classes"
    print_table(title, ["Launches", "Bytes for each logit"], [[launches, f"{moved:.1f}"]])
