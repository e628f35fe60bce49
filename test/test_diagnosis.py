"""`diagnose`, against what twins in FP32 show, and `print(model)`."""

import copy
import pickle
import weakref

import pytest
import torch
from helpers import assert_same, exact, relative_error
from torch import nn

import lowbit
from lowbit.optim import AdamW4bit, AdamW8bit, Lion8bit, SGD8bit


def layer_in(format, **options):
    torch.manual_seed(0)
    layer = nn.Linear(256, 128, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer.bfloat16() if format == "bf16" else lowbit.quantize_(layer, format, **options) if format else layer


def push(optimizers, steps, start=0, change=lambda gradient: gradient):
    signal = 0.15 * torch.randn(128, 256, generator=torch.Generator().manual_seed(0))
    for step in range(start, start + steps):
        gradient = change(signal + torch.randn(128, 256, generator=torch.Generator().manual_seed(step + 1))).bfloat16()
        for optimizer in optimizers:
            (param,) = optimizer.param_groups[0]["params"]
            param.grad = gradient.to(param.dtype)
            optimizer.step()


def finding(layer, optimizer, **options):
    return lowbit.diagnose(layer, optimizer, **options).findings["weight"]


@pytest.mark.parametrize(("format", "bits"), [("bf16", None), ("int12", None), ("fp8", None), ("fp8", 0), ("nf4", 0)])
def test_the_predicted_noise_is_what_a_twin_in_fp32_shows(format, bits):
    layer = layer_in(format, **({} if format == "bf16" else {"residual_bits": bits}))
    push([optimizer := AdamW8bit(layer.parameters(), lr=0)], 1)
    start = exact(layer.weight)
    twin = nn.Parameter(start.clone())
    optimizers = [optimizer := AdamW8bit(layer.parameters(), lr=2e-5), torch.optim.AdamW([twin], lr=2e-5)]
    push(optimizers, 100)
    predicted = finding(layer, optimizer, steps=500)
    push(optimizers, 400, 100)
    assert predicted.noise_to_weight == pytest.approx(relative_error(exact(layer.weight), twin), rel=0.3)
    assert predicted.noise_to_movement == pytest.approx(
        relative_error(exact(layer.weight) - start, twin - start), rel=0.4
    )


@pytest.mark.parametrize("format", ["bf16", "int12", "int8", "fp8", "nf4", "int4", "mxfp4", "nvfp4"])
def test_the_rounding_error_is_the_formats(format):
    layer = layer_in(format)
    assert finding(layer, None).rounding_error == pytest.approx(
        relative_error(layer.weight, layer_in(None).weight), rel=0.2
    )


@pytest.mark.parametrize("build", [AdamW8bit, Lion8bit, lambda params, lr: SGD8bit(params, lr, momentum=0.9)])
def test_the_update_is_the_optimizers(build):
    layer, twin = layer_in("int8", residual_bits=0), layer_in(None)
    push(optimizers := [build(each.parameters(), lr=1e-5) for each in (layer, twin)], 29)
    before = exact(twin.weight)
    push(optimizers, 1, 29)
    expected = (twin.weight - before).abs().mean() / layer.weight.scales.mean()
    assert finding(layer, optimizers[0]).update_to_resolution == pytest.approx(expected.item(), rel=0.2)


def spiky(gradient):
    return gradient * torch.where(torch.arange(256) % 128 == 0, 1e4, 1.0)


@pytest.mark.parametrize(
    ("words", "broken", "cured"),
    [
        ("residual_bits=0", ("fp8", {"residual_bits": 0}, AdamW8bit, {}), ("fp8", {}, AdamW8bit, {})),
        (
            "master_weight_bits=32",
            None,
            ("nf4", {"residual_bits": 0, "preserve_init": True}, AdamW8bit, {"master_weight_bits": 32}),
        ),
        ("a lowbit optimizer", ("bf16", {}, torch.optim.AdamW, {}), ("bf16", {}, AdamW4bit, {})),
        (
            "bf16_stochastic_round",
            ("bf16", {}, AdamW8bit, {"bf16_stochastic_round": False}),
            ("bf16", {}, AdamW8bit, {}),
        ),
        ("state_format='8bit' or 'fp32'", (None, {}, AdamW4bit, {}), (None, {}, AdamW4bit, {"state_format": "fp32"})),
    ],
)
def test_each_problem_names_an_option_that_cures_it(words, broken, cured):
    def problems(format, options, cls, own):
        push([optimizer := cls((layer := layer_in(format, **options)).parameters(), lr=2e-5, **own)], 30, change=change)
        return lowbit.diagnose(layer, optimizer).problems

    change = spiky if "state_format" in words else lambda gradient: gradient
    assert words in problems(*broken or ("nf4", {"residual_bits": 0}, AdamW8bit, {}))["weight"]
    assert problems(*cured) == {}


@pytest.mark.parametrize("place", ["weight", "gradient", "exp_avg"])
def test_what_is_not_finite_comes_first(place):
    model = nn.Sequential(layer_in("fp8", residual_bits=0), layer_in("int12"))
    push(optimizers := [AdamW8bit(layer.parameters(), lr=2e-5) for layer in model], 20)
    weight = model[1].weight
    {"weight": weight.detach(), "gradient": weight.grad, **optimizers[1].state[weight]}[place][5, 5] = torch.nan
    found = lowbit.diagnose(model, optimizers)
    assert list(found.problems) == list(found.findings) == ["1.weight", "0.weight"]
    assert found.findings["1.weight"].not_finite == (place,)
    assert f"- 1.weight: its {place} " in str(found)


def test_it_changes_nothing():
    def run(is_diagnosed):
        optimizer = torch.optim.AdamW((layer := layer_in("nf4")).parameters())
        for step in range(3):
            if is_diagnosed:
                lowbit.diagnose(layer, optimizer)
            push([optimizer], 1, step)
        return layer.state_dict(), optimizer.state_dict(), torch.get_rng_state()

    assert_same(run(True), run(False))


def test_it_says_why_a_weight_is_plain_and_takes_odd_parameters(tmp_path):
    parts = {"table": nn.Embedding(64, 128, sparse=True), "body": layer_in(None), "lm_head": layer_in(None)}
    model = lowbit.quantize_(nn.ModuleDict(parts), "int8", lowbit.filters.matrices)
    for name, values in {"gain": torch.tensor(1.0), "empty": torch.zeros(0, 4), "zeros": torch.zeros(9, 9)}.items():
        model.register_parameter(name, nn.Parameter(values))
    model.table(torch.tensor([1])).sum().backward()
    found = lowbit.diagnose(model, torch.optim.SGD(model.parameters()))
    reasons = [found.findings[name].why_plain for name in ("table.weight", "body.weight", "lm_head.weight", "gain")]
    assert reasons == ["as it is an embedding", None, "as it is an output head", "as it is no matrix"]
    assert found.findings["body.weight"].bytes == model.body.weight.stored_bytes
    assert "Nothing is at risk" in str(found)
    pytest.importorskip("matplotlib")
    found.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input():
    with pytest.raises(ValueError, match="use lowbit.plan"):
        lowbit.diagnose(nn.Linear(4, 4, device="meta"))
    with pytest.raises(ValueError, match="steps must be"):
        lowbit.diagnose(layer_in(None), steps=0)
    with pytest.raises(TypeError, match="Pass the model first"):
        lowbit.diagnose(AdamW8bit(layer_in(None).parameters()))


def test_printing_a_model_shows_its_formats_and_keeps_nothing_alive():
    layer = layer_in("nf4")
    expected = "Linear(in_features=256, out_features=128, bias=False, weight=nf4(block_size=64))"
    twin = copy.deepcopy(layer)
    assert repr(layer) == repr(twin) == repr(pickle.loads(pickle.dumps(layer))) == expected
    assert "weight=int4(block_size='row')" in repr(lowbit.quantize_(layer, "int4", block_size="row"))
    assert (repr(lowbit.dequantize_(layer)), repr(twin)) == (repr(layer_in(None)), expected)
    twin.in_features = 7
    assert "in_features=7" in repr(twin)
    reference, twin = weakref.ref(twin), None
    assert reference() is None


@pytest.mark.parametrize("lr", [2e-5, 6e-3])
def test_it_gives_the_size_of_the_updates_and_says_when_that_is_far_too_large(lr):
    layer = nn.Linear(256, 64, bias=False)
    before, optimizer = layer.weight.detach().clone(), AdamW8bit(layer.parameters(), lr=lr, weight_decay=0)
    layer(torch.randn(4, 256)).sum().backward()
    optimizer.step()
    found, expected = lowbit.diagnose(layer, optimizer), (layer.weight - before).abs().mean() / layer.weight.std()
    assert found.update_to_weight == pytest.approx(expected.item(), rel=0.1)
    assert ("lower the rate" in str(found)) == (lr > 1e-3)
