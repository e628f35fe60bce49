"""Finds the metadata and the tensors in a GGUF file.

The `gguf` package's reader makes an array for each token, and trusts every count in the header. So it takes seconds on
a sound file, and any amount of memory on a damaged one. Here each count is checked against the file's size.
"""

import math
import mmap
import os
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from lowbit.formats.layout import ceil_div
from lowbit.pretrained.gguf.blocks import ENCODINGS, PLAIN_TYPES

LARGEST_HEADER = 1 << 26  # bytes. A vocabulary of a quarter of a million tokens takes about a fifth of this
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}  # `struct`'s letter, by GGUF's type of value
_STRING, _ARRAY = 8, 9
_MOST_ENTRIES = 1 << 16


class Stored(NamedTuple):
    kind: str  # its type, such as "Q4_K"
    shape: tuple[int, ...]  # in PyTorch's order
    start: int  # in the file
    size: int


class Container:
    """One file. It keeps the header's bytes, so an export needs the file no more."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, _stamp(path)
        self.size, self._position = self._stamp[0], 0
        self.metadata: dict[str, Any] = {}  # an array stands here as a tuple with only its length
        self.tensors: dict[str, Stored] = {}
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                self.header = data[: self._parse(data)]
        except (ValueError, struct.error) as error:
            raise ValueError(f"{path} is damaged, or is no GGUF file: {error}. Download it again.") from error

    @property
    def is_unchanged(self) -> bool:
        return self.path.exists() and _stamp(self.path) == self._stamp

    def read(self, name: str) -> Tensor:
        """A tensor's bytes, in its shape but for the last dimension."""
        stored = self.tensors[name]
        data = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(stored.start)
            if file.readinto(data.numpy().data) != stored.size:
                raise ValueError(f"{self.path} has shrunk while it was read. Download it again.")
        return data.view(*stored.shape[:-1], -1)

    def _parse(self, data: mmap.mmap) -> int:
        """Returns where the tensors' data starts."""
        if self._take(data, 4) != b"GGUF":
            raise ValueError('it does not start with "GGUF"')
        if (version := self._number(data, "I")) not in (2, 3):
            raise NotImplementedError(
                f"{self.path} has GGUF's version {version}, and lowbit reads little-endian 2 and 3."
            )
        tensors, entries = self._number(data, "Q"), self._number(data, "Q")
        if max(tensors, entries) > _MOST_ENTRIES:
            raise ValueError(f"it claims {tensors} tensors and {entries} entries of metadata")
        for _ in range(entries):
            key = self._text(data)
            self.metadata[key] = self._value(data, self._number(data, "I"))
        found = [self._tensor(data) for _ in range(tensors)]
        if type(alignment := self.metadata.get("general.alignment", 32)) is not int or not 0 < alignment <= 1 << 16:
            raise ValueError(f"its alignment is {alignment!r}")
        end = start = ceil_div(self._position, alignment) * alignment
        for name, stored in sorted(found, key=lambda each: each[1].start):
            if name in self.tensors or start + stored.start != ceil_div(end, alignment) * alignment:
                raise ValueError(f"{name!r} is not where the tensor before it ends")
            self.tensors[name], end = stored._replace(start=start + stored.start), start + stored.start + stored.size
        if found and end > self.size:
            raise ValueError(f"it ends after {self.size:,} of {end:,} bytes")
        return start

    def _tensor(self, data: mmap.mmap) -> tuple[str, Stored]:
        name, dims = self._text(data), self._number(data, "I")
        if not 0 < dims <= 4:
            raise ValueError(f"{name!r} has {dims} dimensions")
        shape = tuple(self._number(data, "Q") for _ in range(dims))[::-1]
        number, start = self._number(data, "I"), self._number(data, "Q")
        kind = {each.value: each.name for each in gguf.GGMLQuantizationType}.get(number, f"number {number}")
        if kind not in (*ENCODINGS, *PLAIN_TYPES):
            known = ", ".join([*ENCODINGS, *PLAIN_TYPES])
            raise NotImplementedError(f"lowbit cannot train {name!r}, whose type is {kind}. Take a file with {known}.")
        elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        if shape[-1] % elements or not all(shape):
            raise ValueError(f"{name!r} has the shape {shape}, which is no whole blocks of {kind}")
        return name, Stored(kind, shape, start, math.prod(shape) // elements * size)

    def _value(self, data: mmap.mmap, kind: int) -> Any:
        if kind == _STRING:
            return self._text(data)
        if kind in _NUMBERS:
            return self._number(data, _NUMBERS[kind])
        items, count = (self._number(data, "I"), self._number(data, "Q")) if kind == _ARRAY else (kind, 0)
        if items != _STRING and items not in _NUMBERS:
            raise ValueError(f"a value has the type {items}")
        if items in _NUMBERS or count > 1 << 21:
            self._take(data, count * (struct.calcsize(_NUMBERS[items]) if items in _NUMBERS else LARGEST_HEADER))
        for _ in range(count if items == _STRING else 0):
            self._take(data, self._number(data, "Q"))
        return (count,)

    def _text(self, data: mmap.mmap) -> str:
        return self._take(data, self._number(data, "Q")).decode(errors="replace")

    def _number(self, data: mmap.mmap, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self._take(data, struct.calcsize(letter)))[0]

    def _take(self, data: mmap.mmap, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        if self._position > min(self.size, LARGEST_HEADER):
            raise ValueError(f"its header runs past the end of the file, or past {LARGEST_HEADER >> 20} MiB")
        return data[start : self._position]


def _stamp(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def part_names(name: str, count: int) -> list[str]:
    """Those of a model that is split into `count` files."""
    stem = match[1] if (match := SPLIT_NAME.fullmatch(name)) else name[: -len(".gguf")]
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)] if count > 1 else [name]
