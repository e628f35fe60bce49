"""The bits that a trained weight keeps below its format."""

import copy
import pickle

import pytest
import torch
from helpers import WEIGHT_FORMATS, assert_same, exact, relative_error, through_file, train
from torch import nn

import lowbit
from lowbit.formats.tabular import NF4_LEVELS
from lowbit.optim import AdamWFp8
from lowbit.tensor import serial

NARROW = ["fp8", "int8", "nf4", "fp4"]
OPTIMIZERS = {
    "lowbit": AdamWFp8,
    "stock": torch.optim.AdamW,
    "stock, fused": lambda params, **options: torch.optim.AdamW(params, foreach=True, **options),
    "converted": lambda params, **options: lowbit.quantize_optimizer_(torch.optim.RMSprop(params, **options), "8bit"),
    "Muon": lowbit.optim.Muon8bit,
}


def layer_in(format, shape=(40, 256), **options):
    torch.manual_seed(0)
    return lowbit.quantize_(nn.Linear(*shape[::-1], bias=False), format, **options)


def trained(format, **options):
    layer = layer_in(format, **options)
    train(AdamWFp8(layer.parameters(), lr=1e-4), 3).zero_grad()
    return layer


def levels_of(format):
    """Ascending, and from PyTorch's own float8 type for FP8."""
    magnitudes = {
        "fp8": torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double(),
        "fp4": torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double(),
        "int8": torch.arange(128.0).double(),
        "int12": torch.arange(2048.0).double(),
    }
    return (
        torch.tensor(NF4_LEVELS).double()
        if format == "nf4"
        else torch.cat([-magnitudes[format], magnitudes[format]]).unique()
    )


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
@pytest.mark.parametrize("bits", [4, 8])
def test_the_residual_is_a_signed_fraction_of_the_gap_to_the_next_level(format, bits):
    weight, levels = trained(format, residual_bits=bits).weight, levels_of(format)
    scales = weight.scales.double().repeat_interleave(weight.block_size, 1)[..., 0]
    stored = weight.residual if bits == 8 else torch.stack([weight.residual << 4, weight.residual & 0xF0], 2).flatten(1)
    fraction, shown = stored.view(torch.int8) / 256, weight.dequantize()
    fraction = fraction * torch.ones(()).copysign(shown) if format in ("fp8", "fp4") else fraction
    index = (
        ((shown / scales)[..., None] - levels).abs().argmin(-1)
        if len(levels) < 300
        else (shown / scales).round() + 2047
    )
    neighbour = levels[index.long() + fraction.sign().long()]
    expected = levels[index.long()].lerp(neighbour, fraction.abs().double()) * scales
    torch.testing.assert_close(exact(weight).double(), expected, rtol=1e-6, atol=1e-8)
    assert len(fraction.unique()) >= 1 << bits


@pytest.mark.parametrize("format", NARROW)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_comes_with_the_first_update_and_makes_twelve_bits(format, name):
    layer = layer_in(format)
    weight, scales = layer.weight, layer.weight.scales.nbytes
    frozen = weight.stored_bytes
    layer(torch.randn(2, 256)).sum().backward()
    layer.load_state_dict({"weight": exact(weight) * 1.01})
    weight.data = weight.data.clamp(-10, 10)
    nn.init.kaiming_uniform_(weight)
    assert weight.stored_bytes == frozen == weight.numel() * (1 if "8" in format else 0.5) + scales
    train(OPTIMIZERS[name](layer.parameters(), lr=1e-4), 2)
    assert weight.stored_bytes == lowbit.memory_report(layer).bytes["weights"] == weight.numel() * 1.5 + scales


@pytest.mark.parametrize(("bits", "size"), [(0, 1), (4, 1.5), (8, 2)])
def test_its_width_can_be_chosen_and_survives_a_file(bits, size):
    layer = pickle.loads(pickle.dumps(layer_in("int8", residual_bits=bits)))
    train(AdamWFp8(layer.parameters()), 1)
    assert (layer.weight.residual_bits, layer.weight.stored_bytes) == (bits, 40 * 256 * (size + 4 / 64))


@pytest.mark.parametrize("bits", [2, 12, -4, 4.0, "4", False])
def test_another_width_is_refused(bits):
    layer = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="residual_bits must be None, 0, 4 or 8"):
        lowbit.quantize_(layer, "fp8", residual_bits=bits)
    assert type(layer.weight) is nn.Parameter


def test_a_master_takes_its_place_and_gives_it_back():
    layer = trained("nf4")
    before, served = exact(layer.weight), layer.weight.dequantize()
    optimizer = train(AdamWFp8(layer.parameters(), lr=0, master_weight_bits=32), 1)
    assert layer.weight.stored_bytes == layer_in("nf4").weight.stored_bytes
    assert_same(layer.weight.dequantize(), served)
    optimizer.param_groups[0]["master_weight_bits"] = None
    train(optimizer, 1)
    assert layer.weight.stored_bytes == trained("nf4").weight.stored_bytes
    assert relative_error(exact(layer.weight), before) < 1e-4


