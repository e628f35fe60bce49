"""Converts Muon and the schedule-free AdamW from PyPI to 8-bit state, and steps Muon during backward."""

import argparse

import schedulefree
import torch
from corpus import Corpus, standard_library
from gpt import GPT, held_out_loss
from tqdm import trange

import lowbit


def muon(model: GPT) -> list[torch.optim.Optimizer]:
    matrices = {param: None for param in model.blocks.parameters() if param.dim() == 2}
    rest = [param for param in model.parameters() if param not in matrices]
    return [torch.optim.Muon(list(matrices), lr=0.01), torch.optim.AdamW(rest, lr=3e-3)]


def schedule_free(model: GPT) -> list[torch.optim.Optimizer]:
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=3e-3, warmup_steps=20)
    optimizer.train()
    return [optimizer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps, corpus = parser.parse_args().steps, Corpus.of_bytes(standard_library())
    for build in (muon, schedule_free):
        for format in ("fp32", "8bit"):
            torch.manual_seed(0)
            model = GPT()
            optimizers = [lowbit.quantize_optimizer_(optimizer, format) for optimizer in build(model)]
            if build is muon:  # schedule-free counts its calls, so it needs all gradients at once
                for optimizer in optimizers:
                    lowbit.step_in_backward(optimizer, max_norm=1.0)
            for step in trange(steps, leave=False):
                model(corpus.batch(step)).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            if build is schedule_free:
                optimizers[0].eval()
            print(f"\n{build.__name__}, {format}: held-out loss {held_out_loss(model, corpus.held_out()):.4f}")
        print(lowbit.memory_report(model, optimizers[0]))


if __name__ == "__main__":
    main()
