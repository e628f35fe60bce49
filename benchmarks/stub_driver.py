"""Triton's real compiler and launch path, behind a driver that only counts. It needs no GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from lowbit.kernels import backends
from lowbit.kernels import triton as backend


class StubDriver:
    def __init__(self) -> None:
        self.launches = self.loads = self.uploads = 0
        self.is_capturing = False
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
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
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
        return 1, 1, 32, 0, 1024


@contextmanager
def stubbed_triton() -> Iterator[StubDriver]:
    """CPU tensors take the Triton back end. Nothing is computed, so the first-use check runs and is then overruled."""
    driver, check, choose = StubDriver(), backend.trial.agrees_with_reference, backends._load
    triton.runtime.driver.set_active(driver)
    replacements = [
        (backends, "_choose", lambda device, requested: choose("reference" if requested == "reference" else "triton")),
        (backend.trial, "agrees_with_reference", lambda *arguments: check(*arguments) or True),
        (backend, "_is_capturing", lambda device: driver.is_capturing),
        (backend, "_upload", driver.upload),
    ]
    with ExitStack() as patches:
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield driver