@pytest.mark.parametrize("format", NARROW)
def test_layers_see_the_served_value_and_arithmetic_the_exact_one(format):
    layer, inputs = trained(format), torch.randn(3, 256)
    served = lowbit.quantize(layer.weight.dequantize(), format).dequantize()
    assert relative_error(exact(layer.weight), served) > 0.003
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(layer(inputs), inputs @ served.t())
            torch.testing.assert_close(layer.weight * 2 + layer.weight, exact(layer.weight) * 3)
            torch.testing.assert_close(layer.weight.t() * 2, exact(layer.weight).t() * 2)


def test_a_compiled_layer_is_not_compiled_again_when_the_residual_comes():
    layer, inputs, graphs = layer_in("fp8"), torch.randn(3, 256), []
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    optimizer = AdamWFp8(layer.parameters(), lr=0.01)
    for _ in range(3):
        assert_same(compiled(inputs), layer(inputs))
        train(optimizer, 1).zero_grad()
    assert len(graphs) == 1


@pytest.mark.parametrize("format", NARROW)
def test_codes_start_to_change_before_half_a_gap_is_crossed(format):
    weight = lowbit.quantize(torch.randn(256, 256, generator=torch.Generator().manual_seed(0)), format)
    (weight := nn.Parameter(weight)).sum().backward()
    before, sign = weight.dequantize(), torch.randn(256, 256).sign()
    sign[before.abs() > 1] = 0  # so that no scale changes
    step = float((torch.randn(256, 256, generator=torch.Generator().manual_seed(0)) - before).std())
    moved = (weight.data.add_(sign, alpha=step).dequantize() - before) * sign
    assert 0.85 < moved.sum() / sign.abs().sum() / step < 1.15


def by_checkpoint(source, target, folder):
    lowbit.save_checkpoint(folder, source)
    lowbit.load_checkpoint(folder, target)


def by_safetensors(source, target, folder):
    lowbit.save_safetensors(source.state_dict(), folder / "file")
    target.load_state_dict(lowbit.load_safetensors(folder / "file"))


ROUTES = {
    "state dict": lambda source, target, _: target.load_state_dict(through_file(source.state_dict())),
    "assigned": lambda source, target, _: target.load_state_dict(copy.deepcopy(source.state_dict()), assign=True),
    "plain": lambda source, target, _: target.load_state_dict(lowbit.full_precision_state_dict(source)),
    "packed": lambda source, target, _: target.load_state_dict({"weight": serial.serialize(source.weight)}),
    "pickle": lambda source, target, _: setattr(target, "weight", pickle.loads(pickle.dumps(source)).weight),
    "moved": lambda source, target, _: setattr(target, "weight", copy.deepcopy(source).bfloat16().float().weight),
    "checkpoint": by_checkpoint,
    "safetensors": by_safetensors,
}


@pytest.mark.parametrize("format", NARROW)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(9, 301), (301, 9)])
def test_every_route_carries_it(format, route, shape, tmp_path):
    source, target = trained(format, shape=shape), layer_in(format, shape)
    ROUTES[route](source, target, tmp_path)
    assert_same(exact(target.weight), exact(source.weight))
    for layer in (source, target):
        optimizer = AdamWFp8(layer.parameters(), lr=1e-4)
        optimizer.param_groups[0]["seed"] = 0  # a second optimizer of one weight would draw other noise
        train(optimizer, 3)
    assert_same(target.weight, source.weight)


def test_it_moves_to_another_device(second_device):
    layer = trained("nf4")
    moved = copy.deepcopy(layer).to(second_device)
    assert moved.weight.residual.device == second_device
    assert_same(exact(moved.cpu().weight), exact(layer.weight))


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize("route", ["load", "quantize again"])
def test_a_narrower_one_serves_the_same_model(bits, route):
    source = trained("nf4")
    if route == "load":
        (target := layer_in("nf4", residual_bits=bits)).load_state_dict(source.state_dict())
    else:
        target = lowbit.quantize_(copy.deepcopy(source), "nf4", residual_bits=bits)
    assert_same(target.weight.dequantize(), source.weight.dequantize())
    assert target.weight.stored_bytes == 40 * 256 * (0.5 + bits / 8 + 4 / 64)
    assert relative_error(exact(target.weight), exact(source.weight)) < (0.01 if bits else 0.1)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_a_value_that_is_not_finite_is_never_hidden(format):
    weight = trained(format, residual_bits=4).weight.detach()
    before = exact(weight)
    weight[3, 70].add_(torch.inf)
    for values in (weight.dequantize(), exact(weight)):
        assert values[3, 70].isnan()
        assert values.isnan().sum() == (64 if "4" in format else 1)
    assert_same(exact(weight)[4:], before[4:])


def test_a_captured_step_keeps_its_residual_where_it_is():
    layer = layer_in("fp8")
    untrained = copy.deepcopy(layer.state_dict())
    train(AdamWFp8(layer.parameters(), capturable=True), 1)
    address = layer.weight.residual.data_ptr()
    layer.load_state_dict(untrained)
    assert layer.weight.residual.data_ptr() == address
    assert_same(layer.weight.dequantize(), untrained["weight"].dequantize())
