"""Which back end serves which device."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels.job import Job
from lowbit.kernels.product import Launch, Product
from lowbit.kernels.program import Program
from lowbit.notices import warn_once

Scalars = np.ndarray | torch.Tensor  # FP32, with a row for each job. A tensor is on the jobs' device


class Backend(NamedTuple):
    """Each function says, by a false result, if it cannot do what it is asked. It has then changed nothing."""

    name: str
    launch: Callable[[Program, Job, Sequence[int]], bool]  # one job, given the addresses of its buffers
    launch_strided: Callable[[Program, Job], bool]
    bind: Callable[[Program, torch.device, np.ndarray], Callable[[Scalars], None] | None]  # a table of entries
    # For a program without scalars or noise that runs again and again. The result takes the buffers' addresses.
    prepare: Callable[[Program, Layout, torch.device], Callable[[list[int]], bool]] | None
    product_launch: Callable[[Product, torch.device], Launch] | None
    why_slow: str | None = None  # set where the reference stands in for a fused back end

    @property
    def is_fused(self) -> bool:
        return self.name != "reference"


BACKEND_NAMES = ("cpu", "triton", "reference")
_FUSED_BACKENDS = {"cpu": "cpu", "cuda": "triton"}  # by device type; ROCm devices are "cuda" too
_requested: ContextVar[str | None] = ContextVar("lowbit_backend", default=None)
_from_environment = compat.environment_reader("LOWBIT_BACKEND")


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Override the choice of back end in this thread. `None` leaves it as it is."""
    token = _requested.set(name or _requested.get())
    try:
        yield
    finally:
        _requested.reset(token)


def requested_backend() -> str | None:
    return _requested.get() or _from_environment() or None


def backend_for(device: torch.device, name: str | None = None) -> Backend:
    return _choose(device, name or requested_backend())


@functools.cache
def _choose(device: torch.device, requested: str | None) -> Backend:
    device_type = device.type
    if requested not in (None, *BACKEND_NAMES):
        raise ValueError(f"Unknown back end {requested!r}. Set LOWBIT_BACKEND to one of {', '.join(BACKEND_NAMES)}.")
    if requested == "reference" or device_type == "meta":
        return _load("reference")
    if requested == "triton" and device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return _load("triton")
    if device_type not in _FUSED_BACKENDS:
        return _fall_back(f"lowbit has no fused kernel for {device_type} tensors")
    try:
        module = importlib.import_module(f"lowbit.kernels.{_FUSED_BACKENDS[device_type]}")
        obstacle = getattr(module, "obstacle", lambda _: None)(device)
    except (ImportError, AttributeError) as error:  # it is missing, or too old
        obstacle = f"{error}; docs/devices.md says what each device needs"
    if obstacle:
        return _fall_back(f"lowbit cannot load its fused kernels for {device_type} tensors ({obstacle})")
    return _load(_FUSED_BACKENDS[device_type])


def _fall_back(cause: str) -> Backend:
    warn_once(f"{cause}, and uses plain PyTorch, which is much slower. Set LOWBIT_BACKEND=reference to accept that.")
    return _load("reference")._replace(why_slow=cause)


@functools.cache
def _load(name: str) -> Backend:
    module = importlib.import_module(f"lowbit.kernels.{name}")
    launch_strided, bind = getattr(module, "launch_strided", lambda *_: False), getattr(module, "bind", lambda *_: None)
    return Backend(
        name,
        module.launch,
        launch_strided,
        bind,
        *(getattr(module, each, None) for each in ("prepare", "product_launch")),
    )
