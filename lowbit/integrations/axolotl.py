"""axolotl's plug-in. In its config:

plugins: [lowbit.integrations.axolotl.LowbitPlugin]
lowbit_recipe: smallest
"""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from lowbit.integrations.transformers.trainer import apply_when_it_trains
from lowbit.recipes import recipe_named


class LowbitArguments(BaseModel):
    """The key that the plug-in adds to the config."""

    lowbit_recipe: str


class LowbitPlugin(BasePlugin):
    """Applies `lowbit_recipe` to axolotl's trainer, as `lowbit.apply_recipe` does."""

    def get_input_args(self) -> str:
        return f"{__name__}.{LowbitArguments.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        apply_when_it_trains(trainer, recipe_named(cfg.lowbit_recipe))
