"""A published folder's tensors, and what an export needs in order to give the same form back.

Reading is strict. Each tensor is used by the model, or is carried to the export because it changes no value, or is
refused by name.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from lowbit.formats.schemes import Scheme, storage_for
from lowbit.pretrained.layouts import layout_for
from lowbit.pretrained.layouts.interface import Parts, PublishedLayout, key_of, name_of, refuse
from lowbit.pretrained.load.folder import Folder
from lowbit.pretrained.safetensors_writer import DTYPES
from lowbit.tensor import QuantizedWeight, access
from lowbit.tensor.matrices import as_weight, storage_of

ATTRIBUTE = "_lowbit_source"  # of a model
# They describe how a server rounds activations and the KV cache. lowbit rounds neither, and writes them back unchanged.
_ACTIVATION_SCALE = re.compile(r"(input|output|activation|q|k|v|kv)_(scale|zero_point|global_scale|scale_ub)")
_REFUSED_KEYS = {"weight_g_idx": "reordered groups (g_idx)", "pre_quant_scale": "AWQ's scales (pre_quant_scale)"}
_QUANTIZED_KEY = re.compile(r"\.(weight_scale(_inv)?|weight_packed|qweight|weight\.absmax|SCB|\w+_proj_blocks)$")


class _Watched(Parts):
    """Notes which parts a layout reads."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.unread = set(parts)

    def __getitem__(self, suffix: str) -> Tensor:
        self.unread.discard(suffix)
        return super().__getitem__(suffix)


