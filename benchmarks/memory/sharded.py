"""FSDP2 on CPU ranks: the bytes that reach the all-gather, and the optimizer's bytes on each rank."""

from typing import Any

import torch
import torch.distributed as dist
from gpt import GPT
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from benchmarks.common import print_table
from benchmarks.ranks import on_ranks


class CountGatheredBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d" and "allgather" in op.name():
            self.total += args[0].nbytes
        return op(*args, **(kwargs or {}))


def measure() -> dict[str, tuple[int, int]]:
    mesh, results = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for format in ("bf16", "fp8", "nf4"):
        model = GPT(width=512, layers=4)
        if format != "bf16":
            lowbit.quantize_(model, format, lambda *_: True, preserve_init=True)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = lowbit.optim.AdamW8bit(model.parameters(), master_weight_bits=32)
        with CountGatheredBytes() as counter:
            loss = model(torch.randint(256, (1, 9)))
        loss.backward()
        optimizer.step()
        held = lowbit.memory_report(model, optimizer).bytes
        results[format] = counter.total, held["state"] + held["masters"]
    return results


def row(world: int) -> list[object]:
    results = on_ranks(world, measure)[0]
    ratios = [f"{results[format][0] / results['bf16'][0]:.3f}×" if world > 1 else "none" for format in ("fp8", "nf4")]
    return [world, *ratios, f"{results['fp8'][1] / 1e6:.1f} MB"]


if __name__ == "__main__":
    header = ["Ranks", "All-gather over BF16's, FP8", "NF4", "State and masters on rank 0"]
    print_table("A GPT of 13M parameters", header, map(row, (1, 2, 4)))
