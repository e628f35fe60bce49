"""ms-swift's plug-in. Put `import lowbit.integrations.swift` in a file, and pass:

    --external_plugins THAT_FILE --callbacks lowbit_smallest

It is a callback and no `--optimizer`, so that ms-swift's own optimizers and their groups still apply.
"""

import functools
from typing import Any

from swift.callbacks import TrainerCallback, callbacks_map

from lowbit.integrations.transformers.trainer import apply_when_it_trains
from lowbit.recipes import NAMES, Recipe, recipe_named


class _Callback(TrainerCallback):
    def __init__(self, recipe: Recipe, args: Any, trainer: Any) -> None:
        super().__init__(args, trainer)
        apply_when_it_trains(trainer, recipe)


callbacks_map.update({f"lowbit_{name}": functools.partial(_Callback, recipe_named(name)) for name in NAMES})
