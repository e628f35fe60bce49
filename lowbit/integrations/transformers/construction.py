"""Quantizes a model and its reference while a Trainer is built, before it moves them to the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lowbit.integrations import references
from lowbit.integrations.transformers import auto
from lowbit.pretrained.methods import replaced
from lowbit.recipes import AUTO, Recipe

_ROUNDED = "_lowbit_rounded_early"  # on a trainer: the trained weights that were quantized, by name


@contextmanager
def quantizing_first(trainer: Any, recipe: Recipe, given: dict[str, Any]) -> Iterator[None]:
    """Around `Trainer.__init__`, whose arguments are `given`. A subclass prepares its reference after that."""
    move = trainer._move_model_to_device

    def quantize(model: nn.Module, own: Recipe) -> bool:
        own.check(model)
        own.quantize_weights(model, weights := own.weights_of(model))
        vars(trainer).setdefault(_ROUNDED, {}).update({name: x for name, x in weights.items() if x.requires_grad})
        return bool(weights)

    def quantize_and_move(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if recipe is AUTO:
            chosen = auto.saved_choice(trainer.args, trainer.args.resume_from_checkpoint)
            chosen = chosen or auto.safest_that_fits(trainer, model, given)
            vars(trainer)[auto.CHOSEN_EARLY] = chosen, quantize(model, chosen)
        else:
            quantize(model, recipe)
        move(model, *args, **kwargs)

    with replaced(trainer, "_move_model_to_device", quantize_and_move):
        yield
    quantize(trainer.model, recipe)  # if the Trainer has left it where it was
    prepare = trainer.accelerator.prepare_model

    def quantize_and_prepare(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if model in references.references_of(trainer):
            references.round_like_policy(trainer, model)
        return prepare(model, *args, **kwargs)

    trainer.accelerator.prepare_model = quantize_and_prepare


def check_still_trained(trainer: Any) -> None:
    """A frozen weight must be saved as it was loaded."""
    if frozen := [name for name, x in vars(trainer).get(_ROUNDED, {}).items() if not x.requires_grad]:
        raise RuntimeError(
            f"{frozen[0]} was frozen after the Trainer was built, when lowbit run had already rounded it. Freeze it "
            "before you build the Trainer."
        )
    vars(trainer).pop(_ROUNDED, None)
