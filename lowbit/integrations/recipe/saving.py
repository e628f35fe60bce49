"""What a Trainer saves under a recipe: the model as it is served, and in a checkpoint the exact weights beside it."""

import os
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from lowbit import checkpoint, compat
from lowbit.checkpoint.packed_file import load_safetensors, save_safetensors
from lowbit.checkpoint.run import Run
from lowbit.integrations import saving
from lowbit.integrations.export import folder
from lowbit.integrations.load.bitsandbytes import ORIGIN
from lowbit.integrations.methods import replace_method, replaced
from lowbit.integrations.transformers.quantizer import LowbitQuantizer
from lowbit.nn.state_dicts import saving_in_own_dtype
from lowbit.recipes import trains_adapter
from lowbit.tensor import QuantizedWeight

EXACT_WEIGHTS = Path("lowbit", "weights.safetensors")  # in a folder of its own, since servers read all of the top's
_FINGERPRINT = EXACT_WEIGHTS.with_name("fingerprint")
_SAMPLES, _SAMPLE_SIZE = 1024, 1024


def check(model: Any) -> None:
    """So that a model which cannot be exported fails now, and not at its first checkpoint."""
    if _is_exported(model):
        folder.check(model)


def set_up(model: nn.Module) -> None:
    """Pickles of whole models name the two functions."""
    for module in model.modules():
        if _was_loaded_quantized(module):
            replace_method(module, "save_pretrained", _export)
        elif saving.is_streamed(module):
            replace_method(module, "save_pretrained", _save_in_own_dtype)


def _was_loaded_quantized(model: nn.Module) -> bool:
    return isinstance(vars(model).get("hf_quantizer"), LowbitQuantizer) or bool(vars(model).get(ORIGIN))


def _is_exported(model: nn.Module) -> bool:
    return _was_loaded_quantized(model) and not _has_own_adapter(model)


def _has_own_adapter(model: nn.Module) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def _save_in_own_dtype(model: Any, *args: Any, **kwargs: Any) -> Any:
    with saving_in_own_dtype():
        return saving.save_pretrained(model, *args, **kwargs)


def _export(model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any) -> Any:
    if _has_own_adapter(model):
        return type(model).save_pretrained(model, save_directory, is_main_process, **options)
    if given := [name for name in ("push_to_hub", "variant") if options.get(name)]:
        raise ValueError(f"A published format is saved without {given[0]}. To upload it, call model.push_to_hub().")
    if not _is_sharded(model):
        return folder.export(model, save_directory, None, None, is_alone=True) if is_main_process else None
    # A Trainer calls this with a gathered state dict and on one rank, after `save_model` has exported on all.
    return folder.export(model, save_directory, None, None) if options.get("state_dict") is None else None


def save_model(trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    given = dict(zip(("output_dir", "_internal_call"), args), **kwargs)
    is_checkpoint = given.get("_internal_call") and given.get("output_dir") is not None
    root, model = Path(given.get("output_dir") or trainer.args.output_dir), Run(trainer.model, None).model
    is_sharded, writes = _is_sharded(model), trainer.args.should_save
    if is_checkpoint and writes:  # an earlier run may have used this folder
        (root / _FINGERPRINT).unlink(missing_ok=True)
        (root / EXACT_WEIGHTS).unlink(missing_ok=True)
    if is_checkpoint and is_sharded:
        # The Trainer takes a checkpoint for the best only if its folder exists. With sharded state dicts it looks
        # before it has made that, so ranks disagree: they hang, or load an earlier checkpoint.
        root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as patches:
        if exports := is_sharded and _exports_shards(trainer, model, bool(is_checkpoint)):
            folder.export(model, root, None, None)
            if writes and trainer.processing_class is not None:
                trainer.processing_class.save_pretrained(root)
            # The Trainer would now gather the whole model on one rank, to write it again.
            patches.enter_context(replaced(trainer.accelerator, "get_state_dict", lambda *_, **__: {}))
            patches.enter_context(replaced(model, "save_pretrained", lambda *_, **__: None))
        original(*args, **kwargs)
    if not is_checkpoint or not _trains_quantized(model):
        return
    if is_sharded and not exports and not _has_full(trainer):  # the Trainer's own shards are exact
        return
    if is_sharded:
        checkpoint.save_checkpoint(root / EXACT_WEIGHTS.parent, model)
    elif writes:
        (root / EXACT_WEIGHTS.parent).mkdir(exist_ok=True)
        save_safetensors(
            {name: x.detach() for name, x in model.state_dict(keep_vars=True).items()}, root / EXACT_WEIGHTS
        )
    if writes:
        (root / _FINGERPRINT).write_text(_fingerprint_of(root))


def _fingerprint_of(root: Path) -> str:
    """Of samples of the served weights. A run without a recipe may overwrite those, and leave the exact ones."""
    checksum = 0
    for path in sorted(root.glob("*.safetensors")):
        with path.open("rb") as file:
            for start in range(0, size := path.stat().st_size, max(size // _SAMPLES, _SAMPLE_SIZE)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_SAMPLE_SIZE), checksum)
    return str(checksum)


def _exports_shards(trainer: Any, model: nn.Module, is_checkpoint: bool) -> bool:
    """Whether lowbit writes a sharded model, a tensor at a time, in the Trainer's place."""
    if _is_exported(model):
        return True
    if not hasattr(type(model), "base_model_prefix") or trains_adapter(model):
        return False
    if not _has_full(trainer):
        return not is_checkpoint
    try:
        folder.check(model)
    except (ValueError, TypeError):  # its config does not describe it, and the Trainer can save it all the same
        return False
    return True


def _has_full(trainer: Any) -> bool:
    """Under FSDP the Trainer writes a model only if its state dicts are full ones."""
    return not trainer.is_fsdp_enabled or "FULL" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)


def load_checkpoint(trainer: Any, original: Callable[..., Any], saved: str, *args: Any, **kwargs: Any) -> None:
    if not _load_exact_weights(trainer, saved):
        original(saved, *args, **kwargs)


def load_best_model(trainer: Any, original: Callable[..., Any]) -> None:
    if not _load_exact_weights(trainer, trainer.state.best_model_checkpoint):
        original()


def _load_exact_weights(trainer: Any, saved: str) -> bool:
    model, root = Run(trainer.model, None).model, Path(saved)
    if not (root / _FINGERPRINT).exists() or (root / _FINGERPRINT).read_text() != _fingerprint_of(root):
        if _trains_quantized(model) and _is_exported(model) and folder.is_published(root):
            raise FileNotFoundError(f"{saved} lacks {EXACT_WEIGHTS} for its model. Resume from a whole checkpoint.")
        return False
    if not (root / EXACT_WEIGHTS).exists():
        checkpoint.load_checkpoint(root / EXACT_WEIGHTS.parent, model)
    elif _is_sharded(model):
        raise ValueError(f"{saved} was saved without FSDP. Resume it without, or start a new run from its model.")
    else:
        model.load_state_dict(load_safetensors(root / EXACT_WEIGHTS))
    return True


def _trains_quantized(model: nn.Module) -> bool:
    return any(isinstance(compat.local(x), QuantizedWeight) and x.requires_grad for x in model.parameters())


def _is_sharded(model: nn.Module) -> bool:
    """FSDP2 leaves the outermost weights gathered after a forward pass."""
    for module in model.modules():
        if type(module).__name__.startswith("FSDP") and hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
    return any(map(compat.is_dtensor, model.parameters()))
