"""FSDP2 and DDP over NCCL on every GPU, or over gloo on two CPU ranks. Each rank runs this file as a script."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, assert_same
from torch import nn

import lowbit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from PyTorch 2.6")
def test_sharded_training_resumes_offloads_and_communicates_in_8_bits(tmp_path):
    world = torch.cuda.device_count() or 2
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "test")])}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, __file__, str(tmp_path), str(world)]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(world)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()


def start(communicate=False, **sharding):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = lowbit.quantize_(nn.Sequential(nn.Linear(256, 129), nn.Tanh(), nn.Linear(129, 256)).to(DEVICE), "int12")
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **sharding)
    lowbit.quantize_gradients_(model, "8bit", communicate=communicate)
    return model, lowbit.optim.AdamW8bit(model.parameters())


def check_8_bit_communication(losses):
    if torch.__version__ >= "2.9":
        assert advance(*start(communicate=True), 3) == pytest.approx(losses, rel=0.01)
    runs = []
    for communicate in (True, False):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 129), nn.Linear(129, 256)).to(DEVICE))
        lowbit.quantize_gradients_(model, communicate=True) if communicate else None
        runs.append(advance(model, lowbit.optim.AdamW8bit(model.parameters()), 3))
        replicas = [torch.empty_like(model.module[0].weight) for _ in range(dist.get_world_size())]
        dist.all_gather(replicas, model.module[0].weight.detach())
        assert_same(replicas, replicas[:1] * len(replicas))
    assert runs[0] == pytest.approx(runs[1], rel=0.01)


def advance(model, optimizer, steps):
    inputs, losses = torch.randn(4, 256, generator=torch.Generator().manual_seed(dist.get_rank())).to(DEVICE), []
    for _ in range(steps):
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def run_rank(folder, world, rank):
    from torch.distributed.fsdp import CPUOffloadPolicy

    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend, store = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo", dist.FileStore(str(folder / "store"), world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))
    saved, resumed = start(), start()
    losses = advance(*saved, 3)
    assert losses[-1] < losses[0]
    assert advance(*start(offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda")), 3) == losses
    check_8_bit_communication(losses)
    lowbit.save_checkpoint(folder / "run", *saved)
    lowbit.load_checkpoint(folder / "run", *resumed)
    assert advance(*resumed, 3) == advance(*saved, 3)
    assert_same(lowbit.full_precision_state_dict(*resumed), lowbit.full_precision_state_dict(*saved))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    os._exit(0)  # a thread of gloo's that still frees a tensor while Python shuts down would abort the process
