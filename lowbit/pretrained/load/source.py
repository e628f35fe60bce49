"""A published folder: what its files hold, and what an export needs in order to give the same form back."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from lowbit.formats.schemes import Scheme
from lowbit.pretrained.layouts import layout_for, modelopt
from lowbit.pretrained.layouts.interface import Config, Parts, PublishedLayout, refuse
from lowbit.pretrained.safetensors_writer import DTYPES
from lowbit.tensor import QuantizedWeight, access
from lowbit.tensor.matrices import as_weight, storage_of

ATTRIBUTE = "_lowbit_source"  # of a model
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# They describe how a server rounds activations and the KV cache. lowbit rounds neither, and writes them back unchanged.
_ACTIVATION_SCALES = (
    *(
        f"{side}_{kind}"
        for side in ("input", "output", "q", "k", "v")
        for kind in ("scale", "zero_point", "global_scale")
    ),
    *("activation_scale", "kv_scale"),
)
_REFUSED_KEYS = {
    "weight_g_idx": "reordered groups (g_idx)",
    "pre_quant_scale": "AWQ's scales",
    "qweight": "GPTQ or AWQ",
}
_SIDE_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "preprocessor_config.json"),
    *("spiece.model", "sentencepiece.bpe.model", "tekken.json", "chat_template.json", "video_preprocessor_config.json"),
    *("processor_config.json", modelopt.CONFIG_FILE),
)


class Source:
    """Opening one reads the config and the files' headers, and raises if lowbit could not load the weights."""

    def __init__(self, name: str | os.PathLike[str], stem: str, hub_options: dict[str, Any]) -> None:
        """`stem` is the name of the weights' file, without its ending."""
        name = os.path.expanduser(name)
        if not os.path.exists(name) and name.startswith((os.sep, ".")):
            raise FileNotFoundError(f"There is no folder {name}. Name a model's folder, or its name on the hub.")
        self.name = os.path.abspath(name) if os.path.exists(name) else os.fspath(name)
        if self.name.lower().endswith(".gguf") or (os.path.isdir(name) and _has_only_gguf(Path(name))):
            refuse("GGUF")

        def find(file: str) -> Path | None:
            from transformers.utils import cached_file

            found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **hub_options)
            return None if found is None else Path(found)

        if (config_file := find("config.json")) is None:
            if find("adapter_config.json"):
                raise ValueError(f"{name} is an adapter. Load its base, and then use peft.PeftModel.from_pretrained.")
            raise FileNotFoundError(f"{name} has no config.json. Name a model's folder, or pass its subfolder.")
        self.config = _read_json(config_file)
        self.side_files = {file: path for file in _SIDE_FILES if (path := find(file))}
        templates = config_file.parent.glob("additional_chat_templates/*.jinja")
        self.side_files |= {f"{path.parent.name}/{path.name}": path for path in templates}
        self.quantization: Config | None = (self.config.get("text_config") or {}).get("quantization_config")
        self.quantization = self.config.get("quantization_config") or self.quantization
        self.layout = self._layout()
        self.files: dict[str, Path] = {}  # by key, here and in the next two
        self.headers: dict[str, Tensor] = {}  # on the meta device
        self.kept: dict[str, Tensor] = {}
        self.metadata: dict[str, Any] = {}  # by file name
        self.schemes: dict[str, Scheme] = {}  # by each quantized weight's plain name, here and in the next
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.loaded: set[str] = set()
        if self.layout or (
            not self.is_packed and (find(f"{stem}.safetensors.index.json") or find(f"{stem}.safetensors"))
        ):
            self._read_headers(_weight_files(find, stem, self.name))
        if self.layout:
            self._check_weights(self.layout)

    @property
    def is_packed(self) -> bool:
        """Whether lowbit wrote it with `save_pretrained`."""
        return (self.quantization or {}).get("quant_method") == "lowbit"

    def _layout(self) -> PublishedLayout | None:
        if self.quantization:
            return None if self.is_packed else layout_for(self.quantization)
        file = self.side_files.get(modelopt.CONFIG_FILE)
        return None if file is None else modelopt.ModelOpt(_read_json(file))

    def _read_headers(self, paths: list[Path]) -> None:
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    self.metadata[path.name] = file.metadata()
                    for key in file.keys():  # noqa: SIM118
                        part, self.files[key] = file.get_slice(key), path
                        self.headers[key] = torch.empty(part.get_shape(), dtype=DTYPES[part.get_dtype()], device="meta")
            except (safetensors.SafetensorError, KeyError) as error:
                raise ValueError(f"{path} is damaged ({error}). Download it again.") from error

    def _check_weights(self, layout: PublishedLayout) -> None:
        for key in self.headers:
            if (ending := key.rpartition(".")[2]) in _REFUSED_KEYS:
                refuse(f"a checkpoint with {_REFUSED_KEYS[ending]}")
            if ending in _ACTIVATION_SCALES:
                self.kept[key] = self.read(key)
        marked = (key.removesuffix(x) for key in self.headers for x in layout.markers if key.endswith(x))
        for name in (name for name in marked if name.endswith((".weight", "_proj"))):
            small = (suffix for suffix in self.parts_of(name) if layout.is_small(suffix, self.parts_of(name)))
            self.kept |= {name + suffix: self.read(name + suffix) for suffix in small}
            try:
                matrices, shape = layout.read(self.parts_of(name))
                storage_of(matrices, shape)
            except (ValueError, KeyError, TypeError, RuntimeError) as error:
                raise self._damage(name, error) from error
            self.schemes[name], self.shapes[name] = matrices.scheme, tuple(shape)
        for key in self.plain_keys():
            if key.endswith((".weight", "_proj", "_packed", "_scales")) and not _is_float(self.headers[key]):
                raise self._damage(key, ValueError(f"it is {self.headers[key].dtype}, and its other parts are missing"))
        if not self.schemes:
            raise ValueError(f"{self.name} has the config of {layout.name}, and no weight in that layout. Restore it.")

    def _damage(self, name: str, error: Exception) -> ValueError:
        cause = f"its part {error} is missing" if isinstance(error, KeyError) else error
        return ValueError(f"{name!r} in {self.name} is damaged, or in a form that lowbit cannot hold: {cause}.")

    def parts_of(self, name: str) -> Parts:
        """The large ones are on the meta device."""
        keys = {suffix: name + suffix for suffix in (self.layout.suffixes if self.layout else ())}
        return {suffix: self.kept.get(key, self.headers[key]) for suffix, key in keys.items() if key in self.headers}

    def plain_keys(self) -> list[str]:
        taken = {name + suffix for name in self.schemes for suffix in self.parts_of(name)} | self.kept.keys()
        return [key for key in self.headers if key not in taken]

    def read(self, key: str) -> Tensor:
        """A copy, so that the file does not stay mapped."""
        with safetensors.safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key).clone()

    def load(self, name: str, dtype: torch.dtype) -> Tensor:
        """A quantized weight that appears as `dtype`, or a plain tensor as it is."""
        self.loaded.add(name)
        if name not in self.schemes or self.layout is None:
            return self.read(name)
        try:
            parts = {suffix: self.read(name + suffix) if x.is_meta else x for suffix, x in self.parts_of(name).items()}
            weight = as_weight(*self.layout.read(parts), dtype)
            _check_values(weight)
        except ValueError as error:
            raise self._damage(name, error) from error
        return weight


def _check_values(weight: QuantizedWeight) -> None:
    packed = access.stored_blocks(weight)
    is_nvfp4 = weight.format == "nvfp4"
    if not packed.has_valid_scales() or (is_nvfp4 and (packed.scales.max() > 126 or not packed.buffers[2].all())):
        raise ValueError("it has scales that are negative or not finite")
    if weight.format in ("fp8", "mxfp8") and (packed.codes | 0x80).max() == 0xFF:
        raise ValueError("it holds NaN")


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _has_only_gguf(folder: Path) -> bool:
    return any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin"))


def _read_json(path: Path) -> Config:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is no valid JSON ({error}). Restore it.") from error


def _weight_files(find: Any, stem: str, name: str) -> list[Path]:
    index = find(f"{stem}.safetensors.index.json")
    files = sorted(set(_read_json(index)["weight_map"].values())) if index else [f"{stem}.safetensors"]
    paths: dict[str, Any] = {file: find(file) if Path(file).name == file else None for file in files}
    if missing := [file for file, path in paths.items() if path is None]:
        raise FileNotFoundError(f"{name} lacks {missing[0]}. Download it again.")
    return list(paths.values())
