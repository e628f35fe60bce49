"""The CPU step over five separate processes, and its cycles per element, which do not depend on the memory."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

import numba
import torch

from benchmarks.common import OURS, fused_adamw, parameters, print_table, smollm2_shapes, time_ratio

AVX2 = {"NUMBA_CPU_NAME": "znver3", "NUMBA_CPU_FEATURES": "", "ATEN_CPU_CAPABILITY": "avx2"}


@numba.njit
def _four_cycles_each(rounds: int, x: int) -> int:
    for _ in range(rounds):
        x = x * x + 1  # on x86, the product takes three cycles and the sum one, and each waits for the other
    return x


def one_run() -> dict[str, tuple[float, float]]:
    params = parameters(smollm2_shapes())
    baseline = fused_adamw(params)
    ratios = [time_ratio(factory(params).step, baseline.step, rounds=21) for factory in OURS.values()]
    torch.set_num_threads(1)
    cached, rounds = parameters([(512, 1536)]), 1 << 19
    steps = [factory(cached).step for factory in OURS.values()]
    clocks = [time_ratio(step, lambda: _four_cycles_each(rounds, 3), rounds=101) for step in steps]
    return {name: (ratio, 4 * rounds * each / cached[0].numel()) for name, ratio, each in zip(OURS, ratios, clocks)}


def rows() -> Iterator[list[str]]:
    widest = torch.backends.cpu.get_cpu_capability()
    for label, limits in {widest: {}, **({"AVX2": AVX2} if widest == "AVX512" else {})}.items():
        command = [sys.executable, "-m", __spec__.name, "--one-run"]
        runs = [json.loads(subprocess.check_output(command, env=os.environ | limits)) for _ in range(5)]
        for name in OURS:
            ratios, cycles = zip(*(run[name] for run in runs))
            yield [name, label, f"{min(ratios):.2f}× to {max(ratios):.2f}×", f"{statistics.median(cycles):.1f}"]


if __name__ == "__main__":
    if "--one-run" in sys.argv:
        print(json.dumps(one_run()))
    else:
        header = ["Optimizer", "Instructions", "Over fused FP32 AdamW", "Cycles per element"]
        print_table("SmolLM2-135M's shapes, five runs", header, rows())
