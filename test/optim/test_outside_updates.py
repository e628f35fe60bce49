"""Arithmetic on weights from outside the optimizer: averages of them, and changes beside their masters."""

import copy
import warnings

import pytest
import torch
from helpers import assert_same, drift, exact, relative_error, through_file, train
from torch import nn
from torch.optim import swa_utils

import lowbit
from lowbit.optim import AdamW8bit


def quantized_layer(format="fp8", **options):
    return lowbit.quantize_(nn.Linear(133, 40, bias=False), format, **options)


def by_diffusers(model, **options):
    ema = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters(), decay=0.99, **options)
    ema.optimization_step = 100_000  # past the warm-up
    return ema.shadow_params[0], lambda: ema.step(model.parameters())


def by_pytorch(model, **options):
    averaged = swa_utils.AveragedModel(model, **options)
    return averaged.module.weight, lambda: averaged.update_parameters(model)


def by_hand(shadow, update):
    def make(model):
        average = shadow(model)
        return average, torch.no_grad()(lambda: update(average, model.weight.detach()))

    return make


def loaded_twin(model):
    twin = nn.Linear(133, 40, bias=False, dtype=model.weight.dtype).requires_grad_(False)
    if isinstance(model.weight, lowbit.QuantizedWeight):
        lowbit.quantize_(twin, model.weight.format)
    twin.load_state_dict(model.state_dict())
    return twin.weight


