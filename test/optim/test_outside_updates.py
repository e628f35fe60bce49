"""Arithmetic on weights from outside the optimizer: averages of them, and changes beside their masters."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from helpers import assert_same, relative_error, through_file, train
from torch import nn
from torch.optim import swa_utils

import lowbit
from lowbit.optim import AdamW8bit


def quantized_layer(format="fp8", **options):
    return lowbit.quantize_(nn.Linear(133, 40, bias=False), format, **options)


def by_diffusers(model, **options):
    ema = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters(), **options)
    return lambda: ema.step(model.parameters())


def by_pytorch(model, **options):
    averaged = swa_utils.AveragedModel(model, **options)
    return lambda: averaged.update_parameters(model)


def by_hand(shadow, update):
    def make(model):
        average = shadow(model)
        return lambda: update(average, model.weight.detach())

    return make


def loaded_twin(model):
    twin = quantized_layer().requires_grad_(False)
    twin.load_state_dict(model.state_dict())
    return twin.weight


AVERAGES = {
    "EMAModel": by_diffusers,
    "EMAModel, foreach": lambda model: by_diffusers(model, foreach=True),
    "AveragedModel": by_pytorch,
    "AveragedModel, EMA": lambda model: by_pytorch(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn()),
    "state dict": by_hand(
        lambda model: model.state_dict()["weight"].clone(), lambda x, w: x.mul_(0.9).add_(w, alpha=0.1)
    ),
    "other dtype": by_hand(lambda model: model.weight.detach().double(), lambda x, w: x.lerp_(w.double(), 0.1)),
    "assigned": by_hand(lambda model: copy.deepcopy(model).weight, lambda x, w: setattr(x, "data", 0.9 * x + 0.1 * w)),
    "second model": by_hand(loaded_twin, lambda x, w: x.lerp_(w, 0.1)),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_a_quantized_average_warns_once(name):
    model = quantized_layer()
    update, optimizer = AVERAGES[name](model), AdamW8bit(model.parameters(), lr=0.01)
    with pytest.warns(UserWarning, match=r"average such as an EMA.*dequantize_") as said:  # noqa: PT031
        for step in range(3):
            train(optimizer, 1, step)
            update()
    assert len([each for each in said if "lowbit" in str(each.message)]) == 1


def test_both_remedies_give_the_exact_average():
    model = quantized_layer()
    averaged = lowbit.dequantize_(swa_utils.AveragedModel(model))
    by_weight, seen, optimizer = model.weight.dequantize(), [], AdamW8bit(model.parameters(), lr=0.01)
    for step in range(20):
        train(optimizer, 1, step)
        averaged.update_parameters(model)
        by_weight.lerp_(model.weight.detach(), 1 / (step + 1))
        seen.append(model.weight.dequantize().double())
    for average in (averaged.module.weight, by_weight):
        assert relative_error(average, torch.stack(seen).mean(0)) < 1e-6


@pytest.mark.parametrize("build", [torch.optim.AdamW, AdamW8bit])
def test_copies_that_are_frozen_moved_or_trained_stay_small_and_silent(build):
    model = quantized_layer()
    reference, trained = copy.deepcopy(model).requires_grad_(False), copy.deepcopy(model)
    assert reference.weight.stored_bytes == model.weight.clone().stored_bytes == model.weight.stored_bytes
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        train(build(trained.parameters()), 2).zero_grad()
        trained.weight.add_(0.1)
        model.bfloat16().weight.add_(0.1)


def with_masters(format="fp8"):
    model = quantized_layer(format, preserve_init=True)
    return model, train(AdamW8bit(model.parameters(), master_weight_bits=32), 2)


def exact(model, optimizer):
    return lowbit.full_precision_state_dict(model, optimizer)["weight"]


CHANGES = {
    "lerp": lambda w: w.lerp_(torch.ones(w.shape), 0.01),
    "decay": lambda w: w.mul_(0.999),
    "alias": lambda w: w.data.sub_(1e-4),
    "rows": lambda w: w[3:5].div_(1.01),
    "part of a block": lambda w: w.t()[7].add_(1e-4),
    "foreach": lambda w: torch._foreach_add_([w], 1e-4),
    "itself": lambda w: w.sub_(w.data),
}


@pytest.mark.parametrize("format", ["fp8", "nf4", "int12"])
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_arithmetic_acts_on_the_master(format, name):
    model, optimizer = with_masters(format)
    expected = exact(model, optimizer)
    for tensor in (model.weight, expected):
        CHANGES[name](tensor)
    assert_same(exact(model, optimizer), expected)
    assert_same(model.weight.dequantize(), lowbit.quantize(expected, format).dequantize())


@pytest.mark.parametrize("route", ["state dicts", "checkpoint", "deep copy"])
@torch.no_grad()
def test_it_does_so_before_the_first_step_of_a_resumed_run(route, tmp_path):
    saved, (model, optimizer) = with_masters(), with_masters()
    before = exact(*saved)
    if route == "state dicts":
        for target, source in zip((model, optimizer), saved):
            target.load_state_dict(through_file(source.state_dict()))
    elif route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, *saved)
        lowbit.load_checkpoint(tmp_path, model, optimizer)
    else:
        model, optimizer = copy.deepcopy(saved)
    model.weight.add_(1e-4)
    assert_same([exact(model, optimizer), exact(*saved)], [before + 1e-4, before])


def test_a_weight_does_not_keep_its_master_alive():
    model, optimizer = with_masters()
    master = weakref.ref(optimizer.state[model.weight]["master_weight"])
    del optimizer
    gc.collect()
    assert master() is None
    assert relative_error(model.weight.dequantize() * 2, model.weight.detach().mul_(2)) < 1e-6


def test_validating_with_schedule_free_costs_nothing():
    schedulefree = pytest.importorskip("schedulefree")

    def run(validates):
        torch.manual_seed(0)
        model = quantized_layer(preserve_init=True)
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=1e-3)
        lowbit.quantize_optimizer_(optimizer, "8bit", master_weight_bits=32).train()
        for step in range(10):
            train(optimizer, 1, step)
            if validates:
                optimizer.eval()
                optimizer.train()
        return exact(model, optimizer)

    assert relative_error(run(validates=True), run(validates=False)) < 1e-5
