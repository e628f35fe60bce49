"""Applies a recipe to one Trainer. It has no hook for building its optimizer or saving, so those are wrapped."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.integrations import trl
from lowbit.integrations.transformers import checkpoints
from lowbit.integrations.transformers.callback import LowbitCallback
from lowbit.optim.converted.traits import check_supported
from lowbit.optim.step.base import unwrapped
from lowbit.pretrained.save_pretrained import save_served_from_now_on
from lowbit.recipes import Recipe, log_choices, trains_adapter

_APPLIED = "_lowbit_recipe"  # an attribute of a trainer


def apply(trainer: Any, recipe: Recipe) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Expected a transformers.Trainer, not {type(trainer).__name__}. Pass the trainer itself.")
    if earlier := vars(trainer).get(_APPLIED):
        if earlier != recipe.name:
            raise RuntimeError(f"This trainer has the recipe {earlier!r} already. Apply only one.")
        return
    _check(trainer)
    model: Any = trainer.model
    _set_up_model(model, recipe, getattr(trainer, "ref_model", None))
    recipe = recipe.for_model(model)
    _wrap(trainer, "call_model_init", functools.partial(_new_model, recipe))
    _wrap(trainer, "create_optimizer", functools.partial(_create_optimizer, recipe))
    _wrap(trainer, "save_model", checkpoints.save_model)
    _wrap(trainer, "_load_from_checkpoint", checkpoints.load_checkpoint)
    _wrap(trainer, "_load_best_model", checkpoints.load_best_model)
    trainer.callback_handler.callbacks.insert(0, callback := _RecipeCallback(recipe, trainer))
    _wrap(trainer, "_inner_training_loop", callback.around_loop)
    vars(trainer)[_APPLIED] = recipe.name


def apply_when_it_trains(trainer: Any, recipe: Recipe) -> None:
    """For plug-ins that get a trainer before it is complete."""

    def train(trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        apply(trainer, recipe)
        return original(*args, **kwargs)

    _wrap(trainer, "train", train)


def _check(trainer: Any) -> None:
    optimizer_name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if trl.is_trainer(trainer):
        compat.require_library("trl", "trainers")
    if trainer.is_deepspeed_enabled:
        raise ValueError("DeepSpeed keeps the weights, gradients and state itself, so no recipe can act. Use FSDP2.")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("FSDP1 flattens the parameters, so no recipe can act. Set fsdp_version to 2.")
    if trainer.optimizer is not None:
        for group in unwrapped(trainer.optimizer).param_groups:
            check_supported(type(unwrapped(trainer.optimizer)), group)
    elif optimizer_name.endswith(("lomo", "layerwise")) and trainer.optimizer_cls_and_kwargs is None:
        raise ValueError(f"optim={optimizer_name!r} updates the weights itself, during backward. Choose another.")


def _wrap(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls `wrapper(trainer, original, ...)` in place of this trainer's method."""
    original = getattr(trainer, name)
    setattr(trainer, name, functools.wraps(original)(functools.partial(wrapper, trainer, original)))


def _set_up_model(model: nn.Module, recipe: Recipe, reference: Any = None) -> None:
    """A reference model is rounded as the trained one is, so that the two start out equal."""
    weights = recipe.weights_of(model)
    checkpoints.check(model)
    recipe.quantize_weights(model, weights)
    save_served_from_now_on(model)
    if isinstance(reference, nn.Module) and reference is not model:
        params = {name: x for name, x in reference.named_parameters() if name in weights and type(x) is nn.Parameter}
        recipe.quantize_weights(reference, params)


def _new_model(recipe: Recipe, trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _set_up_model(model := original(*args, **kwargs), recipe)
    return model


def _create_optimizer(recipe: Recipe, trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    original(*args, **kwargs)
    own = unwrapped(trainer.optimizer)
    if (converted := recipe.convert(own)) is not own:
        trainer.optimizer = converted
        if getattr(trainer.lr_scheduler, "optimizer", None) is own:
            trainer.lr_scheduler.optimizer = converted
    return trainer.optimizer


class _RecipeCallback(LowbitCallback):
    """It takes the gradients over from a `LowbitCallback` that the user has added, with that one's mode."""

    def __init__(self, recipe: Recipe, trainer: Any) -> None:
        super().__init__()
        self._recipe, self._handler, self._patches = recipe, trainer.callback_handler, ExitStack()
        self._is_trl = trl.is_trainer(trainer)

    def _set_up_gradients(self, args: TrainingArguments, model: nn.Module, optimizer: Any) -> None:
        others = [each for each in self._handler.callbacks if each is not self]
        # Under an adapter, stepping in backward would save next to nothing.
        mode = "gradients" if trains_adapter(model) or any(map(_reads_gradients, others)) else "auto"
        has_large = any(x.requires_grad and x.numel() >= MIN_QUANTIZED_SIZE for x in model.parameters())
        mode = mode if self._recipe.gradients and has_large else "plain"
        for each in (each for each in others if isinstance(each, LowbitCallback)):
            mode, each.sets_up_gradients = mode if each.mode == "auto" else each.mode, False
            self.communicate = each.communicate
            mode = "gradients" if self.communicate and mode == "plain" else mode
        self.mode = mode
        super()._set_up_gradients(args, model, optimizer)

    def _go_first(self) -> None:
        """It is first from the start."""

    def _may_clip_in_backward(self) -> bool:
        return True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        super().on_train_begin(args, state, control, **parts)
        if self._is_trl and not args.torch_compile:
            self._patches.enter_context(trl.lean_loss())
        if args.should_log:
            log_choices(self._recipe, parts["model"], unwrapped(parts["optimizer"]), self.describe(args))

    def around_loop(self, trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A callback does not hear of an exception, after which another trainer may take the model."""
        try:
            return loop(*args, **kwargs)
        finally:
            self._remove()

    def _remove(self) -> None:
        super()._remove()
        self._patches.close()


def _reads_gradients(callback: Any) -> bool:
    """Between backward and the step, when stepping in backward has left none."""
    owner = next((cls for cls in type(callback).__mro__ if "on_pre_optimizer_step" in vars(cls)), None)
    return owner is not None and not owner.__module__.startswith(("transformers.", "lowbit."))
