"""The recipe "auto": the safest one that fits this device, for this trainer's batches."""

import itertools
import logging
import os
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import get_last_checkpoint

from lowbit.integrations import trl
from lowbit.integrations.transformers.checkpoints import CHOSEN_RECIPE
from lowbit.notices import warn_once
from lowbit.planning.models import plan
from lowbit.recipes import RECIPES, Recipe, recipe_named, trains_adapter

CHOSEN_EARLY = (
    "_lowbit_early_choice"  # on a trainer: the recipe for which it was built, and whether that rounded weights
)
_SAMPLED_ROWS = 10_000


def choose(trainer: Any, resume_from_checkpoint: Any) -> Recipe:
    """A resume keeps the first run's choice."""
    saved = saved_choice(trainer.args, resume_from_checkpoint)
    early, has_rounded = vars(trainer).get(CHOSEN_EARLY, (None, False))
    if saved and has_rounded and saved != early:
        raise ValueError(
            f'This checkpoint was trained under "{saved.name}", and "auto" has already rounded the model for '
            f'"{early.name}". To resume it, run with --recipe {saved.name}.'
        )
    return saved or early or safest_that_fits(trainer, trainer.model, trainer.train_dataset)


def saved_choice(args: Any, resume_from_checkpoint: Any) -> Recipe | None:
    saved = get_last_checkpoint(args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
    path = Path(saved, CHOSEN_RECIPE) if saved else None
    return recipe_named(path.read_text()) if path and path.exists() else None


def safest_that_fits(trainer: Any, model: Any, data: Any) -> Recipe:
    """It never takes an adapter's recipe for a full fine-tune."""
    args = trainer.args
    found = plan(
        model,
        args.per_device_train_batch_size,
        _longest_sequence(model, data, args),
        args.gradient_accumulation_steps,
        device_memory(args.device),
        args.world_size if trainer.is_fsdp_enabled else 1,
        activation_checkpointing=bool(getattr(args, "activation_checkpointing", False) or args.gradient_checkpointing),
        trainer=trl.kind_of(trainer),
    )
    names = [name for name, recipe in RECIPES.items() if trains_adapter(model) or not recipe.needs_adapter]
    if (name := next((name for name in names if found.fits[name]), None)) is None:
        name = "smallest" if found.fits["smallest"] is None else min(names, key=found.peak_bytes.__getitem__)
        warn_once(f'lowbit cannot confirm that any recipe fits this device, and takes "{name}".\n{found}')
    elif args.should_log:
        logging.getLogger("lowbit").warning(f'"auto" chose "{name}", the safest recipe that fits.\n{found.table()}')
    return RECIPES[name]


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _longest_sequence(model: Any, data: Any, args: Any) -> int:
    """Of the first rows, where those are tokens already. Otherwise the trainer's limit, or the model's."""
    rows = itertools.islice(data, _SAMPLED_ROWS) if hasattr(data, "__len__") else ()
    lengths = [len(row["input_ids"]) for row in rows if hasattr(row, "keys") and "input_ids" in row]
    config = getattr(model, "config", None)
    limit = getattr(args, "max_length", None) or 2 * (getattr(args, "max_completion_length", None) or 0)
    if lengths and (len(data) <= _SAMPLED_ROWS or not limit):
        return max(lengths)
    return limit or min(getattr(config, "max_position_embeddings", 2048), 2048)
