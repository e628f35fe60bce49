"""Reads a model's whole tensors out of a sharded checkpoint, one at a time and in one process."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint import folder, leases, manifest, tree
from lowbit.checkpoint.stored import Stored
from lowbit.formats.layout import Layout
from lowbit.tensor import QuantizedTensor, access

# By name. A quantized weight is read as one, or as the FP32 values that it shows.
Readers = dict[str, Callable[[], Tensor]]

_METADATA = ".metadata"
_MODULES_IN_METADATA = ("metadata", "filesystem", "planner")
_OTHERS_IN_METADATA = {
    *(("torch", "Size"), ("torch.serialization", "_get_layout"), ("collections", "OrderedDict")),
    *((module, name) for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
}


@contextmanager
def opened(path: Path, key: str | None) -> Iterator[Readers]:
    """`path` is a folder of `save_checkpoint`, or of `dcp.save`, where `key` names the model's entry."""
    if (path / _METADATA).exists():
        yield _dcp_readers(path, key)
    elif not (path / manifest.MANIFEST).exists():
        inside = [file.parent for name in (_METADATA, manifest.MANIFEST) for file in sorted(path.glob(f"*/{name}"))]
        hint = f"Name one of {', '.join(map(str, inside))}" if inside else "Name the folder that has the shards"
        raise FileNotFoundError(f"{path} is no sharded checkpoint. {hint}.")
    elif key is not None:
        raise ValueError(f"{path} is from lowbit.save_checkpoint, and has one model. Leave out the key.")
    else:
        with ExitStack() as closing:
            contents = manifest.parse(closing.enter_context(leases.loading(path)), path / manifest.MANIFEST)
            files = folder.DataFiles(path, closing)
            folder.check_sizes(path, contents)
            saved = tree.decode(contents["model"], lambda name: Stored(files, contents["tensors"][name]))
            yield {name: _reader(stored) for name, stored in saved.items() if isinstance(stored, Stored)}


def _reader(stored: Stored) -> Callable[[], Tensor]:
    return lambda: _joined(stored.shape, stored.read_chunks()) if stored.shape.numel() else stored.read()


class _MetadataUnpickler(pickle.Unpickler):
    """PyTorch's own reader would run any code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        is_dcp = module in (f"torch.distributed.checkpoint.{each}" for each in _MODULES_IN_METADATA)
        found = super().find_class(module, name) if is_dcp or module == "torch" else None
        is_record = is_dcp and (hasattr(found, "__dataclass_fields__") or name == "_MEM_FORMAT_ENCODING")
        if is_record or isinstance(found, torch.dtype) or (module, name) in _OTHERS_IN_METADATA:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _dcp_readers(path: Path, key: str | None) -> Readers:
    try:
        metadata = _MetadataUnpickler(io.BytesIO((path / _METADATA).read_bytes())).load()
    except (pickle.UnpicklingError, EOFError, AttributeError) as error:
        raise ValueError(f"{path / _METADATA} is damaged ({error}). Restore it from another copy.") from error
    tensors = {name: entry for name, entry in metadata.state_dict_metadata.items() if hasattr(entry, "chunks")}
    routes = {name: tuple(map(str, (metadata.planner_data or {}).get(name, (name,)))) for name in tensors}
    places = {(index.fqn, tuple(index.offset or ())): place for index, place in metadata.storage_data.items()}

    def reader(name: str) -> Callable[[], Tensor]:
        offsets = [tuple(chunk.offsets) for chunk in tensors[name].chunks]
        return lambda: _joined(tensors[name].size, [(each, _read(path, places[name, each])) for each in offsets])

    return {own: reader(name) for own, name in _names_in_model(routes, key, path).items()}


def _names_in_model(routes: dict[str, tuple[str, ...]], key: str | None, path: Path) -> dict[str, str]:
    """Each saved name, by the name in the model. A route has the keys that lead to a tensor in the saved dict."""
    entries: dict[str, dict[str, str]] = {}
    for name, route in routes.items():
        entries.setdefault(".".join(route[:-1]), {})[route[-1]] = name
    if key is None:
        models = [each for each in entries if each.rpartition(".")[2] == "model"]
        key = models[0] if len(models) == 1 else ""
    if key not in entries:
        known = sorted(entries, key=len)[:5]
        raise ValueError(f"{path} has tensors under keys such as {known}. Pass the model's as the key.")
    return entries[key]


def _read(path: Path, place: Any) -> Tensor:
    with (path / Path(place.relative_path).name).open("rb") as file:
        file.seek(place.offset)
        return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)


def _joined(shape: torch.Size, chunks: list[tuple[Any, Tensor]]) -> Tensor:
    """Rows stay quantized where they have whole blocks, so that they get their shared scales."""
    first = chunks[0][1]
    if first.shape == shape:
        return first
    is_quantized = isinstance(first, QuantizedTensor)
    has_whole_rows = all(x.shape[1:] == shape[1:] for _, x in chunks) and Layout.of((2, *shape[1:])).rows == 2
    if isinstance(first, QuantizedTensor) and has_whole_rows:
        whole: Tensor = access.zeros_like(first, shape)
    else:
        whole = torch.zeros(shape, dtype=torch.float32 if is_quantized else first.dtype)
    for offsets, chunk in chunks:
        values = chunk.dequantize(torch.float32) if isinstance(chunk, QuantizedTensor) and not has_whole_rows else chunk
        whole[tuple(slice(start, start + size) for start, size in zip(offsets, chunk.shape))].copy_(values)
    return whole
