"""The files of a checkpoint: a manifest, and a data folder with one file of raw bytes for each rank.

A save fills a new data folder and then replaces the manifest, so the previous save stays whole until then.
"""

import errno
import math
import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from lowbit.checkpoint.manifest import MANIFEST, Json, damaged, serialize, version_of
from lowbit.formats.dtypes import dtype_name, dtype_named

_READ_SIZE = 1 << 22
_MOST_OPEN_FILES = 256  # a process may often open only 1024
# Many network and FUSE file systems cannot sync a directory, and say so with one of these.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


class DataFiles:
    """Keeps the files that it has read open, because an open file stays readable when a newer save deletes it."""

    def __init__(self, root: Path, closing: ExitStack) -> None:
        self._root, self._closing = root, closing
        self._open: dict[str, BinaryIO] = {}

    @contextmanager
    def opened(self, name: str) -> Iterator[BinaryIO]:
        if name not in self._open and len(self._open) < _MOST_OPEN_FILES:
            self._open[name] = self._closing.enter_context((self._root / name).open("rb"))
        if name in self._open:
            yield self._open[name]
        else:
            with (self._root / name).open("rb") as file:
                yield file


def append(file: BinaryIO, tensor: Tensor) -> Json:
    """Write a contiguous CPU tensor, and return where it is."""
    data, start = _bytes_of(tensor), file.tell()
    file.write(data)
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "start": start, "crc32": zlib.crc32(data)}


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def commit(root: Path, data_folder: str, contents: Json) -> None:
    """Make a data folder the checkpoint, by filling its draft of the manifest and moving that into place."""
    draft = root / data_folder / MANIFEST
    with draft.open("r+b") as file:  # never creates it: a draft that is gone means that the data is gone too
        file.write(serialize(contents, version_of(contents)))
        flush(file)
    flush_folder(root / data_folder)
    draft.replace(root / MANIFEST)
    flush_folder(root)


def check_sizes(root: Path, contents: Json) -> None:
    for name, size in contents["files"].items():
        if not (root / name).is_file():
            raise FileNotFoundError(
                f"{root / name} is missing. Copy the whole checkpoint, to where every rank sees it. "
                "If a newer save has just replaced it, load again."
            )
        if (found := (root / name).stat().st_size) != size:
            raise damaged(root / name, f"it has {found} bytes instead of {size}")


def verify(file: BinaryIO, place: Json) -> None:
    left, checksum = math.prod(place["shape"]) * dtype_named(place["dtype"]).itemsize, 0
    file.seek(place["start"])
    while data := file.read(min(left, _READ_SIZE)):
        left, checksum = left - len(data), zlib.crc32(data, checksum)
    if left or checksum != place["crc32"]:
        raise damaged(file.name, f"the checksum of the tensor at byte {place['start']} is wrong")


def read(file: BinaryIO, place: Json) -> Tensor:
    tensor = _transient(place["shape"], dtype_named(place["dtype"]))
    file.seek(place["start"])
    if file.readinto(_bytes_of(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
        raise damaged(file.name, "it ends early")
    return tensor


def _transient(shape: list[int], dtype: torch.dtype) -> Tensor:
    """Large buffers get pages of their own. On the heap they would leave holes between the tensors that stay."""
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 18:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


def _bytes_of(tensor: Tensor) -> memoryview:
    return memoryview(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)


def flush_folder(path: Path) -> None:
    if os.name != "posix":
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
