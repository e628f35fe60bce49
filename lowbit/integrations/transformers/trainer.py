"""Applies a recipe to one Trainer. It has no hook for building its optimizer or saving, so those are wrapped."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from lowbit import compat
from lowbit.integrations import references, trl
from lowbit.integrations.transformers import auto, checkpoints, construction
from lowbit.integrations.transformers.callback import LowbitCallback
from lowbit.optim.converted.traits import check_supported
from lowbit.optim.step.base import unwrapped
from lowbit.optim.step.offloaded_gradients import host_gradients_of
from lowbit.pretrained.methods import replaced
from lowbit.pretrained.save_pretrained import save_served_from_now_on
from lowbit.recipes import AUTO, Recipe, log_choices, trains_adapter

# The methods that run backward, and that could look at its gradients before the step or drop them.
_LOOP = ("_inner_training_loop", "_run_epoch", "training_step", "_get_grad_norm")
_ACCELERATOR = ("backward", "clip_grad_norm_")


def apply(trainer: Any, recipe: Recipe) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Expected a transformers.Trainer, not {type(trainer).__name__}. Pass the trainer itself.")
    if recipe is AUTO:
        apply_when_it_trains(trainer, recipe)
        return
    if earlier := vars(trainer).get(checkpoints.APPLIED):
        if earlier != recipe.name:
            raise RuntimeError(f"This trainer has the recipe {earlier!r} already. Apply only one.")
        return
    _check(trainer)
    is_reloaded = references.take_over_packed(trainer)
    references.take_over_syncing(trainer)
    model: Any = trainer.model
    is_changed = _set_up_model(model, recipe)
    for reference in references.references_of(trainer):
        is_changed = references.round_like_policy(trainer, reference)
    if trl.is_trainer(trainer) and (is_changed or is_reloaded or references.rehash_policy(trainer)):
        references.precompute_again(trainer)
    trl.serve_to_vllm(trainer)
    _wrap(trainer, "call_model_init", functools.partial(_new_model, recipe))
    _wrap(trainer, "create_optimizer", functools.partial(_create_optimizer, recipe))
    _wrap(trainer, "save_model", checkpoints.save_model)
    _wrap(trainer, "_load_from_checkpoint", checkpoints.load_checkpoint)
    _wrap(trainer, "_load_best_model", checkpoints.load_best_model)
    trainer.callback_handler.callbacks.insert(0, callback := _RecipeCallback(recipe, trainer))
    _wrap(trainer, "_inner_training_loop", callback.around_loop)
    vars(trainer)[checkpoints.APPLIED] = recipe.name


def apply_when_it_trains(trainer: Any, recipe: Recipe) -> None:
    """For "auto", and for plug-ins that get a trainer before it is complete."""

    def train(trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        apply_at_start(trainer, recipe, args[0] if args else kwargs.get("resume_from_checkpoint"))
        return original(*args, **kwargs)

    _wrap(trainer, "train", train)


def apply_at_start(trainer: Any, recipe: Recipe, resume_from_checkpoint: Any) -> None:
    construction.check_still_trained(trainer)
    if recipe is not AUTO:
        apply(trainer, recipe)
    elif checkpoints.APPLIED not in vars(trainer):
        apply(trainer, auto.choose(trainer, resume_from_checkpoint))
        vars(trainer)[checkpoints.WAS_CHOSEN] = True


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


def _set_up_model(model: nn.Module, recipe: Recipe) -> bool:
    """Returns whether it has rounded any weight."""
    recipe.check(model)
    weights = recipe.weights_of(model)
    checkpoints.check(model)
    recipe.quantize_weights(model, weights)
    save_served_from_now_on(model)
    return bool(weights)


def _new_model(recipe: Recipe, trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _set_up_model(model := original(*args, **kwargs), recipe)
    return model


def _create_optimizer(recipe: Recipe, trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    original(*args, **kwargs)
    own = unwrapped(trainer.optimizer)
    if (converted := recipe.for_model(trainer.model).convert(own)) is not own:
        trainer.optimizer = converted
        if getattr(trainer.lr_scheduler, "optimizer", None) is own:
            trainer.lr_scheduler.optimizer = converted
    return trainer.optimizer


class _RecipeCallback(LowbitCallback):
    """It takes the gradients over from a `LowbitCallback` that the user has added, with that one's mode."""

    def __init__(self, recipe: Recipe, trainer: Any) -> None:
        super().__init__()
        self._recipe, self._handler, self._patches = recipe, trainer.callback_handler, ExitStack()
        self._outside = ExitStack()
        self._is_trl, self._has_own_loop = trl.is_trainer(trainer), _is_unchanged(trainer, _LOOP)

    def _set_up_gradients(self, args: TrainingArguments, model: nn.Module, optimizer: Any) -> None:
        others = [each for each in self._handler.callbacks if each is not self]
        # Under an adapter, stepping in backward would save next to nothing.
        needs_gradients = not self._has_own_loop or any(map(_reads_gradients, others))
        mode = "gradients" if trains_adapter(model) or needs_gradients else "auto"
        mode = mode if self._recipe.for_model(model).gradients else "plain"
        for each in (each for each in others if isinstance(each, LowbitCallback)):
            mode, each.sets_up_gradients = mode if each.mode == "auto" else each.mode, False
            self.communicate = each.communicate
            mode = "gradients" if self.communicate and mode == "plain" else mode
        self.mode = mode
        super()._set_up_gradients(args, model, optimizer)

    def _hold_gradients(self, model: nn.Module, optimizer: Any) -> None:
        is_needed_here = self._stepping or self._is_sending or getattr(optimizer, "scaler", None)
        if is_needed_here or not self._recipe.offload_gradients(unwrapped(optimizer)):
            super()._hold_gradients(model, optimizer)

    def _go_first(self) -> None:
        """It is first from the start."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        super().on_train_begin(args, state, control, **parts)
        if self._stepping:
            self._outside.enter_context(self._stepping.accumulate())
        if self._is_trl and not args.torch_compile:
            self._patches.enter_context(trl.lean_loss())
        if args.should_log:
            optimizer = unwrapped(parts["optimizer"])
            gradients = self.describe(args) + ", on the host" * bool(host_gradients_of(optimizer))
            log_choices(self._recipe, parts["model"], optimizer, gradients)

    def around_loop(self, trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A callback does not hear of an exception, after which another trainer may take the model."""
        self._has_own_loop &= _is_unchanged(trainer, _LOOP[1:]) and _is_unchanged(trainer.accelerator, _ACCELERATOR)
        try:
            with replaced(trainer, "training_step", functools.partial(self._training_step, trainer.training_step)):
                return loop(*args, **kwargs)
        finally:
            self._remove()

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only this backward pass updates the weights. Any other, such as a callback's, leaves gradients as usual."""
        self._outside.close()
        try:
            return training_step(*args, **kwargs)
        finally:
            if self._stepping:
                self._outside.enter_context(self._stepping.accumulate())

    def _remove(self) -> None:
        super()._remove()
        self._patches.close()
        self._outside.close()


def _is_unchanged(instance: Any, names: Sequence[str]) -> bool:
    """Whether only Hugging Face's libraries define these methods. A script's may drop a batch after backward."""
    methods = [
        vars(owner)[name] for owner in (instance, *type(instance).__mro__) for name in names if name in vars(owner)
    ]
    packages = {getattr(each, "__globals__", {}).get("__name__", "").partition(".")[0] for each in methods}
    return packages <= {"transformers", "trl", "accelerate"}


def _reads_gradients(callback: Any) -> bool:
    """Between backward and the step, when stepping in backward has left none."""
    owner = next((cls for cls in type(callback).__mro__ if "on_pre_optimizer_step" in vars(cls)), None)
    is_own = owner is not None and not owner.__module__.startswith(("transformers.", "lowbit."))
    return is_own or "on_pre_optimizer_step" in vars(callback)
