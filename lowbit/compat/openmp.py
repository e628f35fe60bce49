"""PyTorch's own pool of CPU threads."""

import ctypes
import functools
import os
from typing import Any

import torch

_IMPORTING_PROCESS = os.getpid()


def openmp_parallel() -> Any:
    """`GOMP_parallel` of the OpenMP runtime that PyTorch uses, if it has one. Its threads do not survive a fork."""
    return _find_openmp_parallel() if os.getpid() == _IMPORTING_PROCESS else None


@functools.cache
def _find_openmp_parallel() -> Any:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    try:
        return signature(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    except (AttributeError, OSError):
        return None
