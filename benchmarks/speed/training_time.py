"""The time of `training_memory`'s whole step, on shorter rows, over the same BF16 model with stock AdamW."""

import argparse
import functools

from benchmarks.common import print_table, seconds
from benchmarks.memory.training_memory import LEAN, MODELS, RECIPES, build

BASELINE = "BF16, torch AdamW"
NAMES = [BASELINE, "FP32, torch AdamW", "BF16, AdamW4bit, masters", "BF16, AdamW4bit", LEAN]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="in each of the two micro-batches")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    steps = {name: build(RECIPES[name], **MODELS["SmolLM2-135M"])[1] for name in NAMES}
    for step in steps.values():
        step(8)  # compiles kernels and creates the state
    rounds = [
        {name: seconds(functools.partial(step, arguments.tokens)) for name, step in steps.items()}
        for _ in range(arguments.rounds)
    ]
    ratios = {name: [each[name] / each[BASELINE] for each in rounds] for name in NAMES[1:]}
    rows = ([name, f"{min(found):.2f}× to {max(found):.2f}×"] for name, found in ratios.items())
    print_table(f"SmolLM2-135M's shapes, {arguments.tokens} tokens", ["Recipe", f"Over {BASELINE}"], rows)


if __name__ == "__main__":
    main()
