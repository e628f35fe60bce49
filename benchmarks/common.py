"""Workloads, contenders, timing and tables for the benchmarks."""

import ctypes
import gc
import importlib
import json
import platform
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import lowbit

Factory = Callable[..., torch.optim.Optimizer]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CACHE = Path(__file__).parent / ".cache"

FP32 = "torch AdamW (fused, FP32)"
OURS: dict[str, Factory] = {
    f"lowbit {name}": getattr(lowbit.optim, name) for name in ("AdamW8bit", "AdamWFp8", "AdamW4bit")
}
fused_adamw: Factory = partial(torch.optim.AdamW, fused=True)


def peers() -> dict[str, Factory]:
    """The other libraries' optimizers that are installed and run on this device."""
    wanted = [("torchao", "torchao.optim", name) for name in ("AdamW8bit", "AdamWFp8", "AdamW4bit")]
    wanted += [("bitsandbytes", "bitsandbytes.optim", "AdamW8bit")]
    wanted += [("FlashOptim", "flashoptim", "FlashAdamW")] * (DEVICE.type == "cuda")
    found = {}
    for library, module, name in wanted:
        try:
            found[f"{library} {name}"] = getattr(importlib.import_module(module), name)
        except ImportError:
            print(f"{library} is not installed, so its {name} is left out.")
    return found


def smollm2_shapes(layers: int = 30) -> list[tuple[int, ...]]:
    """The parameters of SmolLM2-135M."""
    attention = [(576, 576), (192, 576), (192, 576), (576, 576)]
    mlp = [(1536, 576), (1536, 576), (576, 1536)]
    return [(49152, 576), *[*attention, *mlp, (576,), (576,)] * layers, (576,)]


def parameters(shapes: Iterable[Sequence[int]], dtype: torch.dtype = torch.float32) -> list[nn.Parameter]:
    params = [nn.Parameter(torch.randn(shape, device=DEVICE).mul_(0.02).to(dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param).mul_(1e-3)
    return params


def all_but_the_head(matmul: str | None, head: nn.Module) -> dict[str, Any]:
    """The arguments of `quantize_` for these products."""
    return {"matmul": matmul, "matmul_filter_fn": lambda layer, _: layer is not head} if matmul else {}


def seconds(call: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def time_ratio(call: Callable[[], Any], baseline: Callable[[], Any], rounds: int = 15) -> float:
    """The median of interleaved ratios, which is steady even where single timings are not."""
    call(), baseline()
    return statistics.median(seconds(call) / seconds(baseline) for _ in range(rounds))


def peak_extra_bytes(call: Callable[[], Any]) -> int:
    """How far memory use rises during `call`: the GPU's allocations, or on Linux the process's resident set."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def bytes_in_use() -> int:
    """The GPU's allocations, or the process's anonymous memory. That leaves out mapped files."""
    gc.collect()
    if DEVICE.type == "cuda":
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    return resident_bytes("RssAnon")


def peak_anonymous_bytes(call: Callable[[], Any]) -> int:
    """The most of `bytes_in_use` during `call`. Linux keeps no peak of it, so a thread samples it."""
    if DEVICE.type == "cuda":
        return bytes_in_use() + peak_extra_bytes(call)
    is_done = threading.Event()

    def watch() -> int:
        peak = 0
        while not is_done.wait(0.0005):
            peak = max(peak, resident_bytes("RssAnon"))
        return peak

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            call()
        finally:
            is_done.set()
    return peak.result()


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Counts a tensor that several parameters share, such as a peer's code table, once."""
    sizes = {}
    for state in optimizer.state.values():
        for value in state.values():
            inner = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else None
            for tensor in [getattr(value, name) for name in inner] if inner else [value]:
                if isinstance(tensor, torch.Tensor):
                    sizes[tensor.data_ptr()] = tensor.nbytes
    return sum(sizes.values())


def keep_for_plots(name: str, figures: object) -> None:
    CACHE.mkdir(exist_ok=True)
    (CACHE / f"{name}.json").write_text(json.dumps(figures))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time."""
    cpu = (
        re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if Path("/proc/cpuinfo").exists() else []
    )
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else (cpu or [platform.processor()])[0]
    print(f"\n{title} ({hardware}, {torch.get_num_threads()} threads, torch {torch.__version__})\n")
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
