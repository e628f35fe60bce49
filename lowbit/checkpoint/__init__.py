"""Saving, loading and export."""

import os
from typing import Any

from torch import nn

from lowbit.checkpoint.run_parts import Optimizers


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    process_group: Any = None,
) -> None:
    """Save a run to a folder, atomically. Call it on every rank.

    Args:
        path: The folder. A checkpoint that is there stays whole until the new one is. Other files are left alone.
        model: The module, wrapped or not.
        optimizer: One optimizer, a list of them, or None.
        extra: Anything else, such as the scheduler's state dict: tensors, arrays, numbers, strings and containers
            of them. Rank 0's is saved.
        process_group: The ranks that hold this model. The default is all.

    Example:
        >>> optimizer = lowbit.optim.AdamW8bit(model.parameters())
        >>> lowbit.save_checkpoint("run", model, optimizer, extra={"step": 0})
    """
    from lowbit.checkpoint.saving import save

    save(path, model, optimizer, extra, process_group)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, *, process_group: Any = None
) -> Any:
    """Load a run into this model's and optimizer's own formats, devices and sharding, and return its `extra`.

    Call it on every rank. If a file is damaged or does not fit, it raises before it has changed anything.

    Args:
        path: A folder that `save_checkpoint` wrote.
        model: A module with the saved one's names and shapes, in any precision.
        optimizer: One optimizer, or a list, of the saved family and groups. None loads only the model.
        process_group: The ranks that hold this model. The default is all.

    Example:
        >>> lowbit.save_checkpoint("run", model, extra={"step": 7})
        >>> lowbit.load_checkpoint("run", model)
        {'step': 7}
    """
    from lowbit.checkpoint.loading import load  # torch.distributed.checkpoint is slow to import

    return load(path, model, optimizer, process_group)
