"""The short way from `F.linear` gives what PyTorch gives for the decoded weight."""

import contextlib

import pytest
import torch
from helpers import assert_same
from torch import nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lowbit


def layers(dtype=torch.float32):
    ours, stock = lowbit.quantize_(nn.Linear(128, 24, dtype=dtype), "int12"), nn.Linear(128, 24, dtype=dtype)
    stock.load_state_dict({"weight": ours.weight.dequantize(), "bias": ours.bias})
    return ours, stock


def results(layer, call, inputs):
    output = call(layer, inputs).relu_()
    return output, torch.autograd.grad(output.float().square().sum(), [inputs, *layer.parameters()])


def in_autocast(layer, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(inputs)


CALLS = {
    "plain": lambda layer, x: layer(x),
    "autocast": in_autocast,
    "checkpoint": lambda layer, x: checkpoint(lambda x: layer(x.sin()).sin(), x, use_reentrant=False),
    "keywords": lambda layer, x: linear(x, weight=layer.weight, bias=layer.bias),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", [(128,), (5, 128), (2, 3, 128), (0, 128)])
def test_outputs_and_gradients_are_stock_pytorchs(call, shape):
    inputs = torch.randn(shape, requires_grad=True)
    assert_same(*(results(layer, CALLS[call], inputs) for layer in layers()))


def test_no_operator_is_dispatched_to_the_weight(monkeypatch):
    layer, seen = layers()[0], []
    monkeypatch.setattr(lowbit.QuantizedTensor, "_handler_for", seen.append)
    results(layer, CALLS["checkpoint"], torch.randn(5, 128, requires_grad=True))
    assert seen == []


@pytest.mark.parametrize("counts_forward", [False, True])
def test_a_mode_around_one_pass_does_not_upset_a_checkpoint(counts_forward):
    inputs, found = torch.randn(5, 128, requires_grad=True), []
    for layer in layers():
        counter = FlopCounterMode(display=False)
        with counter if counts_forward else contextlib.nullcontext():
            loss = CALLS["checkpoint"](layer, inputs).sum()
        with contextlib.nullcontext() if counts_forward else counter:
            loss.backward()
        found.append((counter.get_total_flops(), layer.weight.grad))
    assert_same(*found)


def test_second_derivatives():
    inputs, found = torch.randn(5, 128, requires_grad=True), []
    for layer in layers():
        (slope,) = torch.autograd.grad(layer(inputs).square().sum(), inputs, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [inputs, layer.weight]))
    torch.testing.assert_close(*found)


def test_a_weight_that_changes_before_backward_is_noticed():
    layer = layers()[0]
    loss = layer(torch.randn(5, 128, requires_grad=True)).sum()
    nn.init.zeros_(layer.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_another_subclass_keeps_its_class():
    class Tagged(torch.Tensor):
        pass

    inputs = torch.randn(5, 128).as_subclass(Tagged)
    ours, stock = (layer(inputs) for layer in layers())
    assert type(ours) is Tagged
    assert ours.equal(stock)
