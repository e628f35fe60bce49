import math

import pytest
import torch
from helpers import FORMATS, ROUNDING_ERROR, assert_same, relative_error
from hypothesis import given
from hypothesis import strategies as st

from lowbit import QuantizedState
from lowbit.kernels.job import Noise
from lowbit.kernels.library.conversions import convert

quantize = QuantizedState.from_tensor
finite_blocks = st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=70)


def rounded_stochastically(values, format, signed):
    """Each hundred rows as in another step."""
    state = quantize(torch.zeros_like(values), format, signed=signed)
    for step, (target, source) in enumerate(zip(state.split(100), values.split(100))):
        convert(target._packed, source, Noise(key=7, step=step))
    return state.dequantize()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_error_is_small_at_any_magnitude(format, magnitude):
    signed = torch.randn(40, 301) * magnitude
    assert relative_error(quantize(signed, format), signed) < ROUNDING_ERROR[format]
    positive = (torch.rand(40, 301) + 0.1) * magnitude
    assert relative_error(quantize(positive, format, signed=False), positive) < ROUNDING_ERROR[format]


def test_fp8_codes_are_the_e4m3_numbers_that_torch_rounds_to():
    values = torch.randn(8, 256) * torch.logspace(-7, 0, 256)
    state = quantize(values, "fp8")
    expected = (values * (1 / state.scales[..., 0])).to(torch.float8_e4m3fn)
    assert_same(state.codes, expected.view(torch.uint8))
    assert_same(state.dequantize(), expected.float() * state.scales[..., 0])


def test_four_bit_codes_are_packed_low_half_first_and_rows_start_a_byte():
    values = torch.zeros(2, 129)
    values[:, :2], values[:, -1] = torch.tensor([49.0, -4.0]), 3.0
    codes = quantize(values, "4bit").codes
    assert codes.shape == (2, 65)
    assert codes[:, 0].tolist() == [0xE7] * 2
    assert codes[:, -1].tolist() == [0x07] * 2


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("signed", [True, False])
@given(values=finite_blocks)
def test_requantizing_changes_nothing(format, signed, values):
    values = torch.tensor(values) if signed else torch.tensor(values).abs()
    once = quantize(values, format, signed=signed, block_size=32).dequantize()
    assert once.isfinite().all()
    assert_same(quantize(once, format, signed=signed, block_size=32).dequantize(), once)


@pytest.mark.parametrize("format", FORMATS)
@given(values=finite_blocks)
def test_non_negative_codes_keep_zeros_ends_and_order(format, values):
    values = torch.tensor(values).abs().sort().values
    decoded = quantize(values, format, signed=False).dequantize()
    assert_same(decoded == 0, values == 0)
    assert_same(decoded.sort().values, decoded)
    assert decoded[-1] == values[-1]
    assert_same(decoded[values > 0][:1], values[values > 0][:1])


@pytest.mark.parametrize(("format", "bound"), [("8bit", 0.07), ("fp8", 0.07), ("4bit", 0.47)])
def test_one_vanishing_value_leaves_the_large_ones_their_fine_levels(format, bound):
    values = torch.rand(4, 128) * 0.9 + 0.1
    values[:, 0] = 1e-37
    # Half a fine level: 32, 16 and 12 octaves over 253, 125 and 13 steps.
    assert (quantize(values, format, signed=False).dequantize() / values - 1).abs().max() < bound


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_value_stays_so_and_spares_its_block(format, signed, bad):
    values = torch.rand(2, 200)
    values[0, 5] = 0
    expected = quantize(values, format, signed=signed).dequantize()
    values[0, 5] = bad
    decoded = quantize(values, format, signed=signed).dequantize()
    assert not decoded[0, 5].isfinite()
    decoded[0, 5] = 0
    assert_same(decoded, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_stochastic_rounding_of_signed_values_is_unbiased(format):
    row = torch.linspace(0.02, 1, 128) * torch.tensor([1.0, -1.0]).repeat(64)
    samples = rounded_stochastically(row.expand(4000, -1), format, signed=True).double()
    assert samples.std(0).max() > 0
    assert ((samples.mean(0) - row).abs() <= 4.5 * samples.std(0) / 4000**0.5 + 1e-4).all()


@pytest.mark.parametrize("format", FORMATS)
def test_stochastic_rounding_of_non_negative_values_is_unbiased_in_the_bit_pattern(format):
    row = torch.logspace(-15, 0, 128)
    samples = rounded_stochastically(row.expand(4000, -1), format, signed=False).view(torch.int32).double()
    assert ((samples.mean(0) - row.view(torch.int32)).abs() <= 4.5 * samples.std(0) / 4000**0.5 + 4096).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("signed", [True, False])
def test_requantizing_after_stochastic_rounding_changes_nothing(format, signed):
    rounded = rounded_stochastically(torch.rand(20000, 128) ** 9, format, signed)
    assert_same(quantize(rounded, format, signed=signed).dequantize(), rounded)


@pytest.mark.parametrize("format", FORMATS)
def test_stochastic_rounding_never_inflates_a_tiny_momentum(format):
    values = torch.full((4000, 128), 1e-6)
    values[:, 0] = 1
    assert rounded_stochastically(values, format, signed=True)[:, 1:].max() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_conversions_match_torch(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    widened = torch.empty(every.shape)
    convert(widened, every)
    assert_same(widened, every.float())

    between = widened[widened.abs() >= torch.finfo(dtype).tiny]
    between = torch.cat([widened, between * (1 + torch.finfo(dtype).eps / 2), between * 1.0003, between * 1.999])
    narrowed = torch.empty(between.shape, dtype=dtype)
    convert(narrowed, between)
    assert_same(narrowed, between.to(dtype))
