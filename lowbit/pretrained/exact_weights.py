"""The subfolder `lowbit` of another library's checkpoint, which has the quantized weights bit for bit."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lowbit import checkpoint
from lowbit.checkpoint.packed_file import load_safetensors, save_safetensors
from lowbit.pretrained.save_pretrained import is_sharded
from lowbit.tensor import QuantizedWeight, access

FOLDER = Path("lowbit")  # since servers read all the files at the top
APPLIED = "_lowbit_recipe"  # an attribute of a trainer whose recipe writes this folder
_FINGERPRINT = FOLDER / "fingerprint"
_SAMPLES, _SAMPLE_SIZE = 1024, 1024


def file_of(root: Path, index: int = 0) -> Path:
    """accelerate's checkpoints may have several models."""
    return root / FOLDER / (f"weights_{index}.safetensors" if index else "weights.safetensors")


def discard(root: Path) -> None:
    """Before a save, since an earlier run may have used this folder."""
    for path in (root / _FINGERPRINT, *(root / FOLDER).glob("weights*.safetensors")):
        path.unlink(missing_ok=True)


def save(model: nn.Module, root: Path, writes: bool) -> None:
    """On all ranks, after the library has written its own files for the model."""
    if is_sharded(model):
        checkpoint.save_checkpoint(root / FOLDER, model)
    elif writes:
        save_state_dict(model.state_dict(keep_vars=True), file_of(root))
    if writes:
        write_fingerprint(root)


def save_state_dict(state: Mapping[str, Any], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    small = {x: access.without_shared_master(x) for x in state.values() if isinstance(x, QuantizedWeight)}
    save_safetensors({name: small.get(x, x).detach() for name, x in state.items()}, path)


def load(model: nn.Module, root: Path, strict: bool = True) -> None:
    if not file_of(root).exists():
        checkpoint.load_checkpoint(root / FOLDER, model)
    elif is_sharded(model):
        raise ValueError(f"{root} was saved without FSDP. Resume it without, or start a new run from its model.")
    else:
        model.load_state_dict(load_safetensors(file_of(root)), strict)


def write_fingerprint(root: Path) -> None:
    (root / _FINGERPRINT).write_text(_fingerprint_of(root))


def are_current(root: Path) -> bool:
    """Another program may have overwritten the library's files, and left this folder."""
    return (root / _FINGERPRINT).exists() and (root / _FINGERPRINT).read_text() == _fingerprint_of(root)


def _fingerprint_of(root: Path) -> str:
    checksum = 0
    for path in sorted([*root.glob("*.safetensors"), *root.glob("*.gguf")]):
        with path.open("rb") as file:
            for start in range(0, size := path.stat().st_size, max(size // _SAMPLES, _SAMPLE_SIZE)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_SAMPLE_SIZE), checksum)
    return str(checksum)


def has_full_state_dicts(trainer: Any) -> bool:
    """Under FSDP the Trainer writes a model only if it has. Its sharded ones are exact."""
    return not trainer.is_fsdp_enabled or "FULL" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
