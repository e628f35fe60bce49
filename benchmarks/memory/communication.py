"""Gradients that travel in 8 bits: the bytes that each rank writes to its sockets, and the loss of a fine-tune."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowbit
from benchmarks import bf16_products
from benchmarks.common import print_table
from benchmarks.quality import finetune
from benchmarks.ranks import on_ranks

SEEDS = 3


def wrap(model: nn.Module, blocks: nn.ModuleList | nn.Sequential, kind: str) -> nn.Module:
    if kind == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    shape = (2, dist.get_world_size() // 2) if kind == "HSDP" else (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)  # so that backward sends only gradients
    return model


def bytes_per_gradient(kind: str, communicate: bool) -> float:
    def written() -> int:
        return int(Path("/proc/self/io").read_text().split()[3])

    bf16_products.install()
    layers = nn.Sequential(*(nn.Linear(1024, 1024, dtype=torch.bfloat16) for _ in range(8)))
    model = wrap(layers, layers, kind)
    if communicate:
        lowbit.quantize_gradients_(model, "8bit", communicate=True)
    for _ in range(3):  # DDP forms its buckets, and kernels go into their cache
        loss, before = model(torch.randn(1, 1024, dtype=torch.bfloat16)).sum(), written()
        loss.backward()
        dist.barrier()
    return (written() - before) / sum(param.numel() for param in model.parameters())


def traffic() -> Iterator[list[object]]:
    for kind, world, least in (("FSDP2", 2, 1), ("FSDP2", 4, 1.5), ("HSDP", 4, 2), ("DDP", 2, 2), ("DDP", 4, 3)):
        plain, ours = (max(on_ranks(world, bytes_per_gradient, kind, each)) for each in (False, True))
        yield [kind, world, f"{plain:.2f}", f"{least:.2f}", f"{ours:.3f}", f"{ours / least:.3f}×"]


def final_losses(kind: str, communicate: bool) -> list[float]:
    """The task of `finetune`, with every other row on each rank."""
    results, (_, rows) = [], finetune.text()
    for seed in range(SEEDS):
        inner = finetune.build(finetune.RECIPES["int12"], seed)
        model, losses = wrap(inner, inner.model.gpt_neox.layers, kind), []
        if communicate:
            lowbit.quantize_gradients_(model, "8bit", seed=seed, communicate=True)
        optimizer = lowbit.optim.AdamW4bit(model.parameters(), lr=finetune.TRAINER_DEFAULT.rate, seed=seed)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        for row in rows[order[dist.get_rank() :: 2]]:
            (loss := model(row)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        results.append(statistics.mean(losses[-finetune.WINDOW :]))
    return results


def losses() -> Iterator[list[str]]:
    baseline = None
    for kind, communicate in (("DDP", False), ("DDP", True), ("FSDP2", True)):
        own = list(map(statistics.mean, zip(*on_ranks(2, final_losses, kind, communicate))))
        baseline = baseline or own
        gaps = [100 * (each / other - 1) for each, other in zip(own, baseline)]
        gap = f"{statistics.mean(gaps):+.2f}% ± {statistics.stdev(gaps):.2f}%"
        yield [kind, "8 bits" if communicate else "plain", f"{statistics.mean(own):.4f}", gap]


if __name__ == "__main__":
    header = ["Wrapper", "Ranks", "BF16 over gloo", "BF16 at best", "8 bits", "Over BF16 at best"]
    print_table("Bytes that a rank sends for each gradient", header, traffic())
    print_table(
        f"Pythia-14M on two ranks, {SEEDS} paired seeds", ["Wrapper", "Gradients", "Loss", "Over plain"], losses()
    )
