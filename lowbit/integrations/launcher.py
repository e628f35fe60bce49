"""How `lowbit run` reaches the Trainers of a script. Its choices travel in the environment, to any child process."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from lowbit import compat
from lowbit.recipes import recipe_named

_RECIPE, _MARK = "LOWBIT_RUN_RECIPE", "LOWBIT_RUN_MARK"


def environment(recipe: str, mark: str) -> dict[str, str]:
    """A process that applies the recipe creates the file `mark`."""
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, _RECIPE: recipe, _MARK: mark, "PYTHONPATH": os.pathsep.join(paths)}


def building(trainer: Any, given: dict[str, Any]) -> AbstractContextManager[None]:
    """Around `Trainer.__init__`, with its arguments. One without training data may only evaluate."""
    if given.get("train_dataset") is None:
        return nullcontext()
    compat.require_library("transformers", "trainers")
    from lowbit.integrations.transformers.construction import quantizing_first

    return quantizing_first(trainer, recipe_named(os.environ[_RECIPE]), given)


def apply_to(trainer: Any, resume_from_checkpoint: Any = None, *_: Any, **__: Any) -> None:
    """With the arguments of `train`."""
    from lowbit.integrations.transformers.trainer import apply_at_start

    apply_at_start(trainer, recipe_named(os.environ[_RECIPE]), resume_from_checkpoint)
    Path(os.environ[_MARK]).touch()
