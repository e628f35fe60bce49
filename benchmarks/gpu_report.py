"""Tests and times lowbit on this machine's GPU in under fifteen minutes, and writes one Markdown file as it goes.

It needs no network, and only torch, triton, numba and pytest. Each part runs in a process of its own, so that a crash
or a hang loses only that part.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
_PYTEST = ["pytest", "-v", "-rsf", "--tb=short", "-p", "no:cacheprovider"]
_ON_CODES = ["test/kernels/test_few_rows.py", "test/kernels/test_cross_entropy.py"]


class Part(NamedTuple):
    title: str
    module: list[str]
    seconds: int  # its own share. What earlier parts leave of theirs is added
    is_markdown: bool = False


def parts(is_tiny: bool) -> list[Part]:
    def table(name: str) -> list[str]:
        return ["benchmarks.gpu.tables", name, *["--tiny"] * is_tiny]

    return [
        Part("Installation", ["lowbit", "--require-fused"], 60),
        Part("Kernels, resume and offload", [*_PYTEST, "test/gpu/test_recipes.py"], 100),
        Part("Products and the loss", [*_PYTEST, *_ON_CODES[is_tiny:]], 80),
        Part("CUDA graphs and waits", [*_PYTEST, "test/gpu/test_streams.py"], 45),
        Part("FSDP2 and DDP", [*_PYTEST, "test/gpu/test_sharded.py"], 80),
        Part("Whole models", ["benchmarks.gpu.whole_model", *["--tiny"] * is_tiny], 240, is_markdown=True),
        Part("Step", table("step"), 110, is_markdown=True),
        Part("Decode", table("decode"), 40, is_markdown=True),
        Part("8-bit products", ["benchmarks.speed.products", *["--tiny"] * is_tiny], 55, is_markdown=True),
        Part("Peak memory", table("peak"), 50, is_markdown=True),
        Part("Peers", table("peers"), 45, is_markdown=True),
    ]


def run(part: Part, report: Path, seconds: float) -> bool:
    """The part writes straight into the report, so what it has measured stays if it is stopped."""
    fence, start = "" if part.is_markdown else "```\n", time.monotonic()
    with report.open("a", buffering=1) as file:
        file.write(f"\n## {part.title}\n\n{fence}")
        command = [sys.executable, "-u", "-m", *part.module]
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True)
        try:
            outcome = "Passed" if process.wait(seconds) == 0 else f"**FAILED** with status {process.returncode}"
        except subprocess.TimeoutExpired:
            outcome = "**STOPPED**"
        finally:
            if process.poll() is None:  # with the ranks that it has started
                os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
                process.wait()
        file.write(f"{fence}\n{outcome} after {time.monotonic() - start:.0f} s.\n")
    print(f"{part.title}: {outcome.replace('*', '')}", flush=True)
    return outcome == "Passed"


def write_report(report: Path, chosen: list[Part], patience: float = 1.0) -> bool:
    report.write_text("# lowbit's GPU report\n")
    deadline, passed = time.monotonic(), []
    for part in chosen:
        deadline += part.seconds * patience
        passed.append(run(part, report, deadline - time.monotonic()))
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--tiny", action="store_true", help="use small tensors, as a try on a CPU needs")
    parser.add_argument("--patience", type=float, default=1.0, help="multiply the time limits, for a slow host")
    arguments = parser.parse_args()
    passed = write_report(arguments.output, parts(arguments.tiny), arguments.patience)
    print(f"The report is in {arguments.output}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
