"""Triton's real compiler and launch path, behind a driver that only counts. It needs no GPU."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

from lowbit.kernels import backends
from lowbit.kernels import triton as backend
from lowbit.kernels.library import few_rows

SM_90 = GPUTarget("cuda", 90, 32)


class StubDriver:
    def __init__(self, target: GPUTarget) -> None:
        self.launches = self.loads = self.uploads = 0
        self.is_capturing = False
        self._target = target
        self.utils = SimpleNamespace(
            load_binary=self._load,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self._target

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        types = list(source.signature.values())
        if set(types) != {"i64"}:
            raise TypeError(f"Any int64 may be passed to a kernel, and this one was compiled for {types}.")

        def launch(*arguments: Any) -> None:
            own = arguments[9:]  # after the grid, the stream, the function, two kinds of metadata and two hooks
            if len(own) != len(types) or not all(type(each) is int for each in own) or not 0 < arguments[0] < 1 << 31:
                raise TypeError(f"A kernel of {len(types)} integers cannot run {arguments[0]} times with {own}.")
            self.launches += 1

        return launch

    def upload(self, tensor: Any, device: Any) -> Any:
        if self.is_capturing:
            raise RuntimeError("A captured graph would read host memory that is gone.")
        self.uploads += 1
        return tensor

    def _load(self, *arguments: Any) -> tuple[int, ...]:
        if self.is_capturing:
            raise RuntimeError("CUDA cannot load a kernel while a graph is being captured.")
        self.loads += 1
        return (1, 1, 32, 0, 1024)[: 5 if backend.jit.VERSION >= (3, 4) else 4]


class HostWaits(TorchFunctionMode):
    """Lists the calls that would make the host wait, if the tensors were on a GPU."""

    _WAITS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "nonzero", "__bool__", "__float__", "__int__"}

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += self._WAITS & {getattr(function, "__name__", "")}
        return function(*args, **(kwargs or {}))


@contextmanager
def stub_driver(target: GPUTarget = SM_90) -> Iterator[StubDriver]:
    driver = StubDriver(target)
    with mock.patch.dict(vars(triton.runtime.driver)):
        triton.runtime.driver.set_active(driver)
        yield driver


@contextmanager
def stubbed_triton(target: GPUTarget = SM_90) -> Iterator[StubDriver]:
    """CPU tensors take the Triton back end. Nothing is computed, so the first-use check runs and is then overruled."""
    check = backend.trial.agrees_with_reference

    def choose(device: torch.device, requested: str | None) -> backends.Backend:
        return backends._load("reference" if requested == "reference" else "triton")

    with ExitStack() as patches:
        driver = patches.enter_context(stub_driver(target))
        replacements = [
            (backends, "_choose", choose),
            (backend.trial, "agrees_with_reference", lambda *arguments: check(*arguments) or True),
            (few_rows, "agrees_with_reference", lambda *_: True),
            (few_rows, "_launch_for", functools.cache(few_rows._launch_for.__wrapped__)),
            (backend, "_is_capturing", lambda device: driver.is_capturing),
            (backend, "_upload", driver.upload),
            (backend, "_kernels", {}),
            (backend, "_entry_launcher", functools.cache(backend._entry_launcher.__wrapped__)),
        ]
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield driver
