"""Graphs, waits and several devices, which only a GPU has."""

import pytest
import torch
from helpers import assert_same, make_params, params_of, through_file, train
from torch import nn

import lowbit
from lowbit.kernels.offloaded import PIECE_BYTES
from lowbit.optim import AdamW8bit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.parametrize("count", [1, 4])
def test_a_cuda_graph_replays_successive_steps(count):
    shapes = [(16, 512), (17, 301), (32, 256), (33,)][:count]
    captured, eager = (train(AdamW8bit(make_params(shapes, device="cuda"), capturable=True), 1) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        graph.replay()
        eager.step()
    assert_same(params_of(captured), params_of(eager))


def test_a_step_never_waits_for_the_gpu_and_uses_each_tensors_own():
    params = [make_params([(64, 512)], device=f"cuda:{index}")[0] for index in range(torch.cuda.device_count())]
    optimizer, expected = train(AdamW8bit(params), 1), train(AdamW8bit(make_params([(64, 512)])), 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected.step()
    assert_same(params[0], params_of(expected)[0])
    assert all(optimizer.state[param]["exp_avg"].device == param.device for param in params)


@needs_two
def test_data_parallel_gives_one_gpus_gradients():
    model, inputs = lowbit.quantize_(nn.Linear(2048, 2048).cuda(), "int12"), torch.randn(8, 2048, device="cuda")
    alone, parallel = (
        torch.autograd.grad(each(inputs).square().sum(), model.weight) for each in (model, nn.DataParallel(model))
    )
    torch.testing.assert_close(parallel, alone, rtol=1e-4, atol=1e-4)


def test_an_offloaded_step_takes_little_device_memory_and_waits_once(monkeypatch):
    params = [nn.Parameter(torch.randn(4096, 4096, device="cuda").bfloat16()) for _ in range(8)]
    optimizer, waits = train(AdamW8bit(params, master_weight_bits=32, offload=True), 2), []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: waits.append(1))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        monkeypatch.undo()
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before < 4 * PIECE_BYTES
    assert len(waits) == 1


def test_a_state_dict_holds_finished_state_before_step_is_called():
    def run(offload):
        param = nn.Parameter(torch.zeros(4096, 4096, device="cuda"))
        optimizer = AdamW8bit([param], offload=offload)
        lowbit.step_in_backward(optimizer, max_norm=1.0)
        param.sum().backward()
        optimizer.step()
        torch.cuda._sleep(1 << 28)  # so that the host runs far ahead
        param.sum().backward()
        return through_file(optimizer.state_dict()["state"])

    assert_same(run(offload=True), run(offload=False))
