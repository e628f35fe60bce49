"""A thin adapter for each training tool. Importing this package imports none of those tools."""

from typing import Any

from lowbit import compat
from lowbit.recipes import recipe_named


def apply_recipe(trainer: Any, recipe: str) -> None:
    """Set up the weights, gradients and optimizer of a `Trainer`, or of any class derived from it, and log the choices.

    The trainer still builds its own optimizer and schedule from its arguments, and lowbit converts that optimizer.
    Each save opens without lowbit, in the model's own dtype or in the format that it was published in.

    Args:
        trainer: Before its `train()` is called.
        recipe: "balanced" holds the optimizer's state in 4 bits, and "safest" adds master weights. "smallest" has
            4-bit state, int12 weights and 8-bit gradients. "offload" keeps only what the layers read on the device.
            "qlora" holds the base of the model's own adapter in NF4. "auto" takes the safest that fits, at `train()`.

    Example:
        >>> import transformers
        >>> trainer = transformers.Trainer(model, transformers.TrainingArguments("run", use_cpu=True))
        >>> lowbit.apply_recipe(trainer, "smallest")
        >>> model[0].weight.format
        'int12'
    """
    chosen = recipe_named(recipe)
    compat.require_library("transformers", "trainers")
    from lowbit.integrations.transformers.trainer import apply  # transformers is optional

    apply(trainer, chosen)
