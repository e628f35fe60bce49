"""Pickles of whole models name functions and classes by their paths. Those that have moved are found through here."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module that a release had, where its names are now. All paths are inside lowbit.
_SAVE, _SERVE = "pretrained.save_pretrained.save_pretrained", "pretrained.save_pretrained.save_served"
MOVED = {
    "integrations.layouts.bitsandbytes": {"BitsAndBytes": "pretrained.layouts.bitsandbytes.BitsAndBytes"},
    "integrations.layouts.compressed_tensors": {
        "CompressedTensors": "pretrained.layouts.compressed_tensors.CompressedTensors"
    },
    "integrations.layouts.fp8": {"FineGrainedFP8": "pretrained.layouts.fp8.FineGrainedFP8"},
    "integrations.layouts.modelopt": {"ModelOpt": "pretrained.layouts.modelopt.ModelOpt"},
    "integrations.layouts.mxfp4": {"GptOssMXFP4": "pretrained.layouts.mxfp4.GptOssMXFP4"},
    "integrations.load.source": {"Source": "pretrained.load.source.Source"},
    "integrations.methods": {"Method": "pretrained.methods.Method"},
    "integrations.recipe.saving": {"_export": _SERVE, "_save_in_own_dtype": _SERVE},
    "integrations.registry": {"_footprint": "pretrained.adapt._footprint"},
    "integrations.saving": {"save_pretrained": _SAVE},
    "integrations.transformers.config": {"LowbitConfig": "pretrained.load.config.LowbitConfig"},
    "integrations.transformers.quantizer": {
        "LowbitQuantizer": "pretrained.load.quantizer.LowbitQuantizer",
        "_save_pretrained": _SAVE,
    },
    "integrations.transposed": {"_show": "pretrained.methods.nothing", "_hide": "pretrained.methods.nothing"},
}


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        own = name.removeprefix("lowbit.")
        is_known = own != name and any(f"{each}.".startswith(f"{own}.") for each in MOVED)
        return ModuleSpec(name, self, is_package=True) if is_known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, path in MOVED.get(module.__name__.removeprefix("lowbit."), {}).items():
            home, _, own = path.rpartition(".")
            setattr(module, name, getattr(importlib.import_module(f"lowbit.{home}"), own))


sys.meta_path.append(_Finder())
