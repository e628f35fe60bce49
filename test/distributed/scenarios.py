"""What each rank runs. `test_distributed.py` starts the ranks and reports each scenario as a test."""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed import checkpoints, communication, loading, published, sharding, trainers, wrappers  # noqa: F401
from distributed.common import SCENARIOS, SKIPPED


def main(root, rank, world, *wanted):
    root, rank, world = Path(root), int(rank), int(world)
    torch.set_num_threads(1)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1"
    )  # for accelerate
    store = dist.FileStore(str(root / f"store{world}"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))
    for name, (function, arguments, worlds) in SCENARIOS.items():
        if world not in worlds or (wanted and not any(word in name for word in wanted)):
            continue
        failure = None
        try:
            function(root / str(world) / name, *arguments)
        except pytest.skip.Exception:
            failure = SKIPPED
        except BaseException:
            failure = traceback.format_exc()
        with (root / f"results-{world}-{rank}").open("a") as file:
            print(json.dumps([name, failure]), file=file)
        store.set(f"{name}/{rank}", "")  # a rank that is stuck in a collective times out here, for all to see
        store.wait([f"{name}/{other}" for other in range(world)], timedelta(seconds=150))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
