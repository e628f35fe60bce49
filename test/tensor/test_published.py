"""The formats of published checkpoints, whose scales stay until a value outgrows them."""

import copy

import pytest
import torch
from helpers import assert_same, exact, gradient, relative_error, through_file
from torch import nn

import lowbit
from lowbit.optim import AdamW8bit, _AdamW
from lowbit.tensor import serial

# Each with its options, its error on normal values, and its bytes per weight in a BF16 model.
FORMATS = {
    "mxfp4": ("mxfp4", {}, 0.12, 0.532),
    "mxfp8": ("mxfp8", {}, 0.03, 1.032),
    "nvfp4": ("nvfp4", {}, 0.10, 0.579),
    "int4": ("int4", {}, 0.10, 0.563),
    "int4-zero": ("int4", {"block_size": 128, "zero_point": True}, 0.11, 0.524),
    "int4-row-zero": ("int4", {"block_size": "row", "zero_point": True}, 0.13, 0.512),
    "int8-tensor": ("int8", {"block_size": "tensor"}, 0.012, 1.008),
    "fp8-tile": ("fp8", {"block_size": (128, 128)}, 0.03, 1.016),
    "bnb-fp4": ("bnb-fp4", {}, 0.13, 0.563),
}
every_format = pytest.mark.parametrize("name", FORMATS)
SHARED = ["nvfp4", "int4-row-zero", "int8-tensor", "fp8-tile"]


@pytest.fixture(autouse=True)
def _without_autograd():
    with torch.no_grad():
        yield


def layer_in(name, shape=(160, 320), dtype=torch.float32, **options):
    torch.manual_seed(0)
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.randn(shape).to(dtype) / 50)
    return lowbit.quantize_(layer, FORMATS[name][0], **FORMATS[name][1], **options)


def push(optimizer, steps, start=0):
    """The gradient has a steady part, so that values outgrow their scales."""
    (param,) = optimizer.param_groups[0]["params"]
    for step in range(start, start + steps):
        param.grad = (gradient(param.shape, 0) + gradient(param.shape, step + 1)).to(param.dtype)
        optimizer.step()
    return param


def assert_shares_scales(weight):
    scales = weight.scales.squeeze(2).float()
    if weight.format == "nvfp4":
        assert scales.max() <= 126
        assert len(weight.tensor_scales.unique()) == 1
        return
    tile = {"row": (1, 99), "tensor": (999, 99), (128, 128): (128, 1)}[weight.block_size]
    for buffer in (scales, *([] if weight.zero_points is None else [weight.zero_points.squeeze(2)])):
        assert all(len(part.unique()) == 1 for rows in buffer.split(tile[0]) for part in rows.split(tile[1], 1))


@every_format
def test_error_and_size(name):
    format, options, error, size = FORMATS[name]
    values = torch.randn(256, 512).bfloat16()
    weight = lowbit.quantize(values, format, **options)
    assert error * 0.7 < relative_error(weight.dequantize(torch.float32), values.float()) < error
    assert weight.stored_bytes / values.numel() == pytest.approx(size, abs=1e-3)
    assert (weight.format, weight.block_size) == (format, options.get("block_size", weight.block_size))


