"""What a GPU does and a CPU hides: copies that copy and arrive late, a thread for each device, its own arithmetic."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from lowbit.ir import Op
from lowbit.kernels import dispatch, offloaded, reference
from lowbit.kernels.job import buffers_of
from lowbit.tensor import access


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


class LateStream:
    """Work waits in its queue until something that depends on it has to run."""

    current = None

    def __init__(self, *_):
        self.queue, self.done = [], 0

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.queue.append(lambda: event[0].run_until(event[1]))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.queue[self.done - 1]()

    def __enter__(self):
        self._outer, LateStream.current = LateStream.current, self

    def __exit__(self, *_):
        LateStream.current = self._outer


@contextlib.contextmanager
def late_streams(host_tensors, runs_ahead=None):
    """Stands for CUDA in `kernels/offloaded.py`. Yields the current stream, and then those for uploads and downloads.

    Nothing runs until the end, when the host waits for the current stream. Or one stream runs as early as it can.
    """
    streams, copy, run = [LateStream() for _ in range(3)], offloaded._copy, dispatch.run_checked
    on_host = {x.untyped_storage().data_ptr() for each in host_tensors for x in buffers_of(access.operand_of(each))}

    def queued(function):
        def call(*args, **kwargs):
            stream = LateStream.current
            stream.queue.append(lambda: function(*args, **kwargs))
            if runs_ahead is not None and stream is streams[runs_ahead]:
                stream.run_until(len(stream.queue))

        return call

    with (
        streams[0],
        mock.patch.object(offloaded, "is_pinned_for", lambda x, _: x.untyped_storage().data_ptr() in on_host),
        mock.patch.object(offloaded, "_streams", return_value=streams[1:]),
        mock.patch.object(offloaded, "_copy", queued(copy)),
        mock.patch.object(dispatch, "run_checked", queued(run)),
        mock.patch.object(torch.cuda, "current_stream", return_value=streams[0]),
        mock.patch.object(torch.cuda, "stream", lambda stream: stream),
    ):
        yield streams
    with torch.no_grad():
        streams[0].run_until(len(streams[0].queue))
