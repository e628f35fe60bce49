"""The recipe "auto": the safest one that fits this device, for this trainer's batches."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers.trainer_utils import get_last_checkpoint

from lowbit.integrations import trl
from lowbit.integrations.transformers.checkpoints import CHOSEN_RECIPE
from lowbit.integrations.transformers.lengths import longest_sequence
from lowbit.notices import warn_once
from lowbit.planning.models import plan
from lowbit.recipes import RECIPES, Recipe, recipe_named, trains_adapter

CHOSEN_EARLY = "_lowbit_early_choice"  # on a trainer: the recipe it was built for, and whether that rounded weights


def choose(trainer: Any, resume_from_checkpoint: Any) -> Recipe:
    """A resume keeps the first run's choice."""
    saved = saved_choice(trainer.args, resume_from_checkpoint)
    early, has_rounded = vars(trainer).get(CHOSEN_EARLY, (None, False))
    if saved and has_rounded and saved != early:
        raise ValueError(
            f'This checkpoint was trained under "{saved.name}", and "auto" has already rounded the model for '
            f'"{early.name}". To resume it, run with --recipe {saved.name}.'
        )
    return saved or early or safest_that_fits(trainer, trainer.model, vars(trainer))


def saved_choice(args: Any, resume_from_checkpoint: Any) -> Recipe | None:
    saved = get_last_checkpoint(args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
    path = Path(saved, CHOSEN_RECIPE) if saved else None
    return recipe_named(path.read_text()) if path and path.exists() else None


def safest_that_fits(trainer: Any, model: Any, parts: dict[str, Any]) -> Recipe:
    """It never takes an adapter's recipe for a full fine-tune. `parts` has the Trainer's data, by its own names."""
    args = trainer.args
    found = plan(
        model,
        args.per_device_train_batch_size,
        longest_sequence(args, *map(parts.get, ("train_dataset", "data_collator", "processing_class"))),
        max(args.gradient_accumulation_steps, getattr(args, "steps_per_generation", None) or 1),
        devices=args.world_size if trainer.is_fsdp_enabled else 1,
        activation_checkpointing=bool(getattr(args, "activation_checkpointing", False) or args.gradient_checkpointing),
        trainer=trl.kind_of(trainer),
    )
    found = replace(found, memory=device_memory(args.device))  # given that, `plan` would also search for advice
    if args.world_size > 1 and not trainer.is_fsdp_enabled:  # DDP holds plain gradients, and a copy in its buckets
        held = 2 * found.rows["stock"].gradients
        rows = {name: replace(x, gradients=held, peak=x.peak + held - x.gradients) for name, x in found.rows.items()}
        found = replace(found, rows=rows)
    if args.world_size > 1:  # ranks may differ in their data and their memory, and must all make one choice
        plans = gather_object([found])
        found = max(plans, key=lambda each: each.needed_bytes["smallest"] - each.memory)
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
