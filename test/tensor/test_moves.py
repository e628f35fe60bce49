"""Quantized weights under what moves, replicates or compiles a model."""

import copy
from unittest import mock

import pytest
import torch
from helpers import WEIGHT_FORMATS, assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit import compat
from lowbit.tensor import access


def build(format="fp8", dtype=torch.float32):
    model = nn.Sequential(nn.Embedding(64, 128), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 64))
    model[3].weight = model[0].weight
    return lowbit.quantize_(model.to(dtype), format, lambda module, _: isinstance(module, nn.Linear | nn.Embedding))


TOKENS = torch.arange(8)


class Calls(TorchDispatchMode):
    """The named arguments of each operator that reaches plain tensors. A CPU has no `record_stream` to run."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(each, lowbit.QuantizedTensor) for each in types):
            return NotImplemented
        self.seen.append(compat.named_arguments(op, args, kwargs or {}))
        return None if op is torch.ops.aten.record_stream.default else op(*args, **(kwargs or {}))


@pytest.mark.parametrize("format", ["nf4", "int12"])
def test_non_blocking_reaches_every_buffer(format):
    weight = lowbit.quantize(torch.randn(4, 128), format)
    count, target = len(access.stored_blocks(weight).buffers), weight.clone()
    with Calls() as calls:
        weight.to("meta", non_blocking=True)
        target.copy_(weight, non_blocking=True)
    assert [call.get("non_blocking") for call in calls.seen if "self" in call] == [True] * 2 * count


def test_record_stream_reaches_every_buffer_and_does_nothing_else():
    model = build("int12")
    lowbit.quantize_gradients_(model, "8bit")
    model(TOKENS).sum().backward()
    for tensor in (model[1].weight, model[1].weight.grad, lowbit.QuantizedState.from_tensor(torch.ones(4, 9), "4bit")):
        with Calls() as calls, torch.no_grad():
            tensor.record_stream(torch.Stream(stream_id=0, device_index=0, device_type=1))
        assert [id(call["self"]) for call in calls.seen] == list(map(id, access.stored_blocks(tensor).buffers))


def test_bytes_that_were_moved_in_place_say_where_they_are():
    """DCP's stager copies the objects around the buffers, and swaps only the tensors inside."""
    packed = access.stored_blocks(lowbit.quantize(torch.randn(4, 128), "fp8"))
    assert packed.device.type == "cpu"
    staged = copy.deepcopy(packed, {id(buffer): buffer.to("meta") for buffer in packed.buffers})
    assert staged.device.type == "meta"


@pytest.mark.parametrize("format", ["fp8", "int12"])
@pytest.mark.parametrize("compiles", ["the model", "each layer"])
def test_module_compile_gives_eagers_results(format, compiles):
    torch._dynamo.reset()
    eager = build(format)
    compiled = copy.deepcopy(eager)
    for module in [compiled] if compiles == "the model" else compiled:
        module.compile(backend="aot_eager")
    for model in (eager, compiled):
        optimizer = lowbit.optim.AdamW8bit(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(TOKENS).square().mean().backward()
            optimizer.step()
    assert_same(compiled.state_dict(), eager.state_dict())


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
@pytest.mark.parametrize("tool", ["cpu_offload", "dispatch_model"])
def test_accelerate_offloads_the_codes_and_brings_them_back(tool, format):
    accelerate, seen = pytest.importorskip("accelerate"), []
    model = build(format, torch.bfloat16)
    expected = model(TOKENS)
    model[1].forward = lambda x: seen.append(model[1].weight) or nn.Linear.forward(model[1], x)
    if tool == "cpu_offload":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:  # accelerate offloads nothing if it computes on the string "cpu"
        gpu = torch.device("cpu")
        accelerate.dispatch_model(model, {"0": gpu, "1": "cpu", "2": "cpu", "3": gpu}, main_device=gpu)
    for _ in range(2):
        assert_same(model(TOKENS), expected)
        assert model[1].weight.is_meta
    assert [weight.format for weight in seen] == [format] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_offloading_to_disk_is_right_and_says_that_it_saves_nothing(dtype, tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), build(dtype=dtype)
    expected = model(TOKENS)
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk", "2": "cpu", "3": "cpu"}, offload_dir=tmp_path)
    with pytest.warns(UserWarning, match="replaced by a plain one"):
        assert_same(model(TOKENS), expected)


@pytest.mark.parametrize("has_bias", [False, True])
def test_data_parallels_replicas_stay_quantized_and_pass_gradients_back(has_bias):
    def broadcast(tensors, devices, buffer_size):  # PyTorch's C++ reads their memory
        assert all(each.data_ptr() for each in tensors)
        return [tensors, [each.clone() for each in tensors]]

    torch.manual_seed(0)
    model, inputs = lowbit.quantize_(nn.Linear(128, 64, has_bias).bfloat16(), "fp8"), torch.randn(4, 128).bfloat16()
    model(inputs).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()  # so that the exact values differ from the served ones
    with mock.patch.object(torch._C, "_broadcast_coalesced", broadcast, create=True):
        for params in nn.parallel.comm.broadcast_coalesced(list(model.parameters()), [0, 1]):
            assert_same([each.detach() for each in params], [each.detach() for each in model.parameters()])
            outputs = nn.functional.linear(inputs, *params), model(inputs)
            assert_same(*outputs)
            assert_same(*(torch.autograd.grad(each.square().sum(), model.weight) for each in outputs))
