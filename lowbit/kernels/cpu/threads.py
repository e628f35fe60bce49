"""Runs a C function on several threads at once, without the GIL."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from lowbit import compat

_function_at = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p))
_ELEMENTS_PER_THREAD = 1 << 15  # less work than this does not pay for waking a thread
_CLAIMS_PER_THREAD = 32


def share_out(elements: int) -> tuple[int, int]:
    """How many threads to use, and how many elements each claims at a time.

    Claims are long, because a core prefetches past the end of its own, and takes those lines from another.
    """
    if elements < 2 * _ELEMENTS_PER_THREAD:
        return 1, _ELEMENTS_PER_THREAD
    threads = max(min(torch.get_num_threads(), elements // _ELEMENTS_PER_THREAD), 1)
    return threads, max(elements // (threads * _CLAIMS_PER_THREAD), _ELEMENTS_PER_THREAD)


def run_on_threads(function: int, argument: int, threads: int, keep_alive: Any) -> None:
    if threads == 1:
        _function_at(function)(argument)
        return

    # PyTorch's own threads spin for a while after each operator, and would compete with any others.
    if parallel := compat.openmp_parallel():
        parallel(function, argument, threads, 0)
        return

    # The default argument keeps the memory alive even if the calling thread is interrupted.
    def work(_: Any = keep_alive) -> None:
        _function_at(function)(argument)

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
