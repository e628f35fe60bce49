import copy
import math

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import (
    ADAMW,
    ROUNDING_ERROR,
    WEIGHT_FORMATS,
    assert_same,
    exact,
    flat,
    gradient,
    relative_error,
    through_file,
    train,
    values,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lowbit
from lowbit import QuantizedWeight, quantize
from lowbit.formats.tabular import NF4_LEVELS

pytestmark = pytest.mark.parametrize("format", WEIGHT_FORMATS)

LEVELS = {
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num() / 448,
    "int8": torch.arange(-127, 128) / 127,
    "int12": torch.arange(-2047, 2048) / 2047,
    "nf4": torch.tensor(NF4_LEVELS),
    "fp4": torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6]) / 6,
}
STOCK_ADAMW = [{"foreach": False}, {"foreach": True}, {"fused": True}]


def parameter(format, dtype=torch.float32, shape=(64, 301)):
    return nn.Parameter(quantize(torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(dtype), format))


def adamw(params, options, **more):
    if options == "lowbit":
        return ADAMW["8bit"](params, **more)
    if "fused" in options and torch.__version__ < "2.4":
        pytest.skip("fused optimizers run on CPUs from PyTorch 2.4")
    return torch.optim.AdamW(params, **options, **more)


def test_values_round_to_the_nearest_level(format):
    blocks = torch.randn(200, 64)
    levels = blocks.abs().amax(1, keepdim=True) * LEVELS[format]
    least_error = torch.stack([(block[:, None] - own).abs().amin(1) for block, own in zip(blocks, levels)])
    error = (quantize(blocks, format, block_size=64).dequantize() - blocks).abs()
    torch.testing.assert_close(error, least_error, rtol=0, atol=1e-6)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=70))
def test_requantizing_changes_nothing(format, numbers):
    once = quantize(torch.tensor(numbers), format, block_size=32)
    assert_same(quantize(once.dequantize(), format, block_size=32).dequantize(), once.dequantize())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scales_do_not_creep(format, dtype):
    weight = parameter(format, dtype).detach()
    before = weight.clone()
    for _ in range(100):
        weight.add_(0).copy_(weight.dequantize())
    assert_same(weight, before)
    for _ in range(2000):
        weight[:, ::64].add_(1e-7)
    assert (weight.scales / before.scales - 1).mean().abs() < 2e-3


@pytest.mark.parametrize(
    "update",
    [
        lambda w: w.add_(1e-3),
        lambda w: w.addcdiv_(torch.ones(w.shape), torch.full(w.shape, 1e3)),
        lambda w: w.lerp_(w + 1, 1e-3),
        lambda w: w.copy_(w + 1e-3),
        lambda w: torch._foreach_add_([w], 1e-3),
        lambda w: setattr(w, "data", w.data + 1e-3),
    ],
)
def test_updates_far_below_one_level_add_up(format, update):
    weight = parameter(format).detach()
    update(weight)  # it starts the residual
    start = exact(weight)
    for _ in range(100):
        update(weight)
    moved = exact(weight) - start
    assert moved.mean().item() == pytest.approx(0.1, abs=4 * moved.std().item() / moved.numel() ** 0.5 + 1e-4)
    assert moved.std() < 0.3


@pytest.mark.parametrize("options", [*STOCK_ADAMW, "lowbit"])
def test_weight_decay_adds_up(format, options):
    weight = parameter(format, torch.bfloat16, (32, 128))
    weight.grad, start = torch.zeros_like(weight), values(weight)
    optimizer = adamw([weight], options)
    for _ in range(2000):
        optimizer.step()
    assert 1 - (values(weight).norm() / start.norm()).item() == pytest.approx(1 - math.exp(-0.02), rel=0.05)