class Source:
    """Opening one reads the config and the files' headers, and raises if lowbit could not load the weights."""

    def __init__(self, name: str | os.PathLike[str], stem: str, hub_options: dict[str, Any]) -> None:
        """`stem` is the name of the weights' file, without its ending."""
        folder = Folder(name, hub_options)
        self.name, self.config, self.side_files = folder.name, folder.config, folder.side_files()
        self.quantization = folder.quantization()
        self.layout = layout_for(self.quantization) if self.quantization and not self.is_packed else None
        self.files: dict[str, Path] = {}  # by key, here and in the next two
        self.headers: dict[str, Tensor] = {}  # on the meta device
        self.kept: dict[str, Tensor] = {}
        self.metadata: dict[str, Any] = {}  # by file name
        self.schemes: dict[str, Scheme] = {}  # by each quantized weight's plain name, here and in the next
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.loaded: set[str] = set()
        self._read_headers([] if self.is_packed else folder.weight_files(stem))
        if self.layout and not self.headers:
            raise FileNotFoundError(f"{self.name} lacks {stem}.safetensors. Download it again.")
        if self.layout:
            self._check_weights(self.layout)
        elif key := next(filter(_QUANTIZED_KEY.search, self.headers), None):
            raise ValueError(f"{self.name} has {key!r}, and its config.json has no quantization_config. Restore that.")

    @property
    def is_packed(self) -> bool:
        """Whether lowbit wrote it with `save_pretrained`."""
        return (self.quantization or {}).get("quant_method") == "lowbit"

    def _read_headers(self, paths: list[Path]) -> None:
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    self.metadata[path.name] = file.metadata()
                    for key in file.keys():  # noqa: SIM118
                        part, self.files[key] = file.get_slice(key), path
                        if part.get_dtype() not in DTYPES:
                            refuse(f"{key!r}, whose dtype is {part.get_dtype()}")
                        self.headers[key] = torch.empty(part.get_shape(), dtype=DTYPES[part.get_dtype()], device="meta")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error}). Download it again.") from error

    def _check_weights(self, layout: PublishedLayout) -> None:
        for key in self.headers:
            if (ending := key.rpartition(".")[2]) in _REFUSED_KEYS:
                refuse(f"a checkpoint with {_REFUSED_KEYS[ending]}")
            if _ACTIVATION_SCALE.fullmatch(ending):
                self.kept[key] = self.read(key)
        marked = (name_of(key, marker) for key in self.headers for marker in layout.markers)
        for name in dict.fromkeys(name for name in marked if name and name.endswith((".weight", "_proj"))):
            if layout.is_quantized(self.parts_of(name)):
                self._check_weight(layout, name)
        for key in self.plain_keys():
            is_weight = key.endswith((".weight", "_proj", "_packed", "_scales", ".qzeros"))
            if is_weight and not _is_float(self.headers[key]):
                raise self._damage(key, ValueError(f"it is {self.headers[key].dtype}, and its other parts are missing"))
        if not self.schemes:
            raise ValueError(f"{self.name} has the config of {layout.name}, and no weight in that layout. Restore it.")

    def _check_weight(self, layout: PublishedLayout, name: str) -> None:
        small = [key_of(name, x) for x in self.parts_of(name) if layout.is_small(x, self.parts_of(name))]
        self.kept |= {key: self.read(key) for key in small}
        parts = _Watched(self.parts_of(name))
        with self._reading(name):
            matrices, shape = layout.read(parts, name.removesuffix(".weight"))
            try:
                storage_for(matrices.scheme, shape, matrices.size)
            except ValueError as error:
                refuse(f"{name!r}, because {error}")
            storage_of(matrices, shape)
        self.schemes[name], self.shapes[name] = matrices.scheme, tuple(shape)
        for suffix in parts.unread:
            self.kept[key] = part = self.read(key := key_of(name, suffix))
            if not layout.changes_nothing(suffix, part, matrices.scheme):
                refuse(f"{key!r}, for which the scheme that the config gives this layer has no use")

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotImplementedError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError, IndexError) as error:
            raise self._damage(name, error) from error

    def _damage(self, name: str, error: Exception) -> ValueError:
        cause = f"its part {error} is missing" if isinstance(error, KeyError) else error
        return ValueError(f"{name!r} in {self.name} is damaged, or its config is: {cause}. Download it again.")

    def check_unused(self) -> None:
        """Once the model has taken its tensors. A module that the model lacks, such as a draft head, is carried."""
        used = {name.rpartition(".")[0] for name in self.loaded if name.endswith((".weight", "_proj"))}
        around = {module.rpartition(".")[0] for module in used}
        for key in (key for key in self.plain_keys() if key not in self.loaded):
            module, _, ending = key.rpartition(".")
            module = module.partition(".weight")[0]
            scales_a_neighbour = ending == "scales" and module.rpartition(".")[0] in around
            if (module in used or scales_a_neighbour) and not (ending == "bias" and not self.read(key).any()):
                refuse(f"{key!r}, which may change a layer's result, and for which the model has no use")

    def parts_of(self, name: str) -> Parts:
        """The large ones are on the meta device."""
        keys = {suffix: key_of(name, suffix) for suffix in (self.layout.suffixes if self.layout else ())}
        return {suffix: self.kept.get(key, self.headers[key]) for suffix, key in keys.items() if key in self.headers}

    def part_keys(self) -> dict[str, str]:
        """The name of the quantized weight that each such key belongs to."""
        return {key_of(name, suffix): name for name in self.schemes for suffix in self.parts_of(name)}

    def plain_keys(self) -> list[str]:
        taken = self.part_keys().keys() | self.kept.keys()
        return [key for key in self.headers if key not in taken]

    def names(self) -> list[str]:
        """Of all its tensors, as a plain folder would have them."""
        return [*self.schemes, *self.plain_keys()]

    def read(self, key: str) -> Tensor:
        """A copy, so that the file does not stay mapped."""
        with safetensors.safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key).clone()

    def load(self, name: str, dtype: torch.dtype) -> Tensor:
        """A quantized weight that appears as `dtype`, or a plain tensor as it is."""
        if name not in self.schemes or self.layout is None:
            return self.read(name)
        parts = {x: self.read(key_of(name, x)) if part.is_meta else part for x, part in self.parts_of(name).items()}
        with self._reading(name):
            weight = as_weight(*self.layout.read(parts, name.removesuffix(".weight")), dtype)
            _check_values(weight, name)
        return weight

    def take(self, name: str, dtype: torch.dtype) -> Tensor:
        """`load`, for the model."""
        self.loaded.add(name)
        return self.load(name, dtype)


def _check_values(weight: QuantizedWeight, name: str) -> None:
    packed = access.stored_blocks(weight)
    if packed.scales.is_floating_point() and (packed.scales < 0).any():
        refuse(f"{name!r}, which has negative scales")
    is_nvfp4 = weight.format == "nvfp4"
    if not packed.has_valid_scales() or (is_nvfp4 and (packed.scales.max() > 126 or not packed.buffers[2].all())):
        raise ValueError("it has scales that are negative or not finite")
    if weight.format in ("fp8", "mxfp8") and (packed.codes | 0x80).max() == 0xFF:
        raise ValueError("it holds NaN")


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1
