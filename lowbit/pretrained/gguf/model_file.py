"""A model in one or several GGUF files: its config, and each of its parameters in the model's own order."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from lowbit.formats.schemes import Storage
from lowbit.pretrained.gguf import architectures, blocks
from lowbit.pretrained.gguf.architectures import ROPE_FACTORS, Place, refuse
from lowbit.pretrained.gguf.container import Container, part_names
from lowbit.tensor import access


class ModelFile:
    """Opening one reads only the headers, and raises if lowbit could not load the weights or write them back."""

    def __init__(self, path: Path, find: Any = None) -> None:
        """`find(name)` gives the path of another part, if that may have to be downloaded."""
        first = Container(path)
        if type(count := first.metadata.get("split.count") or 1) is not int or not 0 < count < 1 << 16:
            raise ValueError(f"{path} is damaged: it claims to be split into {count!r} files. Download it again.")
        paths = [find(name) if find else path.with_name(name) for name in part_names(path.name, count)]
        if missing := [
            name for name, each in zip(part_names(path.name, count), paths) if not Path(each or "").is_file()
        ]:
            raise FileNotFoundError(f"{path} is one of {count} files, and {missing[0]} is missing. Download it too.")
        self.parts = [first if Path(each) == path else Container(Path(each)) for each in paths]
        self.name, self._part_of = str(self.parts[0].path), {name: part for part in self.parts for name in part.tensors}
        self.tensors = {name: part.tensors[name] for name, part in self._part_of.items()}
        self.kept = {name: self._part_of[name].read(name) for name in self.tensors.keys() & {ROPE_FACTORS}}
        metadata = self.parts[0].metadata
        try:
            self.config = architectures.config_of(metadata, self.tensors, lambda x: self._as_values(x, self.kept[x]))
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(self.config)
        except NotImplementedError:
            raise
        except Exception as error:  # transformers has errors of its own for sizes that do not fit each other
            raise self._damage(f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from error
        self.model_class, self.places = type(model), architectures.places_of(metadata["general.architecture"], model)
        self.shapes = {name: tuple(param.shape) for name, param in model.named_parameters()}
        self._check_tensors()

    def _check_tensors(self) -> None:
        for name, (keys, _, shift) in self.places.items():
            if missing := [key for key in keys if key not in self.tensors]:
                raise self._damage(f"it lacks {missing[0]!r}")
            shape, stored = self.shapes[name], [self.tensors[key] for key in keys]
            expected = (shape[0], shape[1] // len(keys), shape[2]) if len(keys) > 1 else shape
            if wrong := [key for key, each in zip(keys, stored) if each.shape != expected]:
                raise self._damage(f"{wrong[0]!r} has the shape {self.tensors[wrong[0]].shape}, and not {expected}")
            if len({each.kind for each in stored}) > 1:
                refuse(f"different types for {' and '.join(keys)}")
            if stored[0].kind in blocks.ENCODINGS and (shift or len(shape) < 2):
                refuse(f"a quantized {keys[0]}")
        if unused := self.tensors.keys() - {key for each in self.places.values() for key in each.names} - {*self.kept}:
            refuse(f"the tensor {min(unused)!r}")

    def _damage(self, cause: str) -> ValueError:
        return ValueError(f"{self.name} is damaged: {cause}. Download it again.")

    def kind_of(self, name: str) -> str:
        return self.tensors[self.places[name].names[0]].kind

    def storage_of(self, name: str) -> Storage | None:
        """None for a plain tensor."""
        return Storage(encoding) if (encoding := blocks.ENCODINGS.get(self.kind_of(name))) else None

    def load(self, name: str, dtype: torch.dtype) -> Tensor:
        """A quantized weight or a plain tensor, in `dtype`."""
        place, data = self.places[name], self.read(name)
        if not self.storage_of(name):
            return self.plain_values(name, data).to(dtype)
        packed = blocks.from_blocks(data, self.kind_of(name), self.shapes[name])
        if not packed.has_valid_scales():
            raise self._damage(f"{place.names[0]!r} has scales that are not finite")
        return access.weight_over(packed, self.shapes[name], dtype)

    def read(self, name: str) -> Tensor:
        """A parameter's bytes, with the rows in the model's order."""
        parts = [self._part_of[key].read(key) for key in self.places[name].names]
        return _reordered(
            torch.cat(parts, 1) if parts[1:] else parts[0], self.places[name], self.shapes[name][0], False
        )

    def is_readable(self, name: str) -> bool:
        return all(self._part_of[key].is_unchanged for key in self.places[name].names)

    def plain_values(self, name: str, data: Tensor) -> Tensor:
        values, shift = self._as_values(self.places[name].names[0], data), self.places[name].shift
        return values.float() - shift if shift else values

    def in_file(self, name: str, data: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Undoes `read`."""
        place = self.places[name]
        data = _reordered(data.reshape(*self.shapes[name][:-1], -1), place, self.shapes[name][0], to_file=True)
        return zip(place.names, data.chunk(2, 1) if place.names[1:] else [data])

    def _as_values(self, key: str, data: Tensor) -> Tensor:
        return data.view(blocks.PLAIN_TYPES[self.tensors[key].kind])


def _reordered(data: Tensor, place: Place, rows: int, to_file: bool) -> Tensor:
    """llama.cpp rotates neighbouring rows of a head together, and transformers rows that are half a head apart."""
    if not place.heads:
        return data
    halves = (place.heads, 2, -1) if to_file else (place.heads, -1, 2)
    return data.view(rows, -1).unflatten(0, halves).transpose(1, 2).reshape(data.shape)
