"""`lowbit run` puts this folder on PYTHONPATH, so that each Python process that the script starts runs this file.

It imports nothing heavy, and acts only once the process has imported transformers' Trainer.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from typing import Any

_MODULE = "transformers.trainer"


def _patch(trainer_class: Any) -> None:
    train = trainer_class.train

    @functools.wraps(train)
    def train_with_recipe(self: Any, *args: Any, **kwargs: Any) -> Any:
        from lowbit.integrations import launcher

        launcher.apply_to(self)
        return train(self, *args, **kwargs)

    trainer_class.train = train_with_recipe


class _Finder:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name != _MODULE:
            return None
        position = sys.meta_path.index(self)
        del sys.meta_path[position]
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(position, self)
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            _patch(module.Trainer)

        spec.loader.exec_module = execute_and_patch
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    # The environment may have a file of this name too.
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    _this = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _this)
