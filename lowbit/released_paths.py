"""Pickles of whole models name functions and classes by their paths. Those that have moved are found through here."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module that a release had, where its names are now. All paths are inside lowbit.
MOVED = {
    "integrations.transposed": {"_show": "integrations.methods.nothing", "_hide": "integrations.methods.nothing"},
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
