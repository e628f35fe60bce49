"""What a Trainer saves under a recipe: the model as it is served, and in a checkpoint the exact weights beside it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from lowbit import compat
from lowbit.checkpoint.run_parts import Run
from lowbit.pretrained import exact_weights
from lowbit.pretrained.exact_weights import APPLIED, has_full_state_dicts
from lowbit.pretrained.export import writer
from lowbit.pretrained.methods import replaced
from lowbit.pretrained.save_pretrained import is_exported, is_sharded
from lowbit.recipes import trains_adapter
from lowbit.tensor import QuantizedWeight

CHOSEN_RECIPE = exact_weights.FOLDER / "recipe"  # the one that "auto" stood for
WAS_CHOSEN = "_lowbit_recipe_was_chosen"  # an attribute of a trainer


def check(model: Any) -> None:
    """So that a model which cannot be exported fails now, and not at its first checkpoint."""
    if is_exported(model):
        writer.check(model)


def save_model(trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    given = dict(zip(("output_dir", "_internal_call"), args), **kwargs)
    is_checkpoint = given.get("_internal_call") and given.get("output_dir") is not None
    root, model = Path(given.get("output_dir") or trainer.args.output_dir), Run(trainer.model, None).model
    has_shards, writes = is_sharded(model), trainer.args.should_save
    if is_checkpoint and writes:
        exact_weights.discard(root)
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
        elif has_shards and hasattr(model, "get_base_model") and not (is_checkpoint or has_full_state_dicts(trainer)):
            _save_sharded_adapter(model, root, writes)
        original(*args, **kwargs)
    if is_checkpoint and writes and vars(trainer).get(WAS_CHOSEN):
        (root / CHOSEN_RECIPE.parent).mkdir(parents=True, exist_ok=True)
        (root / CHOSEN_RECIPE).write_text(vars(trainer)[APPLIED])
    if not is_checkpoint or (has_shards and not exports and not has_full_state_dicts(trainer)):
        return
    if _trains_quantized(model) or (writes and not has_shards and exact_weights.is_renamed(model, root)):
        exact_weights.save(model, root, writes)


def _save_sharded_adapter(model: Any, root: Path, writes: bool) -> None:
    """With sharded state dicts the Trainer would write nothing."""
    trained = {name: x for name, x in model.state_dict(keep_vars=True).items() if x.requires_grad}
    state = {name: compat.gathered(x.detach()).cpu() for name, x in trained.items()}
    model.save_pretrained(root, state_dict=state, save_embedding_layers=False, is_main_process=writes)


def _exports_shards(trainer: Any, model: nn.Module, is_checkpoint: bool) -> bool:
    """Whether lowbit writes a sharded model, a tensor at a time, in the Trainer's place."""
    if is_exported(model):
        return True
    if not hasattr(type(model), "base_model_prefix") or trains_adapter(model):
        return False
    if not has_full_state_dicts(trainer):
        return not is_checkpoint
    try:
        writer.check(model)
    except (ValueError, TypeError):  # its config does not describe it, and the Trainer can save it all the same
        return False
    return True


def load_checkpoint(trainer: Any, original: Callable[..., Any], saved: str, *args: Any, **kwargs: Any) -> None:
    if not _load_exact_weights(trainer, saved):
        original(saved, *args, **kwargs)


def load_best_model(trainer: Any, original: Callable[..., Any]) -> None:
    if not _load_exact_weights(trainer, trainer.state.best_model_checkpoint):
        original()


def _load_exact_weights(trainer: Any, saved: str) -> bool:
    model, root = Run(trainer.model, None).model, Path(saved)
    if are_current := exact_weights.are_current(root):
        exact_weights.load(model, root)
    elif _trains_quantized(model) and is_exported(model) and writer.is_published(root):
        raise FileNotFoundError(f"{saved} lacks lowbit's exact weights for its model. Resume from a whole checkpoint.")
    return are_current


def _trains_quantized(model: nn.Module) -> bool:
    return any(isinstance(compat.local(x), QuantizedWeight) and x.requires_grad for x in model.parameters())
