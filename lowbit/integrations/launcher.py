"""How `lowbit run` reaches the Trainers of a script. Its choices travel in the environment, to any child process."""

import os
from pathlib import Path
from typing import Any

from lowbit.integrations import apply_recipe

_RECIPE, _MARK = "LOWBIT_RUN_RECIPE", "LOWBIT_RUN_MARK"


def environment(recipe: str, mark: str) -> dict[str, str]:
    """A process that applies the recipe creates the file `mark`."""
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, _RECIPE: recipe, _MARK: mark, "PYTHONPATH": os.pathsep.join(paths)}


def apply_to(trainer: Any) -> None:
    apply_recipe(trainer, os.environ[_RECIPE])
    Path(os.environ[_MARK]).touch()