@pytest.mark.parametrize("options", [*STOCK_ADAMW, "lowbit"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adamw_follows_fp32_on_average_and_resumes_exactly(format, options, dtype):
    weights = [parameter(format, dtype), nn.Parameter(torch.ones(3, dtype=dtype))]
    start, version = values(weights[0]), weights[0]._version
    reference = nn.Parameter(start.float())
    train(torch.optim.AdamW([reference], lr=0.02), 30)
    optimizer = train(adamw(weights, options, lr=0.02), 30)
    moved, expected = values(weights[0]) - start, values(reference) - start
    assert ((moved * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.04)
    assert weights[0]._version > version
    assert not any(isinstance(value, QuantizedWeight) for value in optimizer.state[weights[0]].values())

    fresh = [nn.Parameter(torch.empty_like(weight, device="cpu")) for weight in weights]
    resumed = adamw(fresh, options)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    for weight, saved in zip(fresh, through_file(weights)):
        weight.data.copy_(saved.data)
    torch.manual_seed(9)
    train(resumed, 5, start=30), train(optimizer, 5, start=30)
    assert_same(fresh, weights)


def test_a_non_finite_update_is_not_hidden(format):
    weight = parameter(format)
    weight.grad = gradient(weight.shape, 0)
    weight.grad[3, 70] = math.nan
    ADAMW["8bit"]([weight]).step()
    spoiled = values(weight).isnan()
    assert spoiled[3, 70]
    assert spoiled.sum() == (1 if format in ("fp8", "int8", "int12") else 64)


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.normal_,
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        nn.init.orthogonal_,
        nn.init.zeros_,
        nn.init.eye_,
        lambda weight: nn.init.constant_(weight, 0.3),
        lambda weight: nn.init.trunc_normal_(weight, std=1.5),
        lambda weight: weight.data.normal_().mul_(0.02),
    ],
)
def test_initialisers(format, initialise):
    weight, expected = parameter(format), nn.Parameter(torch.empty(64, 301))
    try:
        for tensor in (weight, expected):
            torch.manual_seed(3)
            initialise(tensor)
    except NotImplementedError as error:
        assert torch.__version__ < "2.13"
        assert "trunc_normal_" in str(error)  # noqa: PT017
        return
    spread = values(expected).std()
    assert abs(values(weight).std() - spread) <= 0.05 * spread + 1e-7
    assert (flat([weight]) - flat([expected])).abs().median() <= ROUNDING_ERROR[format] * spread + 1e-7


@pytest.mark.parametrize("new", [torch.randn(5, 7), torch.randn(64, 301).bfloat16()])
def test_assigning_data_moves_the_payload_too(format, new):
    weight = parameter(format)
    weight.data = new
    assert (weight.shape, weight.dtype, weight.device, weight.codes.device) == (new.shape, new.dtype, *[new.device] * 2)
    assert relative_error(weight, new) < 2 * ROUNDING_ERROR[format]
    other = quantize(torch.randn(3, 130), "int8")
    weight = parameter(format)
    weight.data = other
    assert_same(weight, other)


def test_tensors_modelled_on_a_weight_are_plain(format):
    weight = parameter(format)
    for new in (torch.zeros_like(weight), torch.empty_like(weight), weight.new_zeros(2, 301), torch.ones_like(weight)):
        assert type(new) is torch.Tensor


def test_copies_stay_parameters(format):
    weight = parameter(format)
    weight.note = "kept"
    assert copy.deepcopy(weight).note == "kept"
    for twin in (copy.deepcopy(weight), through_file(weight)):
        assert isinstance(twin, nn.Parameter)
        assert twin.requires_grad
        assert_same(twin, weight)


def test_repr(format):
    assert_expected_inline(
        repr(nn.Parameter(quantize(torch.ones(2, 3), format, block_size=32))).replace(format, "FORMAT"),
        """QuantizedWeight(format='FORMAT', block_size=32, shape=(2, 3), dtype=torch.float32, device='cpu', requires_grad=True)""",  # noqa: E501
    )


@pytest.mark.parametrize("kind", ["weight", "state", "gradient"])
def test_it_cannot_become_a_plain_tensors_data(kind, format):
    layer, plain = lowbit.quantize_(torch.nn.Linear(128, 64), format), torch.nn.Parameter(torch.ones(64, 128))
    lowbit.quantize_gradients_(layer)
    layer(torch.ones(128)).sum().backward()
    state = lowbit.QuantizedState.from_tensor(plain.detach(), "8bit")
    with pytest.raises(TypeError, match=r"plain.data.copy_\(quantized\)"):
        plain.data = {"weight": layer.weight.data, "state": state, "gradient": layer.weight.grad}[kind]
    assert plain.sum() == plain.numel()
