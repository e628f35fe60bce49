"""The subfolder `lowbit` of a Trainer's checkpoint, which has the model's weights bit for bit."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from lowbit import checkpoint, compat
from lowbit.checkpoint.packed_file import load_safetensors, save_safetensors
from lowbit.notices import warn_once
from lowbit.pretrained.save_pretrained import is_sharded
from lowbit.tensor import QuantizedWeight, access

FOLDER = Path("lowbit")  # since servers read all the files at the top
APPLIED = "_lowbit_recipe"  # an attribute of a trainer whose recipe writes this folder
_WEIGHTS, _FINGERPRINT = FOLDER / "weights.safetensors", FOLDER / "fingerprint"
_SAMPLES, _SAMPLE_SIZE = 1024, 1024


def discard(root: Path) -> None:
    """An earlier run may have used this folder."""
    (root / _FINGERPRINT).unlink(missing_ok=True)
    (root / _WEIGHTS).unlink(missing_ok=True)


def save(model: nn.Module, root: Path, writes: bool) -> None:
    """After the Trainer has written its own files for the model. If that is sharded, on all ranks."""
    if is_sharded(model):
        checkpoint.save_checkpoint(root / FOLDER, model)
    elif writes:
        (root / FOLDER).mkdir(exist_ok=True)
        state = model.state_dict(keep_vars=True)
        small = {x: access.without_shared_master(x) for x in state.values() if isinstance(x, QuantizedWeight)}
        save_safetensors({name: small.get(x, x).detach() for name, x in state.items()}, root / _WEIGHTS)
    if writes:
        names = _model_files(root)
        (root / _FINGERPRINT).write_text("\n".join([_checksum(root, names), *names]), "utf-8")


def load(model: nn.Module, root: Path, strict: bool = True) -> None:
    if not (root / _WEIGHTS).exists():
        checkpoint.load_checkpoint(root / FOLDER, model)
    elif is_sharded(model):
        raise ValueError(f"{root} was saved without FSDP. Resume it without, or start a new run from its model.")
    else:
        model.load_state_dict(load_safetensors(root / _WEIGHTS), strict)


def are_current(root: Path) -> bool:
    """Another program may have overwritten the Trainer's files, and left this folder."""
    if not (root / _FINGERPRINT).exists():
        return False
    checksum, *names = (root / _FINGERPRINT).read_text("utf-8").split("\n")
    names = names or _model_files(root)  # format 3 lists none
    if all((root / name).exists() for name in names) and checksum == _checksum(root, names):
        return True
    warn_once(f"The model in {root} has changed since it was saved, so lowbit leaves out its earlier exact weights.")
    return False


def _model_files(root: Path) -> list[str]:
    return sorted(path.name for path in (*root.glob("*.safetensors"), *root.glob("*.gguf")))


def _checksum(root: Path, names: Iterable[str]) -> str:
    checksum = 0
    for path in (root / name for name in names):
        with path.open("rb") as file:
            for start in range(0, size := path.stat().st_size, max(size // _SAMPLES, _SAMPLE_SIZE)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_SAMPLE_SIZE), checksum)
    return str(checksum)


def is_renamed(model: nn.Module, root: Path) -> bool:
    """transformers saves some models, such as Mixtral, under older names. The Trainer skips those when it resumes."""
    from safetensors import safe_open

    names: set[str] = set()
    for path in root.glob("model*.safetensors"):
        with safe_open(path, framework="pt") as file:
            names.update(map(compat.without_compile_prefix, file.keys()))
    return not names <= set(map(compat.without_compile_prefix, model.state_dict(keep_vars=True)))


def has_full_state_dicts(trainer: Any) -> bool:
    """Under FSDP the Trainer writes a model only if it has. Its sharded ones are exact."""
    return not trainer.is_fsdp_enabled or "FULL" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
