"""Holds other people's optimizers in 8 bits, and shows what that does to the step's time, the peak and the loss."""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import schedulefree
import torch
from corpus import Corpus, standard_library
from gpt import GPT, held_out_loss
from torch.profiler import profile
from tqdm import trange

import lowbit


def rmsprop(model: GPT, format: str | None) -> torch.optim.Optimizer:
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    return lowbit.quantize_optimizer_(optimizer, format) if format else optimizer


def schedule_free(model: GPT, format: str | None) -> torch.optim.Optimizer:
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=3e-3, warmup_steps=20)
    optimizer.train()
    return lowbit.quantize_optimizer_(optimizer, format) if format else optimizer


def muon(model: GPT, format: str | None) -> torch.optim.Optimizer:
    """This one is built in. It gives vectors to AdamW by itself."""
    inner = dict.fromkeys(model.blocks.parameters())
    groups = [{"params": list(inner)}, {"params": [x for x in model.parameters() if x not in inner], "use_muon": False}]
    return lowbit.optim.Muon8bit(groups, lr=3e-3, adjust_lr_fn="match_rms_adamw", state_format=format or "fp32")


def temporary_bytes(call: Callable[[], object]) -> int:
    with profile(profile_memory=True) as profiler:
        call()
    changes = sorted((x.start_ns(), x.nbytes()) for x in profiler.profiler.kineto_results.events() if x.nbytes())
    return max(accumulate(size for _, size in changes), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps, corpus = parser.parse_args().steps, Corpus.of_bytes(standard_library())
    for build in (rmsprop, schedule_free, muon):
        for format in (None, "8bit"):
            torch.manual_seed(0)
            model, seconds = GPT(), []
            optimizer = build(model, format)
            for step in trange(steps, leave=False):
                optimizer.zero_grad()
                model(corpus.batch(step)).backward()
                start = time.perf_counter()
                optimizer.step()
                seconds.append(time.perf_counter() - start)
            report = lowbit.memory_report(model, optimizer)
            peak = (report.total_bytes + temporary_bytes(optimizer.step)) / report.parameters
            if build is schedule_free:
                optimizer.eval()
            print(
                f"\n{build.__name__}, {format or 'fp32'}: held-out loss {held_out_loss(model, corpus.held_out()):.4f}, "
                f"{1e3 * statistics.median(seconds):.1f} ms and a peak of {peak:.1f} bytes per parameter in a step"
            )
        print(report.methods[0])


if __name__ == "__main__":
    main()