AVERAGES = {
    "EMAModel": by_diffusers,
    "EMAModel, foreach": lambda model: by_diffusers(model, foreach=True),
    "AveragedModel": by_pytorch,
    "AveragedModel, EMA": lambda model: by_pytorch(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99)),
    "AveragedModel, EMA of one tensor": lambda model: by_pytorch(model, avg_fn=swa_utils.get_ema_avg_fn(0.99)),
    "state dict": by_hand(
        lambda model: model.state_dict()["weight"].clone(), lambda x, w: x.mul_(0.99).add_(w, alpha=0.01)
    ),
    "other dtype": by_hand(lambda model: model.weight.detach().double(), lambda x, w: x.lerp_(w.double(), 0.01)),
    "assigned": by_hand(
        lambda model: copy.deepcopy(model).weight, lambda x, w: setattr(x, "data", 0.99 * x.data + 0.01 * w)
    ),
    "second model": by_hand(loaded_twin, lambda x, w: x.lerp_(w, 0.01)),
}


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize(("format", "bits"), [("int12", None), ("fp8", None), ("nf4", None), ("int8", 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_average_follows_that_of_the_exact_values_in_fp32(name, format, bits, dtype):
    model, twin = quantized_layer(format, preserve_init=bool(bits)).to(dtype), nn.Linear(133, 40, bias=False)
    optimizer = train(AdamW8bit(model.parameters(), lr=3e-4, master_weight_bits=bits), 1)
    start = twin.weight.data.copy_(model.weight.data).clone()
    (average, update), (expected, update_twin) = AVERAGES[name](model), AVERAGES[name](twin)
    for step in range(1, 40):
        train(optimizer, 1, step)
        twin.weight.data.copy_(model.weight.data)
        update(), update_twin()
    assert drift([exact(average)], [expected], [start]) < (0.001 if dtype == torch.float32 else 0.1)
    assert average.dtype == {"other dtype": torch.float64, "state dict": torch.float32}.get(name, dtype)
    assert model.weight.format == average.format == format


def test_an_average_is_served_in_its_format_and_survives_a_resume(tmp_path):
    def build():
        torch.manual_seed(0)
        model = quantized_layer("nf4")
        return nn.ModuleList([model, swa_utils.AveragedModel(model)]), AdamW8bit(model.parameters(), lr=1e-4)

    def run(models, optimizer, start):
        for step in range(start, start + 4):
            train(optimizer, 1, step)
            models[1].update_parameters(models[0])
        return models[1](torch.eye(133)).t(), exact(models[1].module.weight)

    models, optimizer = build()
    served, average = run(models, optimizer, 0)
    assert_same(served, lowbit.quantize(average, "nf4").dequantize())
    saved = through_file([models.state_dict(), optimizer.state_dict()])
    lowbit.save_checkpoint(tmp_path, models, optimizer)
    expected, from_dicts, from_folder = run(models, optimizer, 4), build(), build()
    for target, state in zip(from_dicts, saved):
        target.load_state_dict(state)
    lowbit.load_checkpoint(tmp_path, *from_folder)
    assert_same([run(*from_dicts, 4), run(*from_folder, 4)], [expected, expected])


@pytest.mark.parametrize("name", [name for name in AVERAGES if name not in ("other dtype", "EMAModel, foreach")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_of_a_frozen_weight_is_that_weight(name, dtype):
    model = quantized_layer("nf4").to(dtype).requires_grad_(False)
    average, update = AVERAGES[name](model)
    for _ in range(5):
        update()
    assert average.stored_bytes == model.weight.stored_bytes
    assert relative_error(exact(average), model.weight) < 1e-5


@pytest.mark.parametrize("name", ["EMAModel", "AveragedModel, EMA"])
def test_an_average_follows_a_weight_that_is_unfrozen_later(name):
    model = quantized_layer("nf4").requires_grad_(False)
    average, update = AVERAGES[name](model)
    update()
    train(AdamW8bit(model.requires_grad_().parameters()), 1)
    expected = exact(average).lerp(exact(model.weight), 0.01)
    update()
    assert relative_error(exact(average), expected) < 1e-6


def test_an_average_that_is_loaded_keeps_its_training():
    model = quantized_layer("nf4")
    optimizer, (average, update) = AdamW8bit(model.parameters()), by_pytorch(model)
    for step in range(3):
        train(optimizer, 1, step)
        update()
    model.load_state_dict({"weight": average})
    assert_same(exact(model.weight), exact(average))


def swap_by_copies(first, second):
    """As Lightning's WeightAveraging does around each validation."""
    held = second.data.clone()
    second.data.copy_(first.data)
    first.data.copy_(held)


def swap_by_assignment(first, second):
    first.data, second.data = second.data, first.data


@pytest.mark.parametrize("swap", [swap_by_copies, swap_by_assignment])
@pytest.mark.parametrize("bits", [None, 32])
def test_swapping_an_average_in_and_out_loses_nothing(swap, bits):
    model = quantized_layer("nf4", preserve_init=bool(bits))
    optimizer = AdamW8bit(model.parameters(), lr=1e-4, master_weight_bits=bits)
    average, update = by_pytorch(model)
    for step in range(3):
        train(optimizer, 1, step)
        update()
    before = [exact(model.weight), exact(average)]
    swap(model.weight, average)
    assert_same([exact(average), exact(model.weight)], before)
    swap(model.weight, average)
    assert_same([exact(model.weight), exact(average)], before)
    assert (model.weight.format, average.format) == ("nf4", "nf4")
    train(optimizer, 1, 3)
    assert_same(exact(average), before[1])
    assert (exact(model.weight) - before[0]).abs().max() < 5e-4


@pytest.mark.parametrize("build", [torch.optim.AdamW, AdamW8bit])
def test_a_copy_that_was_changed_gives_up_its_master_when_it_is_trained(build):
    twin = copy.deepcopy(quantized_layer("int8"))
    expected = exact(twin.weight) + 0.01
    assert_same(exact(twin.weight.data.add_(0.01)), expected)
    train(build(twin.parameters(), lr=0), 1)
    assert (twin.weight.format, lowbit.memory_report(twin).bytes["masters"]) == ("int8", 0)
    assert relative_error(exact(twin.weight), expected) < 1e-3


@pytest.mark.parametrize("format", ["int4", "nf4", "fp8", "nvfp4"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("prune", [lambda w, m: w.mul_(m), lambda w, m: w.sub_(w * ~m), lambda w, m: w.copy_(w * m)])
@torch.no_grad()
def test_a_pruned_copy_serves_its_format_and_takes_no_more_memory(format, steps, prune):
    model, mask = lowbit.quantize_(nn.Linear(128, 40, bias=False), format), torch.rand(40, 128) < 0.5
    train(AdamW8bit(model.parameters()), steps).zero_grad()
    pruned = copy.deepcopy(model)
    prune(pruned.weight, mask)
    assert_same(pruned(torch.eye(128)).t(), model.weight.dequantize() * mask)
    assert_same(exact(pruned.weight), exact(model.weight) * mask)
    assert (pruned.weight.format, lowbit.memory_report(pruned).bytes) == (format, lowbit.memory_report(model).bytes)


def test_a_frozen_weight_that_was_filled_by_hand_says_what_it_holds():
    layer, values = quantized_layer("nf4").requires_grad_(False), torch.randn(40, 133)
    assert_same(exact(layer.weight.copy_(values)), values)
    with pytest.warns(UserWarning, match="frozen weight that holds a master.*load_state_dict"):
        layer(torch.ones(133, requires_grad=True))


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
        reference.weight.copy_(reference.weight * (torch.rand(40, 133) < 0.5))
    assert [each.weight.format for each in (model, reference, trained)] == ["fp8"] * 3
    assert reference.weight.stored_bytes < trained.weight.stored_bytes


def with_masters(format="fp8"):
    model = quantized_layer(format, preserve_init=True)
    return model, train(AdamW8bit(model.parameters(), master_weight_bits=32), 2)


def known(model, optimizer):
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
    expected = known(model, optimizer)
    for tensor in (model.weight, expected):
        CHANGES[name](tensor)
    assert_same(known(model, optimizer), expected)
    assert_same(model.weight.dequantize(), lowbit.quantize(expected, format).dequantize())


@pytest.mark.parametrize("route", ["state dicts", "checkpoint", "deep copy"])
@torch.no_grad()
def test_it_does_so_before_the_first_step_of_a_resumed_run(route, tmp_path):
    saved, (model, optimizer) = with_masters(), with_masters()
    before = known(*saved)
    if route == "state dicts":
        for target, source in zip((model, optimizer), saved):
            target.load_state_dict(through_file(source.state_dict()))
    elif route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, *saved)
        lowbit.load_checkpoint(tmp_path, model, optimizer)
    else:
        model, optimizer = copy.deepcopy(saved)
    model.weight.add_(1e-4)
    assert_same([known(model, optimizer), known(*saved)], [before + 1e-4, before])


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
        return known(model, optimizer)

    assert relative_error(run(validates=True), run(validates=False)) < 1e-5
