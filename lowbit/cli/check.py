"""Checks an installation. Paste its output into a bug report."""

import argparse
import importlib.metadata
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import lowbit
from lowbit import compat
from lowbit.kernels.backends import BACKEND_NAMES, Backend, backend_for, use_backend
from lowbit.optim import AdamW4bit, AdamW8bit, AdamWFp8

_CPU = torch.device("cpu")
_CASES: dict[str, tuple[Callable[..., torch.optim.Optimizer], torch.dtype, str | None, int | None]] = {
    "AdamW8bit, FP32 weights": (AdamW8bit, torch.float32, None, None),
    "AdamWFp8, BF16 weights with masters": (AdamWFp8, torch.bfloat16, None, 32),
    "AdamW4bit, int12 weights": (AdamW4bit, torch.bfloat16, "int12", None),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKEND_NAMES, help="check only this back end")
    parser.add_argument("--require-fused", action="store_true", help="exit with 3 if any device would be slow")


def main(arguments: argparse.Namespace) -> int:
    requested = arguments.backend

    print(f"lowbit {lowbit.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{package} {_version(package)}" for package in ("torch", "numba", "triton")))
    devices = _devices()
    for device in devices:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        print(f"{device} ({name}) uses the {_backend(device).name} back end")
    slow = {device: _backend(device).why_slow for device in devices if not _backend(device).is_fused}

    available = [(name, device) for name in BACKEND_NAMES for device in devices if _backend(device, name).name == name]
    chosen = [(name, device) for name, device in available if requested in (None, name)]
    if not chosen:
        print(f"The {requested} back end is not available. Triton needs a GPU, or TRITON_INTERPRET=1.")
        return 2
    failures = sum(_check(name, device) for name, device in chosen)
    print()
    for device, cause in slow.items():
        print(f"SLOW: {device} steps with plain PyTorch, because {cause or 'LOWBIT_BACKEND says so'}.")
    if failures:
        print(f"{failures} checks FAILED")
        return 1
    print("The results are right, and the step is slow" if slow else "All checks passed")
    return 3 if slow and arguments.require_fused else 0


def _devices() -> list[torch.device]:
    devices = [_CPU, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    devices += [torch.device("xpu", index) for index in range(torch.xpu.device_count())]
    return devices + [torch.device("mps")] * torch.backends.mps.is_available()


def _backend(device: torch.device, name: str | None = None) -> Backend:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the summary says the same
        return backend_for(device, name)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "is not installed"


def _check(name: str, device: torch.device) -> int:
    print(f"\n{name} back end on {device}")
    with use_backend(name):
        checks: dict[str, Callable[[], bool]] = {"close to torch.optim.AdamW": lambda: _tracks_stock(device)}
        if name != "reference":
            checks |= {f"{case}: the reference's bits": lambda case=case: _matches(case, device) for case in _CASES}
        failures = sum(not _report(*check) for check in checks.items())
        if not failures:
            is_slow = name == "reference" or (name, device) == ("triton", _CPU)
            _print_step_time(device, 1 << 16 if is_slow else 1 << 24)
    return failures


def _report(label: str, check: Callable[[], bool]) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "One of lowbit's Triton kernels")
            outcome = "ok" if check() else "MISMATCH"
    except Exception as error:
        outcome = f"FAILED: {error}"
    print(f"  {label}: {outcome}", flush=True)
    return outcome == "ok"


def _trained(build: Any, device: torch.device, dtype: torch.dtype = torch.float32, format: str | None = None) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(17, 304, generator=generator).mul(0.01).to(device, dtype)
    param = nn.Parameter(lowbit.quantize(values, format) if format else values)
    optimizer = build([param])
    for _ in range(3):
        param.grad = torch.randn(param.shape, generator=generator).to(device, dtype)
        optimizer.step()
    return lowbit.full_precision_state_dict(nn.ParameterList([param]), optimizer)["0"]


def _matches(case: str, device: torch.device) -> bool:
    cls, dtype, format, bits = _CASES[case]
    actual = _trained(lambda params: cls(params, master_weight_bits=bits), device, dtype, format)
    with use_backend("reference"):
        return torch.equal(actual, _trained(lambda params: cls(params, master_weight_bits=bits), _CPU, dtype, format))


def _tracks_stock(device: torch.device) -> bool:
    start, stock = (_trained(lambda params, lr=lr: torch.optim.AdamW(params, lr), _CPU) for lr in (0.0, 1e-3))
    return bool((_trained(AdamW8bit, device) - stock).norm() < 0.05 * (stock - start).norm())


def _print_step_time(device: torch.device, size: int) -> None:
    param = nn.Parameter(torch.zeros(size // 1024, 1024, device=device))
    param.grad = torch.randn_like(param)
    has_fused = device.type == "cuda" or (device == _CPU and compat.TORCH_VERSION >= (2, 4))
    optimizers = AdamW8bit([param]), torch.optim.AdamW([param], fused=has_fused)

    def milliseconds(optimizer: torch.optim.Optimizer) -> float:
        start = time.perf_counter()
        optimizer.step()
        param[0, 0].item()  # waits for the device
        return 1e3 * (time.perf_counter() - start)

    ours, stock = map(statistics.median, zip(*([milliseconds(each) for each in optimizers] for _ in range(5))))
    print(f"  step on {size:,} parameters: AdamW8bit {ours:.2f} ms, {'fused ' * has_fused}AdamW {stock:.2f} ms")
