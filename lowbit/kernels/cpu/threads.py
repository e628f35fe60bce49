"""Runs a C function on several threads at once, without the GIL."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lowbit import compat

_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_on_threads(function: int, argument: int, threads: int, keep_alive: Any) -> None:
    # PyTorch's own threads spin for a while after each operator, and would compete with any others.
    parallel = compat.openmp_parallel() if threads > 1 else None
    if parallel:
        parallel(function, argument, threads, 0)
        return

    # The default argument keeps the memory alive even if the calling thread is interrupted.
    def work(_: Any = keep_alive) -> None:
        _FUNCTION(function)(argument)

    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=os.cpu_count(), thread_name_prefix="lowbit")
