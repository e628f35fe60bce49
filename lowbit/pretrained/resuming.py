"""Makes the Trainer and accelerate resume the published formats exactly, when no recipe does.

Their checkpoints hold plain values, from which a scale that changed in training cannot be found again. They have no
hook that a model could set, so their functions are wrapped. For any other model, those save and load as before.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from lowbit import compat
from lowbit.checkpoint.packed_file import load_safetensors
from lowbit.checkpoint.run_parts import Run
from lowbit.notices import warn_once
from lowbit.pretrained import exact_weights
from lowbit.pretrained.save_pretrained import is_packed, is_sharded
from lowbit.tensor import QuantizedWeight, access


def watch(model: nn.Module) -> None:
    if _keeps_scales(model.parameters()):
        _wrap_libraries()


def _keeps_scales(values: Iterable[Any]) -> bool:
    weights = (x for x in map(compat.local, values) if isinstance(x, QuantizedWeight))
    return any(access.storage_of(weight).encoding.codec.keeps_scales for weight in weights)


@functools.cache
def _wrap_libraries() -> None:
    compat.when_imported("transformers.trainer", _wrap_trainer)
    compat.when_imported("accelerate.accelerator", _wrap_accelerate)


def _wrap_trainer(module: ModuleType) -> None:
    _wrap(module.Trainer, "save_model", _save_model)
    _wrap(module.Trainer, "_load_from_checkpoint", _load_from_checkpoint)
    _wrap(module.Trainer, "_load_best_model", _load_best_model)


def _wrap_accelerate(module: ModuleType) -> None:
    _wrap(module, "save_accelerator_state", _save_state)
    _wrap(module, "load_accelerator_state", _load_state)


def _wrap(owner: Any, name: str, afterwards: Callable[..., None]) -> None:
    """Calls `afterwards` with the same arguments, once the library's function has returned."""
    if (original := getattr(owner, name, None)) is None:
        warn_once(
            f"lowbit expects {owner.__name__}.{name}, which this release lacks, so its checkpoints round a published "
            "format again when they resume. Use lowbit.save_checkpoint."
        )
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        afterwards(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def _save_model(trainer: Any, output_dir: str | None = None, _internal_call: bool = False, *_: Any, **__: Any) -> None:
    if not _internal_call or output_dir is None or exact_weights.APPLIED in vars(trainer):
        return
    if trainer.args.should_save:
        exact_weights.discard(Path(output_dir))
    if _trains_published(trainer.model) and exact_weights.has_full_state_dicts(trainer):
        model = Run(trainer.model, None).model
        if is_sharded(model) or not is_packed(model):
            exact_weights.save(model, Path(output_dir), trainer.args.should_save)


def _load_from_checkpoint(trainer: Any, resume_from_checkpoint: str, *_: Any, **__: Any) -> None:
    if _trains_published(trainer.model) and exact_weights.are_current(root := Path(resume_from_checkpoint)):
        exact_weights.load(Run(trainer.model, None).model, root, strict=False)  # the Trainer has reported the keys


def _load_best_model(trainer: Any, *_: Any, **__: Any) -> None:
    _load_from_checkpoint(trainer, trainer.state.best_model_checkpoint)


def _trains_published(model: nn.Module) -> bool:
    return _keeps_scales(param for param in model.parameters() if param.requires_grad)


def _save_state(
    output_dir: str,
    model_states: list[Any],
    *_: Any,
    save_on_each_node: bool = False,
    safe_serialization: bool = True,
    **__: Any,
) -> None:
    from accelerate import PartialState

    if not (PartialState().is_local_main_process if save_on_each_node else PartialState().is_main_process):
        return
    exact_weights.discard(root := Path(output_dir))
    states = {n: state for n, state in enumerate(model_states) if safe_serialization and _keeps_scales(state.values())}
    for index, state in states.items():
        exact_weights.save_state_dict(state, exact_weights.file_of(root, index))
    if states:
        exact_weights.write_fingerprint(root)


def _load_state(input_dir: str, models: list[nn.Module], *_: Any, **__: Any) -> None:
    for index, model in enumerate(models if exact_weights.are_current(root := Path(input_dir)) else ()):
        if _keeps_scales(model.parameters()) and (path := exact_weights.file_of(root, index)).exists():
            model.load_state_dict(load_safetensors(path), strict=False)
