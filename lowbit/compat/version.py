"""Which release of PyTorch this is."""

import os
from collections.abc import Callable
from typing import Any, cast

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def require_version(version: tuple[int, int], feature: str) -> None:
    if version > TORCH_VERSION:
        raise RuntimeError(
            f"{feature} needs PyTorch {version[0]}.{version[1]}, and this is {torch.__version__}. Upgrade it."
        )


def environment_reader(name: str) -> Callable[[], str | None]:
    """`os.environ.get` raises and catches an error for a variable that is not set, which is slow for each launch."""
    key, stored = os.environ.encodekey(name), cast(Any, os.environ)._data
    return lambda: os.environ[name] if key in stored else None
