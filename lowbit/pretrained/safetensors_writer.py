"""Writes safetensors files one tensor at a time. The library needs all of a file's tensors in memory at once."""

import json
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.checkpoint.drafts import drafting
from lowbit.tensor.quantized import plain

# In the order in which safetensors puts them in a file.
_NAMES = {
    **{"U64": "uint64", "I64": "int64", "F64": "float64", "C64": "complex64", "F32": "float32", "U32": "uint32"},
    **{"I32": "int32", "BF16": "bfloat16", "F16": "float16", "U16": "uint16", "I16": "int16"},
    **{"F8_E8M0": "float8_e8m0fnu", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"I8": "int8", "U8": "uint8", "BOOL": "bool"},
}
DTYPES = {code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
LARGEST_SHARD = 5 * 10**9  # bytes
_COPY_SIZE = 1 << 22


class _Entry(NamedTuple):
    dtype: str
    shape: list[int]
    start: int  # in the shard's file of raw bytes
    size: int


def write_shards(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, Tensor]],
    files: Mapping[str, str],
    metadata: Mapping[str, Any],
) -> None:
    """`files` names the file of each key, unless it is empty. `metadata` is by file."""
    shards: dict[str, dict[str, _Entry]] = defaultdict(dict)
    total, last = 0, max(files.values(), default=None)
    for key, tensor in tensors:
        name = files.get(key, last) or str(total // LARGEST_SHARD)
        data = _bytes_of(tensor)
        with (folder / f"{name}.raw").open("ab") as raw:
            shards[name][key] = _Entry(_CODES[tensor.dtype], list(tensor.shape), raw.tell(), len(data))
            raw.write(data.numpy().data)
        total += len(data)
    numbered = (f"{stem}-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1))
    names = list(shards) if files else [f"{stem}.safetensors"] if len(shards) == 1 else list(numbered)
    for name, (raw_name, entries) in zip(names, shards.items()):
        _finish(folder / f"{raw_name}.raw", folder / name, entries, metadata.get(name, {"format": "pt"}))
    if names != [f"{stem}.safetensors"]:
        weight_map = {key: name for name, entries in zip(names, shards.values()) for key in entries}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_file(tensors: Mapping[str, Tensor], filename: str, metadata: Any = None) -> None:
    """`safetensors.torch.save_file`, atomically, and with each quantized weight decoded only for its turn."""
    path = Path(filename)
    entries = {
        key: _Entry(_CODES[x.dtype], list(x.shape), 0, x.numel() * x.element_size()) for key, x in tensors.items()
    }
    with drafting(path.parent) as draft, (draft / path.name).open("wb") as file:
        file.write(_header(entries := _in_order(entries), metadata))
        for tensor in map(tensors.__getitem__, entries):
            file.write(_bytes_of(plain(tensor)).numpy().data)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _in_order(entries: dict[str, _Entry]) -> dict[str, _Entry]:
    return dict(sorted(entries.items(), key=lambda item: (list(_NAMES).index(item[1].dtype), item[0])))


def _header(entries: dict[str, _Entry], metadata: Any) -> bytes:
    header, end = {} if metadata is None else {"__metadata__": metadata}, 0
    for key, entry in entries.items():
        header[key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end := end + entry.size]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _finish(raw_path: Path, path: Path, entries: dict[str, _Entry], metadata: Any) -> None:
    with raw_path.open("rb") as raw, path.open("wb") as file:
        file.write(_header(entries := _in_order(entries), metadata))
        for entry in entries.values():
            raw.seek(entry.start)
            for done in range(0, entry.size, _COPY_SIZE):
                file.write(raw.read(min(_COPY_SIZE, entry.size - done)))
    raw_path.unlink()
