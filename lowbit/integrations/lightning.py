"""Recipes in Lightning."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden

from lowbit.nn.gradients import GradientQuantizer, quantize_gradients_, quantizes_gradients
from lowbit.pretrained.methods import replaced
from lowbit.recipes import AUTO, log_choices, recipe_named


class LowbitRecipe(Callback):
    """Applies a recipe to the module's weights and gradients, and to the optimizers that it configures.

    Args:
        recipe: As in `lowbit.apply_recipe`, but not "auto".

    Example:
        >>> from lowbit.integrations.lightning import LowbitRecipe
        >>> callbacks = [LowbitRecipe("smallest")]  # for Trainer(callbacks=callbacks)
    """

    def __init__(self, recipe: str) -> None:
        self._recipe = recipe_named(recipe)
        if self._recipe is AUTO:
            raise ValueError(
                '"auto" needs to know the batches, which Lightning does not show. Choose with lowbit.plan.'
            )
        self._gradients: GradientQuantizer | None = None
        self._patches = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if type(trainer.strategy).__name__.startswith(("DeepSpeed", "FSDP")):
            raise ValueError(f"{type(trainer.strategy).__name__} keeps the parameters itself, so no recipe can act.")
        self._patches.close()  # an earlier run may have failed
        if stage != "fit":
            return
        if not any(is_overridden(name, pl_module) for name in ("setup", "configure_model")):
            self._quantize(pl_module)
            return

        def quantize_and_call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._patches.close()
            self._quantize(pl_module)
            return method(*args, **kwargs)

        # Those two may build its layers, and no hook follows them. So this waits for the strategy's next call.
        for name in ("load_model_state_dict", "setup"):
            later = functools.partial(quantize_and_call, getattr(trainer.strategy, name))
            self._patches.enter_context(replaced(trainer.strategy, name, later))

    def _quantize(self, pl_module: Any) -> None:
        self._recipe.check(pl_module)
        self._recipe.quantize_weights(pl_module, self._recipe.weights_of(pl_module))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """The optimizers exist by now, and a checkpoint's state is not in them yet."""
        recipe = self._recipe.for_model(pl_module)
        optimizers = {own: recipe.convert(own) for own in trainer.optimizers}
        trainer.optimizers = list(optimizers.values())
        for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
            scheduler.optimizer = optimizers[scheduler.optimizer]
        gradients = "plain"
        is_alone = trainer.world_size == 1 and getattr(trainer.precision_plugin, "scaler", None) is None
        if is_alone and sum(map(recipe.offload_gradients, trainer.optimizers)):
            gradients = "on the host"
        elif recipe.gradients:
            gradients = "held in 8 bits"
            if not quantizes_gradients(pl_module):
                self._gradients = quantize_gradients_(pl_module, recipe.gradients)
        for optimizer in trainer.optimizers if trainer.is_global_zero else ():
            log_choices(recipe, pl_module, optimizer, gradients)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._gradients:
            self._gradients.remove()
