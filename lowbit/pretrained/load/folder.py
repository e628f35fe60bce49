"""The files of a model's folder, which may be on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from lowbit.pretrained.layouts import modelopt
from lowbit.pretrained.layouts.interface import Config

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
GPTQ_FILE = "quantize_config.json"
LAYOUT_FILES = (modelopt.CONFIG_FILE, GPTQ_FILE)  # older folders have their quantization's config only there
_SIDE_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "preprocessor_config.json", "tiktoken.model"),
    *("spiece.model", "sentencepiece.bpe.model", "tekken.json", "chat_template.json", "video_preprocessor_config.json"),
    *("processor_config.json", *LAYOUT_FILES),
)


class Folder:
    def __init__(self, name: str | os.PathLike[str], hub_options: dict[str, Any]) -> None:
        name = os.path.expanduser(name)
        if not os.path.exists(name) and name.startswith((os.sep, ".")):
            raise FileNotFoundError(f"There is no folder {name}. Name a model's folder, or its name on the hub.")
        name = os.path.dirname(name) or "." if os.path.isfile(name) and Path(name).name == "config.json" else name
        self.name, self._hub_options = os.path.abspath(name) if os.path.exists(name) else name, hub_options
        if (config_file := self.find("config.json")) is None:
            if self.find("adapter_config.json"):
                raise ValueError(f"{name} is an adapter. Load its base, and then use peft.PeftModel.from_pretrained.")
            if files := sorted(Path(name).glob("*.gguf")):
                raise FileNotFoundError(f"{name} has only GGUF files. Name one, as with gguf_file={files[0].name!r}.")
            raise FileNotFoundError(f"{name} has no config.json. Name a model's folder, or pass its subfolder.")
        self.config, self._place = read_json(config_file), config_file.parent

    def find(self, file: str) -> Path | None:
        from transformers.utils import cached_file

        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self._hub_options)
        return None if found is None else Path(found)

    def quantization(self) -> Config | None:
        """Its settings, wherever it has them."""
        for config in (self.config, self.config.get("text_config") or {}):
            if found := config.get("quantization_config") or config.get("compression_config"):
                return {"quant_method": "compressed-tensors"} | found if "config_groups" in found else found
        for file, method in zip(LAYOUT_FILES, ("modelopt", "gptq")):
            if path := self.find(file):
                return {"quant_method": method} | read_json(path)
        return None

    def side_files(self) -> dict[str, Path]:
        """The tokenizer, the processors and the model's own code, which is copied and never run."""
        from transformers.dynamic_module_utils import get_relative_imports

        files = {file: path for file in _SIDE_FILES if (path := self.find(file))}
        files |= {f"{x.parent.name}/{x.name}": x for x in self._place.glob("additional_chat_templates/*.jinja")}
        configs = [self.config, *(read_json(path) for file, path in files.items() if file.endswith("r_config.json"))]
        pending = [path.stem for path in self._place.glob("*.py")] + [x for each in configs for x in _modules_in(each)]
        while pending:
            file = f"{pending.pop()}.py"
            if file not in files and file.removesuffix(".py").isidentifier() and (path := self.find(file)):
                files[file] = path
                pending += get_relative_imports(path)
        return files

    def weight_files(self, stem: str) -> list[Path]:
        """Empty if it has no safetensors."""
        named = self.config.get("transformers_weights")
        index = self.find(named or f"{stem}.safetensors.index.json")
        if index is None or index.suffix != ".json":
            return [path] if (path := index or self.find(f"{stem}.safetensors")) else []
        files = sorted(set(read_json(index)["weight_map"].values()))
        paths: dict[str, Any] = {file: self.find(file) if Path(file).name == file else None for file in files}
        if missing := [file for file, path in paths.items() if path is None]:
            raise FileNotFoundError(f"{self.name} lacks {missing[0]}. Download it again.")
        return list(paths.values())


def _modules_in(config: Config) -> list[str]:
    named = config.get("auto_map") or {}
    entries = named.values() if isinstance(named, dict) else [named]
    return [x.partition(".")[0] for each in entries for x in ([each] if isinstance(each, str) else each) if x]


def read_json(path: Path) -> Config:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is no valid JSON ({error}). Restore it.") from error
