"""The files of a checkpoint: a manifest, and a data folder with one file of raw bytes for each rank.

A save fills a new data folder and then replaces the manifest, so the previous save stays whole until then.
"""

import hashlib
import json
import math
import mmap
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from lowbit.formats.catalog import FORMAT_VERSION, check_version
from lowbit.formats.dtypes import dtype_name, dtype_named

MANIFEST = "manifest.json"

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
_DATA_FILE = re.compile(_DATA_FOLDER.pattern + r"/rank\d+\.bin")
_READ_SIZE = 1 << 22

Json = dict[str, Any]


def new_data_folder(root: Path) -> str:
    name = f"data-{uuid.uuid4().hex}"
    (root / name).mkdir(parents=True)
    return name


def append(file: BinaryIO, tensor: Tensor) -> Json:
    """Write a contiguous CPU tensor, and return where it is."""
    data, start = _bytes_of(tensor), file.tell()
    file.write(data)
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "start": start, "crc32": zlib.crc32(data)}


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def commit(root: Path, data_folder: str, contents: Json) -> None:
    draft = root / data_folder / MANIFEST
    with draft.open("wb") as file:
        manifest = {"format_version": FORMAT_VERSION, "sha256": _digest(contents), "contents": contents}
        file.write(json.dumps(manifest).encode())
        flush(file)
    _flush_folder(root / data_folder)
    draft.replace(root / MANIFEST)
    _flush_folder(root)
    for other in root.iterdir():
        if _DATA_FOLDER.fullmatch(other.name) and other.name != data_folder:
            shutil.rmtree(other, ignore_errors=True)


def abandon(root: Path, data_folder: str) -> None:
    """Free the space of a failed save, unless it got as far as becoming the checkpoint."""
    if not (root / MANIFEST).is_file() or data_folder.encode() not in (root / MANIFEST).read_bytes():
        shutil.rmtree(root / data_folder, ignore_errors=True)


def read_manifest(root: Path) -> Json:
    path = root / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Pass a folder to which save_checkpoint has finished writing.")
    try:
        manifest = json.loads(path.read_bytes())
        version, digest, contents = (manifest[key] for key in ("format_version", "sha256", "contents"))
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, f"it is no whole manifest ({error})") from error
    check_version(version, str(path))
    if digest != _digest(contents):
        raise _damaged(path, "its checksum is wrong")
    for name, size in contents["files"].items():
        if not _DATA_FILE.fullmatch(name):
            raise _damaged(path, f"it names the file {name!r}")
        if not (root / name).is_file():
            raise FileNotFoundError(
                f"{root / name} is missing. Copy the whole checkpoint, to where every rank sees it."
            )
        if (found := (root / name).stat().st_size) != size:
            raise _damaged(root / name, f"it has {found} bytes instead of {size}")
    return contents


def verify(path: Path, place: Json) -> None:
    left, checksum = math.prod(place["shape"]) * dtype_named(place["dtype"]).itemsize, 0
    with path.open("rb") as file:
        file.seek(place["start"])
        while data := file.read(min(left, _READ_SIZE)):
            left, checksum = left - len(data), zlib.crc32(data, checksum)
    if left or checksum != place["crc32"]:
        raise _damaged(path, f"the checksum of the tensor at byte {place['start']} is wrong")


def read(path: Path, place: Json) -> Tensor:
    tensor = _transient(place["shape"], dtype_named(place["dtype"]))
    with path.open("rb") as file:
        file.seek(place["start"])
        if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
            raise _damaged(path, "it ends early")
    return tensor


def _transient(shape: list[int], dtype: torch.dtype) -> Tensor:
    """Large buffers get pages of their own. On the heap they would leave holes between the tensors that stay."""
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 18:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


def _bytes_of(tensor: Tensor) -> memoryview:
    return memoryview(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)


def _digest(contents: Json) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}. Restore it from another copy, or load an earlier checkpoint.")


def _flush_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
