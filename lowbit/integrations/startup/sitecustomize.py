"""`lowbit run` puts this folder on PYTHONPATH, so that each Python process that the script starts runs this file.

It imports nothing heavy, and acts only once the process has imported transformers' Trainer.
"""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
from typing import Any


def _patch_trainer(module: Any) -> None:
    initialise, train = module.Trainer.__init__, module.Trainer.train

    @functools.wraps(initialise)
    def initialise_quantized(self: Any, *args: Any, **kwargs: Any) -> None:
        from lowbit.integrations import launcher

        with launcher.building(self, inspect.signature(initialise).bind(self, *args, **kwargs).arguments):
            initialise(self, *args, **kwargs)

    @functools.wraps(train)
    def train_with_recipe(self: Any, *args: Any, **kwargs: Any) -> Any:
        from lowbit.integrations import launcher

        launcher.apply_to(self, *args, **kwargs)
        return train(self, *args, **kwargs)

    module.Trainer.__init__, module.Trainer.train = initialise_quantized, train_with_recipe


def _patch_trl(module: Any) -> None:
    """TRL would load a model that is given by its name straight onto the device. It cannot load a GGUF file."""
    create: Any = getattr(module, "create_model_from_path", None)

    def create_on_host(model_id: str, *args: Any, **kwargs: Any) -> Any:
        from lowbit.pretrained import gguf, load

        if gguf.is_gguf_name(model_id):
            return load.load_pretrained(model_id, **kwargs | {"device_map": None})
        return create(model_id, *args, **{"device_map": None} | kwargs)

    if create:
        module.create_model_from_path = create_on_host


_PATCHES = {"transformers.trainer": _patch_trainer, "trl.trainer.utils": _patch_trl}


class _Finder:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in _PATCHES:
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
            _PATCHES[name](module)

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
