"""An export's config.json is its source's, with what has changed since. Older readers need the source's own keys."""

import copy
import json
from pathlib import Path
from typing import Any

from lowbit.pretrained.layouts.interface import Config

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_OWN_KEYS = (*_QUANTIZATION_KEYS, "transformers_version", "dtype")


def keep_source_keys(path: Path, source: Config, config_class: Any, keeps_quantization: bool) -> None:
    """Rewrites the file that transformers has saved, unless the source's keys cannot say the same."""

    def as_read(content: Config) -> Config:
        read = config_class.from_dict(_without(content, _QUANTIZATION_KEYS))
        return _without(json.loads(read.to_json_string(use_diff=False)), _OWN_KEYS)

    saved = json.loads(path.read_bytes())
    is_same_class = not set(saved.get("architectures") or ()).isdisjoint(source.get("architectures") or ())
    if not is_same_class and saved.get("model_type") != source.get("model_type"):
        return
    merged = _without(source, ("transformers_weights", *_QUANTIZATION_KEYS * (not keeps_quantization)))
    _apply_changes(merged, as_read(source), as_read(saved))
    _set_dtype(merged, saved["dtype"])
    if "quantization_config" in saved and not keeps_quantization:
        merged["quantization_config"] = saved["quantization_config"]
    if as_read(merged) == as_read(saved):
        path.write_text(json.dumps(merged, indent=2, sort_keys=True) + "\n")


def _without(config: Config, keys: tuple[str, ...]) -> Config:
    kept = {key: value for key, value in config.items() if key not in keys}
    return {key: _without(x, keys) if _is_part(key, x) else copy.deepcopy(x) for key, x in kept.items()}


def _is_part(key: str, value: Any) -> bool:
    """Whether it is the config of a part of the model, such as `text_config`."""
    return isinstance(value, dict) and key.endswith("_config") and key not in _QUANTIZATION_KEYS


def _apply_changes(target: Config, before: Config, after: Config) -> None:
    for key, value in after.items():
        if _is_part(key, value) and all(isinstance(each.get(key), dict) for each in (target, before)):
            _apply_changes(target[key], before[key], value)
        elif key not in before or before[key] != value:
            target[key] = value
            for older in ("rope_theta", "rope_scaling") if key == "rope_parameters" else ():
                target.pop(older, None)


def _set_dtype(config: Config, dtype: str, is_whole: bool = True) -> None:
    keys = [key for key in ("dtype", "torch_dtype") if key in config]
    config.update(dict.fromkeys(keys or ["dtype"] * is_whole, dtype))
    for key, value in config.items():
        if _is_part(key, value):
            _set_dtype(value, dtype, is_whole=False)
