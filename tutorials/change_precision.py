"""Trains with FP8 weights, continues from the checkpoint in FP32 with stock AdamW, and exports safetensors."""

import argparse
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from corpus import Corpus, standard_library
from gpt import GPT, held_out_loss, warmup_cosine

import lowbit


def train(model: GPT, scheduler: torch.optim.lr_scheduler.LambdaLR, corpus: Corpus, until: int) -> None:
    for step in range(scheduler.last_epoch, until):
        model(corpus.batch(step)).backward()
        scheduler.optimizer.step()
        scheduler.step()
        model.zero_grad()


def main(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    corpus = Corpus.of_bytes(standard_library())

    def report(stage: str, model: GPT) -> None:
        print(f"{stage:32} held-out loss {held_out_loss(model, corpus.held_out()):.4f}")

    model = lowbit.quantize_(GPT(), "fp8", preserve_init=True)
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), lr=3e-3, master_weight_bits=32)
    scheduler = warmup_cosine(optimizer, steps)
    train(model, scheduler, corpus, until=steps // 2)
    lowbit.save_checkpoint(folder / "checkpoint", model, optimizer, extra={"scheduler": scheduler.state_dict()})
    report("Trained in FP8", model)

    model = GPT()
    stock = torch.optim.AdamW(model.parameters())
    scheduler = warmup_cosine(stock, steps)
    scheduler.load_state_dict(lowbit.load_checkpoint(folder / "checkpoint", model, stock)["scheduler"])
    report("Loaded from the masters, in FP32", model)
    train(model, scheduler, corpus, until=steps)
    report("Trained on in FP32", model)

    lowbit.save_safetensors(lowbit.full_precision_state_dict(model, stock), folder / "model.safetensors")
    exported = GPT()
    safetensors.torch.load_model(exported, folder / "model.safetensors")
    report("Read back without lowbit", exported)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), parser.parse_args().steps)
