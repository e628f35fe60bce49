"""What a Trainer saves under a recipe: the model as it is served, and in a checkpoint the exact weights beside it."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from lowbit import checkpoint, compat
from lowbit.checkpoint.packed_file import load_safetensors, save_safetensors
from lowbit.checkpoint.run_parts import Run
from lowbit.pretrained.export import writer
from lowbit.pretrained.methods import replaced
from lowbit.pretrained.save_pretrained import is_exported, is_sharded
from lowbit.recipes import trains_adapter
from lowbit.tensor import QuantizedWeight, access

EXACT_WEIGHTS = Path("lowbit", "weights.safetensors")  # in a folder of its own, since servers read all of the top's
_FINGERPRINT = EXACT_WEIGHTS.with_name("fingerprint")
CHOSEN_RECIPE = EXACT_WEIGHTS.with_name("recipe")  # the one that "auto" stood for
APPLIED, WAS_CHOSEN = "_lowbit_recipe", "_lowbit_recipe_was_chosen"  # attributes of a trainer
_SAMPLES, _SAMPLE_SIZE = 1024, 1024


def check(model: Any) -> None:
    """So that a model which cannot be exported fails now, and not at its first checkpoint."""
    if is_exported(model):
        writer.check(model)


def save_model(trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    given = dict(zip(("output_dir", "_internal_call"), args), **kwargs)
    is_checkpoint = given.get("_internal_call") and given.get("output_dir") is not None
    root, model = Path(given.get("output_dir") or trainer.args.output_dir), Run(trainer.model, None).model
    has_shards, writes = is_sharded(model), trainer.args.should_save
    if is_checkpoint and writes:  # an earlier run may have used this folder
        (root / _FINGERPRINT).unlink(missing_ok=True)
        (root / EXACT_WEIGHTS).unlink(missing_ok=True)
    if is_checkpoint and has_shards:
        # The Trainer takes a checkpoint for the best only if its folder exists. With sharded state dicts it looks
        # before it has made that, so ranks disagree: they hang, or load an earlier checkpoint.
        root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as patches:
        if exports := has_shards and _exports_shards(trainer, model, bool(is_checkpoint)):
            writer.export(model, root, None, None)
            if writes and trainer.processing_class is not None:
                trainer.processing_class.save_pretrained(root)
            # The Trainer would now gather the whole model on one rank, to write it again.
            patches.enter_context(replaced(trainer.accelerator, "get_state_dict", lambda *_, **__: {}))
            patches.enter_context(replaced(model, "save_pretrained", lambda *_, **__: None))
        elif has_shards and hasattr(model, "get_base_model") and not (is_checkpoint or _has_full(trainer)):
            _save_sharded_adapter(model, root, writes)
        original(*args, **kwargs)
    if is_checkpoint and writes and vars(trainer).get(WAS_CHOSEN):
        (root / CHOSEN_RECIPE.parent).mkdir(parents=True, exist_ok=True)
        (root / CHOSEN_RECIPE).write_text(vars(trainer)[APPLIED])
    if not is_checkpoint or not _trains_quantized(model):
        return
    if has_shards and not exports and not _has_full(trainer):  # the Trainer's own shards are exact
        return
    if has_shards:
        checkpoint.save_checkpoint(root / EXACT_WEIGHTS.parent, model)
    elif writes:
        (root / EXACT_WEIGHTS.parent).mkdir(exist_ok=True)
        state = model.state_dict(keep_vars=True)
        small = {x: access.without_shared_master(x) for x in state.values() if isinstance(x, QuantizedWeight)}
        save_safetensors({name: small.get(x, x).detach() for name, x in state.items()}, root / EXACT_WEIGHTS)
    if writes:
        (root / _FINGERPRINT).write_text(_fingerprint_of(root))


def _save_sharded_adapter(model: Any, root: Path, writes: bool) -> None:
    """With sharded state dicts the Trainer would write nothing."""
    trained = {name: x for name, x in model.state_dict(keep_vars=True).items() if x.requires_grad}
    state = {name: compat.gathered(x.detach()).cpu() for name, x in trained.items()}
    model.save_pretrained(root, state_dict=state, save_embedding_layers=False, is_main_process=writes)


def _fingerprint_of(root: Path) -> str:
    """Of samples of the served weights. A run without a recipe may overwrite those, and leave the exact ones."""
    checksum = 0
    for path in sorted([*root.glob("*.safetensors"), *root.glob("*.gguf")]):
        with path.open("rb") as file:
            for start in range(0, size := path.stat().st_size, max(size // _SAMPLES, _SAMPLE_SIZE)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_SAMPLE_SIZE), checksum)
    return str(checksum)


def _exports_shards(trainer: Any, model: nn.Module, is_checkpoint: bool) -> bool:
    """Whether lowbit writes a sharded model, a tensor at a time, in the Trainer's place."""
    if is_exported(model):
        return True
    if not hasattr(type(model), "base_model_prefix") or trains_adapter(model):
        return False
    if not _has_full(trainer):
        return not is_checkpoint
    try:
        writer.check(model)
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
        if _trains_quantized(model) and is_exported(model) and writer.is_published(root):
            raise FileNotFoundError(f"{saved} lacks {EXACT_WEIGHTS} for its model. Resume from a whole checkpoint.")
        return False
    if not (root / EXACT_WEIGHTS).exists():
        checkpoint.load_checkpoint(root / EXACT_WEIGHTS.parent, model)
    elif is_sharded(model):
        raise ValueError(f"{saved} was saved without FSDP. Resume it without, or start a new run from its model.")
    else:
        model.load_state_dict(load_safetensors(root / EXACT_WEIGHTS))
    return True


def _trains_quantized(model: nn.Module) -> bool:
    return any(isinstance(compat.local(x), QuantizedWeight) and x.requires_grad for x in model.parameters())
