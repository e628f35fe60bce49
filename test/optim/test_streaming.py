"""How offloaded state is pinned, and how it passes through a GPU. Stand-ins play CUDA's part."""

import gc
import io
import mmap
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from devices import LateStream, late_streams
from helpers import assert_same, make_params, params_of, train

import lowbit
from lowbit import compat
from lowbit.kernels import offloaded
from lowbit.kernels.job import Job
from lowbit.optim import AdamW4bit
from lowbit.optim.state import pinning
from lowbit.tensor import access

pytestmark = pytest.mark.filterwarnings("ignore:.*saves nothing")
BUILDERS = {
    "fused": lambda params: AdamW4bit(params, master_weight_bits=32, offload=True),
    "recorded": lambda params: lowbit.quantize_optimizer_(torch.optim.Adamax(params), "8bit", offload=True),
}


def step_late(build, monkeypatch, runs_ahead=None):
    """One step through late streams, beside one without. Returns what both left, and the streams."""
    monkeypatch.setattr(offloaded, "PIECE_BYTES", 1 << 14)
    shapes = [(64, 512), (37, 301), (20_000,)]
    ours, expected = (train(build(make_params(shapes, torch.bfloat16)), 2) for _ in range(2))
    state = [x for x in compat.tensors_in(list(ours.state.values())) if x.dim()]
    vars(ours).pop("_lowbit_plans", None)
    addresses = Job.addresses
    with late_streams(state, runs_ahead) as streams, monkeypatch.context() as patches:
        patches.setattr(Job, "addresses", lambda job, *rest: None if job.is_offloaded else addresses(job, *rest))
        train(ours, 1, 2)
    train(expected, 1, 2)
    return [(params_of(each), each.state_dict()["state"]) for each in (ours, expected)], streams


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("runs_ahead", [None, 0, 1, 2], ids=["none", "kernels", "uploads", "downloads"])
def test_no_order_of_the_streams_changes_a_bit(name, runs_ahead, monkeypatch):
    results, streams = step_late(BUILDERS[name], monkeypatch, runs_ahead)
    assert_same(*results)
    assert all(stream.done == len(stream.queue) > 10 for stream in streams)


def test_a_missing_wait_would_be_noticed(monkeypatch):
    wait = LateStream.wait_event
    monkeypatch.setattr(LateStream, "wait_stream", lambda self, other: wait(self, other.record_event()))
    monkeypatch.setattr(LateStream, "wait_event", lambda *_: None)
    with pytest.raises(AssertionError):
        assert_same(*step_late(BUILDERS["fused"], monkeypatch, runs_ahead=1)[0])


def test_uploads_run_ahead_of_the_kernels(monkeypatch):
    order, copy, launch = [], offloaded._copy, lowbit.kernels.dispatch.run_checked
    monkeypatch.setattr(offloaded, "_copy", lambda *args: order.append("copy") or copy(*args))
    monkeypatch.setattr(lowbit.kernels.dispatch, "run_checked", lambda *a, **k: order.append("run") or launch(*a, **k))
    step_late(BUILDERS["fused"], monkeypatch, runs_ahead=1)
    order = order[order.index("copy") :]
    assert order.index("run") == 3 * 3  # three pieces of three tensors each


@pytest.fixture
def registered(monkeypatch):
    ranges = {}

    def register(address, size, flags):
        assert address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
        assert all(address + size <= start or start + length <= address for start, length in ranges.items())
        ranges[address] = size

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=ranges.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", mock.Mock())
    monkeypatch.setattr(pinning, "_arenas", pinning._Arenas())
    return ranges


def test_hardly_more_is_pinned_than_the_state_holds_and_only_while_it_does(registered):
    shapes = [(1100, 4096), (300, 1100), (4096,), (5, 900)] * 6
    states = [lowbit.QuantizedState.from_tensor(torch.randn(shape), "8bit") for shape in shapes]
    copies = [access.with_buffers(state, pinning.pinned_copy) for state in states]
    assert_same(copies, states)
    buffers = [buffer for copy in copies for buffer in access.stored_blocks(copy).buffers]
    assert all(any(0 <= x.data_ptr() - at <= size - x.nbytes for at, size in registered.items()) for x in buffers)
    assert sum(registered.values()) < 1.1 * sum(buffer.nbytes for buffer in buffers)
    torch.save(copies[2], file := io.BytesIO())
    assert len(file.getvalue()) < 8000  # it is saved without its arena
    del copies, buffers
    gc.collect()
    assert sum(registered.values()) == pinning._SHARED_ARENA