def test_mxfp8_and_fp8_tiles_are_pytorchs_float8():
    values = torch.randn(256, 256)
    for weight in (lowbit.quantize(values, "mxfp8"), lowbit.quantize(values, "fp8", block_size=(128, 128))):
        scales = weight.scales if weight.format == "fp8" else (weight.scales - 127.0).exp2()
        scales = scales.repeat_interleave(256 // scales.shape[1], 1).squeeze(2)
        assert_same(weight.dequantize(), (values * (1 / scales)).to(torch.float8_e4m3fn).float() * scales)


@every_format
def test_small_updates_add_up_under_the_same_scales(name):
    layer = layer_in(name)
    scales, twin = layer.weight.scales.clone(), nn.Parameter(layer.weight.dequantize())
    push(_AdamW([layer.weight], lr=0), 1)
    start, twin_start = exact(layer.weight), twin.detach().clone()
    push(_AdamW([layer.weight], lr=2e-6, weight_decay=0), 20)
    push(torch.optim.AdamW([twin], lr=2e-6, weight_decay=0), 20)
    moved, wanted = exact(layer.weight) - start, twin.detach() - twin_start
    assert (moved * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.05)
    assert (layer.weight.scales != scales).float().mean() < 0.02


@every_format
@pytest.mark.parametrize("route", ["fused", "stock", "masters", "no residual"])
def test_scales_grow_with_the_values_and_stay_shared(name, route):
    layer = layer_in(name, preserve_init=route == "masters", residual_bits=0 if route == "no residual" else None)
    twin, options = nn.Parameter(exact(layer.weight)), {"lr": 2e-2, "weight_decay": 0}
    bits = 32 if route == "masters" else None
    ours = torch.optim.AdamW if route == "stock" else lambda *x, **y: _AdamW(*x, **y, master_weight_bits=bits)
    optimizer = ours([layer.weight], **options)
    push(optimizer, 25)
    push(torch.optim.AdamW([twin], **options), 25)
    assert twin.std() > 0.25
    noise = 1.5 * FORMATS[name][2] * 25**0.5  # each step rounds, with about that error
    assert relative_error(exact(layer.weight), twin.detach()) < (noise if route == "no residual" else 0.012)
    assert (exact(layer.weight) * twin).sum() / twin.square().sum() == pytest.approx(1, abs=0.03)
    if name in SHARED:
        assert_shares_scales(layer.weight)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4", "int4", "bnb-fp4"])
@pytest.mark.parametrize("sign", [1, -1])
def test_without_a_residual_small_updates_carry_a_value_past_the_last_level(name, sign):
    weight = layer_in(name, (512, 1024), residual_bits=0).weight
    weight.copy_(torch.full(weight.shape, sign * 0.75))
    start, optimizer = weight.dequantize(), lowbit.optim.SGD8bit([weight], lr=0.005)
    for _ in range(60):
        weight.grad = torch.full(weight.shape, -float(sign))
        optimizer.step()
    assert (weight.dequantize() - start).mean() == pytest.approx(sign * 0.3, rel=0.03)


@every_format
def test_it_trains_from_zeros_and_is_initialised_afresh(name):
    weight = layer_in(name).weight
    nn.init.zeros_(weight)
    assert not weight.dequantize().any()
    assert push(_AdamW([weight], lr=1e-3), 1).dequantize().abs().mean() == pytest.approx(1e-3, rel=0.2)
    nn.init.normal_(weight, std=1e-6)
    assert relative_error(weight.dequantize(), exact(weight)) < FORMATS[name][2] * 1.1
    assert weight.dequantize().std() == pytest.approx(1e-6, rel=0.05)


@every_format
@pytest.mark.parametrize("route", ["checkpoint", "pickle", "packed"])
def test_a_resume_is_exact(name, route, tmp_path):
    first, second = layer_in(name), layer_in(name)
    optimizer, other = AdamW8bit(first.parameters(), lr=5e-3), AdamW8bit(second.parameters(), lr=5e-3)
    push(optimizer, 4)
    if route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, first, optimizer)
        lowbit.load_checkpoint(tmp_path, second, other)
    else:
        state = {"weight": serial.serialize(first.weight)} if route == "packed" else through_file(first.state_dict())
        second.load_state_dict(state)
        other.load_state_dict(through_file(optimizer.state_dict()))
    assert_same(push(other, 3, 4), push(optimizer, 3, 4))


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_own_values_come_back_under_its_own_scales(name, dtype):
    layer = layer_in(name, dtype=dtype)
    before = copy.deepcopy(layer)
    layer.load_state_dict(lowbit.dequantize_state_dict(layer.state_dict()))
    layer.weight.data = layer.weight.data.clamp(-1, 1)
    assert_same(layer.weight.dequantize(torch.float32), before.weight.dequantize(torch.float32))
    push(_AdamW([before.weight], lr=1e-6), 2)
    layer.load_state_dict(lowbit.full_precision_state_dict(before))
    assert relative_error(exact(layer.weight), exact(before.weight)) < 1e-4


@pytest.mark.parametrize("name", SHARED)
def test_a_write_to_some_rows_reaches_the_shared_scale(name):
    weight = layer_in(name).weight.detach()
    weight[3] = 9.0
    assert weight.dequantize()[3].mean() == pytest.approx(9, rel=0.1)
    assert_shares_scales(weight)


@every_format
@pytest.mark.parametrize("shape", [(4, 48, 64), (9, 301), (48, 32), (0, 128)])
def test_experts_and_ragged_and_short_rows(name, shape):
    format, options, error, _ = FORMATS[name]
    values = torch.randn(shape)
    weight = lowbit.quantize(values, format, **options)
    assert (weight.dequantize() - values).norm() <= error * 1.1 * values.norm()
    if len(shape) == 3:  # one expert's size does not affect another's scales
        values[0] *= 1024
        assert_same(lowbit.quantize(values, format, **options)[1:].dequantize(), weight[1:].dequantize())


@every_format
def test_a_value_that_is_not_finite_is_never_hidden(name):
    weight = layer_in(name).weight.detach()
    weight[5, 7] += torch.inf
    assert weight.dequantize()[5, 7].isnan()


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("mxfp4", {"block_size": 64}, "blocks of 32"),
        ("nf4", {"block_size": "row"}, "Only int4, int8 and fp8"),
        ("fp8", {"zero_point": True}, "only int4 and int8"),
        ("fp8", {"block_size": (128, 100)}, "multiple of 16"),
        ("int4", {"block_size": "rows"}, '"row", "tensor"'),
        ("int4", {"block_size": "row"}, "'1.weight' cannot have this block_size: its rows have 27"),
    ],
)
def test_bad_options_are_refused_before_anything_changes(format, options, message):
    model = nn.Sequential(nn.Linear(128, 27), nn.Linear(27, 8))
    with pytest.raises(ValueError, match=message):
        lowbit.quantize_(model, format, **options)
    assert type(model[0].weight) is nn.Parameter
