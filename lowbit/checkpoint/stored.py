"""A saved tensor, from which any rank can read its own shard."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lowbit import compat
from lowbit.checkpoint import folder
from lowbit.checkpoint.manifest import Json
from lowbit.checkpoint.records import put_together
from lowbit.formats.dtypes import dtype_named
from lowbit.formats.layout import Layout
from lowbit.tensor import QuantizedTensor, access
from lowbit.tensor.transposed import swapped


class Stored:
    """In each method, `like` is a tensor whose sharding the result takes. The default is the whole tensor."""

    def __init__(self, files: folder.DataFiles, entry: Json) -> None:
        self._files, self._chunks = files, entry["chunks"]
        self.shape = torch.Size(entry["shape"])
        plain = [chunk["buffers"]["values"]["dtype"] for chunk in self._chunks if not chunk["quantized"]]
        self.dtype = dtype_named(plain[0]) if plain else torch.float32
        self.has_residual = any("residual" in chunk["buffers"] for chunk in self._chunks)

    def verify(self, like: Tensor | None = None) -> None:
        for item in self._overlaps(like):
            chunk = self._chunks[item.storage_index.index]
            with self._files.opened(chunk["file"]) as file:
                for place in chunk["buffers"].values():
                    folder.verify(file, place)

    def read(self, like: Tensor | None = None) -> Tensor:
        """On the CPU. It stays quantized unless new shard edges cut through blocks: then it is exact in FP32."""
        sizes, overlaps = self._box(like).sizes, self._overlaps(like)
        result = None
        for item in overlaps:
            source = self._read_chunk(self._chunks[item.storage_index.index])
            if source.shape == item.lengths == sizes:
                return source
            if result is None:
                keeps_blocks = isinstance(source, QuantizedTensor) and self._has_whole_rows(sizes)
                result = self._zeros(source if keeps_blocks else None, sizes)
            target = result
            for dim, length in enumerate(item.lengths):
                source = source.narrow(dim, item.storage_offsets[dim], length)
                target = target.narrow(dim, item.dest_offsets[dim], length)
            target.copy_(source)
        return self._zeros(None, sizes) if result is None else result

    def read_chunks(self) -> list[tuple[list[int], Tensor]]:
        """Each saved shard, after its offsets."""
        self.verify()
        return [(chunk["offsets"], self._read_chunk(chunk)) for chunk in self._chunks]

    def _has_whole_rows(self, sizes: torch.Size) -> bool:
        shapes = [sizes, *(torch.Size(chunk["sizes"]) for chunk in self._chunks)]
        return all(shape[1:] == self.shape[1:] for shape in shapes) and Layout.of((2, *self.shape[1:])).rows == 2

    def _zeros(self, model: Any, sizes: torch.Size) -> Tensor:
        if model is None:
            return torch.zeros(sizes, dtype=self.dtype, device="cpu")
        return access.zeros_like(model, sizes)

    def _read_chunk(self, chunk: Json) -> Tensor:
        with self._files.opened(chunk["file"]) as file:
            buffers = {name: folder.read(file, place) for name, place in chunk["buffers"].items()}
        return put_together(buffers, chunk["quantized"])

    def _box(self, like: Tensor | None) -> ChunkStorageMetadata:
        whole = torch.Size([0] * len(self.shape)), self.shape
        return ChunkStorageMetadata(*(whole if like is None else compat.shard_box(like)))

    def _overlaps(self, like: Tensor | None) -> list[Any]:
        box = self._box(like)
        chunks = [
            ChunkStorageMetadata(torch.Size(chunk["offsets"]), torch.Size(chunk["sizes"])) for chunk in self._chunks
        ]
        saved = TensorStorageMetadata(TensorProperties(self.dtype), self.shape, chunks)
        return create_read_items_for_chunk_list("", saved, [box]) if box.sizes.numel() else []


class SwappedStored(Stored):
    """A tensor that was saved with its last two dimensions swapped. Shards are cut along an earlier one."""

    def __init__(self, stored: Stored) -> None:
        self._stored, self.dtype, self.has_residual = stored, stored.dtype, stored.has_residual
        self.shape = torch.Size([*stored.shape[:-2], *stored.shape[:-3:-1]])

    def verify(self, like: Tensor | None = None) -> None:
        self._stored.verify(self._swapped(like))

    def read(self, like: Tensor | None = None) -> Tensor:
        return swapped(self._stored.read(self._swapped(like)))

    def _swapped(self, like: Tensor | None) -> Tensor | None:
        if like is None or not compat.is_dtensor(like):
            return None
        return compat.shard_like(like, torch.empty(compat.local(like).shape, device="meta").mT, self._stored.shape)
