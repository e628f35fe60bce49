"""Step time, state size and working memory on SmolLM2-135M's tensor shapes, beside the peers."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.common import (
    FP32,
    OURS,
    Factory,
    fused_adamw,
    parameters,
    peak_extra_bytes,
    peers,
    print_table,
    seconds,
    smollm2_shapes,
    state_bytes,
    time_ratio,
)


def first_steps(name: str) -> list[str]:
    """In a new process with empty caches, and then in another that finds them filled."""
    command = [sys.executable, "-m", __spec__.name, "--first-step-of", name]
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], cache)
        runs = [
            subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, check=True)
            for _ in range(2)
        ]
    return [run.stdout.splitlines()[-1] for run in runs]


def rows(contenders: dict[str, Factory]) -> Iterator[list[str]]:
    params = parameters(smollm2_shapes())
    baseline = fused_adamw(params)
    for name, factory in contenders.items():
        optimizer = factory(params)
        ratio = time_ratio(optimizer.step, baseline.step, rounds=101 if name in (FP32, *OURS) else 3)
        size = state_bytes(optimizer) / sum(param.numel() for param in params)
        extra = peak_extra_bytes(optimizer.step) / 1e6
        yield [name, f"{ratio:.2f}×", f"{size:.3f}", f"{extra:.1f} MB", *first_steps(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--first-step-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    contenders = {FP32: fused_adamw} | OURS
    if name := arguments.first_step_of:
        optimizer = (contenders.get(name) or peers()[name])(parameters(smollm2_shapes()))
        print(f"{seconds(optimizer.step):.1f} s")
        return
    header = ["Optimizer", "Step time", "State bytes per parameter", "Extra memory", "First step", "First step, cached"]
    print_table("SmolLM2-135M, FP32 parameters", header, rows(contenders | ({} if arguments.no_peers else peers())))


if __name__ == "__main__":
    main()
