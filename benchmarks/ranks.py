"""Runs a function on several CPU ranks over gloo."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def on_ranks(world: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """What each rank returns, which has to fit in JSON."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (world, Path(folder), function, arguments), nprocs=world)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(world)]


def _run_rank(rank: int, world: int, folder: Path, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), world), rank=rank, world_size=world)
    (folder / str(rank)).write_text(json.dumps(function(*arguments)))
    dist.barrier()
    os._exit(0)  # one of gloo's threads may abort the process while Python shuts down
