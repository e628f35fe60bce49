"""Fine-tunes a published 4-bit checkpoint under FSDP2, and gives the same format back.

No rank ever holds the whole model, and gradients travel in 8 bits. It resumes from the folder, on any number of ranks:

torchrun --nproc-per-node 2 tutorials/sharded.py run --steps 20
torchrun --nproc-per-node 3 tutorials/sharded.py run --steps 40

Without --checkpoint it first makes one, by quantizing SmolLM2-135M to INT4 in compressed-tensors' layout.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from pretrained import tokenized_corpus
from torch.distributed.device_mesh import init_device_mesh

import lowbit


def main(folder: Path, checkpoint: str | None, model_name: str, steps: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device, (world,))
    dtype = torch.bfloat16 if device == "cuda" else torch.float32  # most CPUs are far faster in FP32

    published = checkpoint or str(folder / "published")
    if not checkpoint:
        quantized = lowbit.load_pretrained(model_name, "int4", mesh=mesh, dtype=dtype)
        lowbit.export_pretrained(quantized, published, "compressed-tensors")
        del quantized

    model = lowbit.load_pretrained(published, mesh=mesh, dtype=dtype).train()
    lowbit.quantize_gradients_(model, "8bit", communicate=True)
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), lr=5e-5)

    saved, corpus = folder / "checkpoint", tokenized_corpus(published, context=128, batch_size=1)
    start = lowbit.load_checkpoint(saved, model, optimizer)["step"] if saved.exists() else 0
    held_out = corpus.batch(0).to(device)

    def report(step: int) -> None:
        with torch.no_grad():
            loss = model(held_out, labels=held_out).loss.item()
        if rank == 0:
            print(f"step {step} on {world} ranks: loss {loss:.4f}")

    report(start)
    for step in range(start, steps):
        tokens = corpus.batch(1 + step * world + rank).to(device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    report(max(start, steps))
    lowbit.save_checkpoint(saved, model, optimizer, extra={"step": max(start, steps)})

    exported = lowbit.export_pretrained(model, folder / "tuned")  # the layout that it came in
    if rank == 0:
        print(f"{exported}\nRank 0 holds:\n{lowbit.memory_report(model, optimizer)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the run and its export")
    parser.add_argument("--checkpoint", help="a quantized model's Hugging Face name, or its folder")
    parser.add_argument("--model", dest="model_name", default="HuggingFaceTB/SmolLM2-135M", help="to make one from")
    parser.add_argument("--steps", type=int, default=20)
    main(**vars(parser.parse_args()))
    # gloo's threads live as long as FSDP2 holds their group, and one that frees a tensor while Python shuts down
    # aborts the process. So leave without shutting down.
    sys.stdout.flush()
    os._exit(0)
