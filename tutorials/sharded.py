"""FSDP2 with FP8 weights and sharded FP32 masters. It resumes from the folder, on any number of ranks:

torchrun --nproc-per-node 2 tutorials/sharded.py run --steps 50
torchrun --nproc-per-node 3 tutorials/sharded.py run --steps 100
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from corpus import Corpus, standard_library
from gpt import GPT
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowbit


def main(folder: Path, steps: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    mesh = init_device_mesh(device, (world,))

    with torch.device("meta"):  # no rank ever holds the whole model
        model = GPT()
    lowbit.quantize_(model, "fp8", preserve_init=True)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(rank if device == "cpu" else 0)  # DTensor keeps the ranks' streams apart only on GPUs
    model.to_empty(device=device).initialise()
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), lr=2e-3, master_weight_bits=32)

    checkpoint, corpus = folder / "checkpoint", Corpus.of_bytes(standard_library())
    start = lowbit.load_checkpoint(checkpoint, model, optimizer)["step"] if checkpoint.exists() else 0
    for step in range(start, steps):
        loss = model(corpus.batch(step * world + rank).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step in (start, steps - 1) or step % 10 == 0):
            print(f"step {step} on {world} ranks: loss {loss.item():.4f}")
    lowbit.save_checkpoint(checkpoint, model, optimizer, extra={"step": max(start, steps)})

    exported = lowbit.full_precision_state_dict(model, optimizer)
    if rank == 0:
        lowbit.save_safetensors(exported, folder / "model.safetensors")
        print(f"Rank 0 holds:\n{lowbit.memory_report(model, optimizer)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    main(**vars(parser.parse_args()))
    # gloo's threads live as long as FSDP2 holds their group, and one that frees a tensor while Python shuts down
    # aborts the process. So leave without shutting down.
    sys.stdout.flush()
    os._exit(0)
