"""Saving, loading and export."""

import os
from typing import Any

from torch import nn

from lowbit.checkpoint.run import Optimizers


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    process_group: Any = None,
) -> None:
    """Save a run to the folder `path`, atomically. Call it on every rank.

    `optimizer` may be a list. `extra` holds anything else, such as the scheduler's state dict, and is rank 0's.
    """
    from lowbit.checkpoint.saving import save  # torch.distributed.checkpoint is slow to import

    save(path, model, optimizer, extra, process_group)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, *, process_group: Any = None
) -> Any:
    """Load a run into this model's and optimizer's own formats, devices and sharding, and return its `extra`.

    Call it on every rank. If a file is damaged or does not fit, it raises before it has changed anything.
    """
    from lowbit.checkpoint.loading import load

    return load(path, model, optimizer, process_group)
