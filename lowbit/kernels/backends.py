"""Which back end serves which device."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from lowbit.kernels.job import Job, Located
from lowbit.kernels.program import Program


class Backend(NamedTuple):
    name: str
    launch: Callable[[Program, Sequence[Located]], None]
    can_run: Callable[[Program, torch.device, Job], bool]
    launch_strided: Callable[[Program, Job], bool]  # returns whether it could

    @property
    def is_fused(self) -> bool:
        return self.name != "reference"


BACKEND_NAMES = ("cpu", "triton", "reference")
_FUSED_BACKENDS = {"cpu": "cpu", "cuda": "triton"}  # by device type; ROCm devices are "cuda" too
_requested: ContextVar[str | None] = ContextVar("lowbit_backend", default=None)


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Override the choice of back end in this thread. `None` leaves it as it is."""
    token = _requested.set(name or _requested.get())
    try:
        yield
    finally:
        _requested.reset(token)


def backend_for(device: torch.device, name: str | None = None) -> Backend:
    return _choose(device.type, name or _requested.get() or os.environ.get("LOWBIT_BACKEND") or None)


@functools.cache
def _choose(device_type: str, requested: str | None) -> Backend:
    if requested not in (None, *BACKEND_NAMES):
        raise ValueError(f"Unknown back end {requested!r}. Set LOWBIT_BACKEND to one of {', '.join(BACKEND_NAMES)}.")
    if requested == "reference":
        return _load("reference")
    if requested == "triton" and device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return _load("triton")
    if device_type not in _FUSED_BACKENDS:
        return _fall_back(f"lowbit has no fused kernel for {device_type} tensors")
    try:
        return _load(_FUSED_BACKENDS[device_type])
    except (ImportError, AttributeError) as error:  # it is missing, or too old
        return _fall_back(f"lowbit cannot load its fused kernels for {device_type} tensors ({error})")


def _fall_back(cause: str) -> Backend:
    warnings.warn(
        f"{cause}, and uses plain PyTorch, which is much slower. Set LOWBIT_BACKEND=reference to accept that.",
        stacklevel=1,
    )
    return _load("reference")


def _load(name: str) -> Backend:
    module = importlib.import_module(f"lowbit.kernels.{name}")
    can_run = getattr(module, "can_run", lambda *_: True)
    return Backend(name, module.launch, can_run, getattr(module, "launch_strided", lambda *_: False))
