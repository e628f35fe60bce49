"""State in host memory. Without a GPU these run on the lazy device, whose copies are real ones."""

import pytest
import torch
from helpers import assert_same, train
from torch import nn

import lowbit
from lowbit import compat, quantize_optimizer_
from lowbit.optim import AdamW4bit, SGDFp8

OPTIMIZERS = {
    "AdamW4bit": AdamW4bit,
    "SGD": lambda params, **options: SGDFp8(params, momentum=0.9, **options),
    "fused": lambda params, **options: quantize_optimizer_(torch.optim.Adam(params), "8bit", **options),
    "chunks": lambda params, **options: quantize_optimizer_(torch.optim.Adadelta(params), "8bit", **options),
    "fp32": lambda params, **options: quantize_optimizer_(torch.optim.RMSprop(params), "fp32", **options),
    "whole": lambda params, **options: quantize_optimizer_(
        torch.optim.Adamax(params), "8bit", granularity="parameter", **options
    ),
}


def start(name, device, weights="fp32", **options):
    torch.manual_seed(0)
    model = nn.Linear(130, 33)
    model.to(device, torch.bfloat16 if weights == "bf16" else torch.float32)
    if weights == "int8":
        lowbit.quantize_(model, weights, preserve_init=True)
    return model, OPTIMIZERS[name](model.parameters(), master_weight_bits=None if weights == "fp32" else 32, **options)


def held(optimizer):
    return [tensor for tensor in compat.tensors_in(list(optimizer.state.values())) if tensor.dim()]


def snapshot(model, optimizer):
    return lowbit.full_precision_state_dict(model, optimizer), optimizer.state_dict()["state"]


def assert_on_host(optimizer, device):
    assert held(optimizer)
    assert all(tensor.is_cpu and (device.type != "cuda" or tensor.is_pinned()) for tensor in held(optimizer))


@pytest.mark.parametrize(
    ("name", "weights"),
    [*((name, "fp32") for name in OPTIMIZERS), *((n, w) for n in ("AdamW4bit", "chunks") for w in ("bf16", "int8"))],
)
def test_it_changes_no_bit_and_the_state_stays_on_the_host(name, weights, stepping_device):
    runs = [start(name, stepping_device, weights, offload=offload) for offload in (True, False)]
    for _, optimizer in runs:
        train(optimizer, 2)
    assert_on_host(runs[0][1], stepping_device)
    assert {tensor.device.type for tensor in held(runs[1][1])} == {stepping_device.type}
    assert_same(*(snapshot(*run) for run in runs))


@pytest.mark.parametrize("route", ["state_dict", "checkpoint"])
@pytest.mark.parametrize("name", ["AdamW4bit", "chunks"])
def test_loading_keeps_the_state_on_the_host_and_the_resume_exact(route, name, stepping_device, tmp_path):
    saved, resumed = (start(name, stepping_device, "int8", offload=offload) for offload in (False, True))
    train(saved[1], 1)
    if route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, *saved)
        lowbit.load_checkpoint(tmp_path, *resumed)
    for source, target in zip(saved, resumed) if route == "state_dict" else ():
        target.load_state_dict(source.state_dict())
    assert_on_host(resumed[1], stepping_device)
    for _, optimizer in (saved, resumed):
        train(optimizer, 3, 1)
    assert_on_host(resumed[1], stepping_device)
    assert_same(snapshot(*resumed), snapshot(*saved))


@pytest.mark.parametrize("name", ["AdamW4bit", "chunks"])
def test_a_group_can_be_switched_in_the_middle_of_a_run(name, stepping_device):
    runs = [start(name, stepping_device, "bf16") for _ in range(2)]
    for step, offload in enumerate((False, True, False)):
        runs[0][1].param_groups[0]["offload"] = offload
        for _, optimizer in runs:
            train(optimizer, 1, step)
        assert {tensor.is_cpu for tensor in held(runs[0][1])} == {offload}
    assert_same(*(snapshot(*run) for run in runs))


def test_an_offload_that_cannot_save_warns_and_a_bad_value_is_refused(stepping_device):
    with pytest.warns(UserWarning, match="saves nothing for parameters on the CPU"):
        train(start("AdamW4bit", "cpu", offload=True)[1], 1)
    together = torch.optim.RMSprop(nn.Linear(130, 33).to(stepping_device).parameters())
    with pytest.warns(UserWarning, match="all its state at once"):
        train(quantize_optimizer_(together, "8bit", granularity="all", offload=True), 1)
    with pytest.raises(ValueError, match="offload must be True or False"):
        start("AdamW4bit", "cpu", offload="cpu")


def test_a_class_with_its_own_option_of_that_name_still_converts():
    class Own(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.defaults["offload"] = False

    with pytest.raises(TypeError, match=r"its own options named \['offload'\]"):
        quantize_optimizer_(Own(nn.Linear(2, 2).parameters()), "8bit", offload=True)
    assert quantize_optimizer_(Own(nn.Linear(2, 2).parameters()), "8bit").defaults["state_format"] == "8bit"
