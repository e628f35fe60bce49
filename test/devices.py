"""What a GPU does and a CPU hides: copies that copy and arrive late, a thread for each device, its own arithmetic."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from lowbit.ir import Op
from lowbit.kernels import reference


def _is_called_from(function_name):
    return sys._getframe(2).f_code.co_name == function_name


def real_copies(function_name):
    """`.to(device)` in that function copies, as it does between two devices."""
    to = torch.Tensor.to

    def copying(tensor, *args, **kwargs):
        return to(tensor, *args, **kwargs | ({"copy": True} if _is_called_from(function_name) else {}))

    return mock.patch.object(torch.Tensor, "to", copying)


@contextlib.contextmanager
def late_copies(function_name):
    """What that function copies to the host is NaN until somebody waits for the current stream."""
    to, pending = torch.Tensor.to, []

    class Stream(torch.cpu.Stream):
        def synchronize(self):
            while pending:
                torch.Tensor.copy_(*pending.pop())

    def copying(tensor, *args, **kwargs):
        if not (_is_called_from(function_name) and "non_blocking" in kwargs):
            return to(tensor, *args, **kwargs)
        pending.append((torch.full_like(tensor, torch.nan), tensor))
        return pending[-1][0]

    with mock.patch.object(torch.Tensor, "to", copying), mock.patch.object(torch.cpu, "current_stream", Stream):
        yield


def backward_in_threads(losses):
    """As autograd does for a model that spans several GPUs."""
    start, interval = threading.Barrier(len(losses)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(losses)) as pool:
            list(pool.map(lambda loss: (start.wait(), loss.backward()), losses))
    finally:
        sys.setswitchinterval(interval)


EXACT = dict(reference._OPERATIONS)


def _vendor(nan_bits):
    nan = torch.tensor(nan_bits, dtype=torch.int32).view(torch.float32)

    def with_own_nan(operation):
        return lambda *args: torch.where(x.isnan(), nan, x) if (x := operation(*args)).is_floating_point() else x

    rules = {op: with_own_nan(EXACT[op]) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQRT, Op.FMA)}
    rules |= {Op.MIN: with_own_nan(torch.minimum), Op.MAX: with_own_nan(torch.maximum)}  # either's NaN stays
    rules |= {Op.LIMIT: with_own_nan(lambda x, limit: x.clamp(-limit, limit))}
    # A GPU's conversion saturates and makes NaN zero, where x86's gives the lowest integer.
    return rules | {Op.TRUNCATE: lambda x: x.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()}


VENDORS = {"NVIDIA": _vendor(0x7FFFFFFF), "AMD and Arm": _vendor(0x7FC00000), "x86": _vendor(-0x400000)}


def launcher_with(rules, program):
    """Stands for a device's kernel, which is the reference with other rules of arithmetic."""

    def launch(jobs):
        with mock.patch.dict(reference._OPERATIONS, rules):
            for job in jobs:
                reference.launch(program, job, [])

    return launch
