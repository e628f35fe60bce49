"""Makes the Trainer and accelerate resume quantized weights exactly, without a recipe too.

They have no hook that a model could set, so their methods are wrapped. Any other model saves and loads as before.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from lowbit import compat
from lowbit.checkpoint.run_parts import Run
from lowbit.notices import warn_once
from lowbit.pretrained import exact_weights, kept_scales
from lowbit.pretrained.save_pretrained import is_packed, is_sharded
from lowbit.tensor import QuantizedWeight, pickling


@functools.cache
def wrap_libraries() -> None:
    """For the first quantized weight. Importing lowbit alone changes neither library."""
    compat.when_imported("transformers.trainer", _wrap_trainer)
    compat.when_imported("accelerate.accelerator", _wrap_accelerator)


def _wrap_trainer(module: ModuleType) -> None:
    _wrap(module.Trainer, "save_model", _save_model)
    _wrap(module.Trainer, "_load_from_checkpoint", _load_from_checkpoint)
    _wrap(module.Trainer, "_load_best_model", _load_best_model)


def _wrap_accelerator(module: ModuleType) -> None:
    _wrap(module.Accelerator, "save_state", _save_state)
    _wrap(module.Accelerator, "load_state", _load_state)


def _wrap(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets a function that makes the original call, and then that call's arguments."""
    if (original := getattr(cls, name, None)) is None:
        warn_once(
            f"lowbit expects {cls.__name__}.{name}, which this release lacks. To resume weights in a published format "
            "exactly, use lowbit.save_checkpoint."
        )
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(original, *args, **kwargs), *args, **kwargs)

    setattr(cls, name, method)


def _quantized_weights(model: nn.Module) -> list[QuantizedWeight]:
    return [x for x in map(compat.local, model.parameters()) if isinstance(x, QuantizedWeight)]


def _save_model(
    save: Any, trainer: Any, output_dir: str | None = None, _internal_call: bool = False, *_: Any, **__: Any
) -> Any:
    result, writes = save(), trainer.args.should_save
    is_checkpoint = _internal_call and exact_weights.APPLIED not in vars(trainer)
    if not is_checkpoint or output_dir is None or not _quantized_weights(trainer.model):
        return result
    model, root = Run(trainer.model, None).model, Path(output_dir)
    if writes:
        exact_weights.discard(root)
    if is_sharded(model):
        trained = (compat.local(param) for param in model.parameters() if param.requires_grad)
        if exact_weights.has_full_state_dicts(trainer) and any(map(kept_scales.keeps_scales, trained)):
            exact_weights.save(model, root, writes)
    elif writes and exact_weights.is_renamed(model, root):
        exact_weights.save(model, root, writes)
    elif writes and not is_packed(model):
        kept_scales.save(model, root)
    return result


def _load_from_checkpoint(load: Any, trainer: Any, resume_from_checkpoint: str, *_: Any, **__: Any) -> Any:
    if not _quantized_weights(trainer.model):
        return load()
    with kept_scales.loading(trainer.model, root := Path(resume_from_checkpoint)):
        result = load()
    if exact_weights.APPLIED not in vars(trainer) and exact_weights.are_current(root):
        exact_weights.load(Run(trainer.model, None).model, root, strict=False)  # the Trainer has reported the keys
    return result


def _load_best_model(load: Any, trainer: Any, *_: Any, **__: Any) -> Any:
    return _load_from_checkpoint(load, trainer, trainer.state.best_model_checkpoint)


def _save_state(save: Any, accelerator: Any, *_: Any, **__: Any) -> Any:
    root, is_for_each_node = save(), accelerator.project_configuration.save_on_each_node
    if accelerator.is_local_main_process if is_for_each_node else accelerator.is_main_process:
        for index, model in enumerate(accelerator._models):
            if any(map(kept_scales.is_needed, model.parameters())):
                kept_scales.save(model, Path(root), index)
    return root


def _load_state(load: Any, accelerator: Any, *_: Any, **__: Any) -> Any:
    def before_loading(_: Any, root: str) -> None:
        for index, model in enumerate(accelerator._models):
            stack.enter_context(kept_scales.loading(model, Path(root), index))

    with ExitStack() as stack, accelerator.register_load_state_pre_hook(before_loading) as hook:
        accelerator._load_model_state_pre_hook.move_to_end(hook.id, last=False)  # a script's hook may load the model
        return load()


pickling.WEIGHT_HOOKS.append(wrap_libraries)
