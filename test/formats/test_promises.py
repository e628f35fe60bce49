"""What a graph promises a back end has to be true, since only a GPU acts on it."""

import functools

import pytest
import torch
from devices import EXACT, launcher_with
from programs import FP32, adamw

from lowbit.formats.absmax import AbsmaxCodec
from lowbit.formats.catalog import CODECS
from lowbit.formats.layout import Layout
from lowbit.formats.noise import Rounding
from lowbit.ir import Op, Promise, divide_by_integer
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job


def _level(trace, result, magnitude, sign):
    result.store(CODECS["sqrt8"].code_of(magnitude.value, magnitude.value, Rounding(toward_zero=sign.value < 0.0)))


@pytest.mark.parametrize("toward_zero", [False, True])
@pytest.mark.parametrize("last_bits", [-3, 0, 3])
def test_a_rough_root_finds_the_level_of_the_exact_one(last_bits, toward_zero):
    def rough(x):
        return torch.where(x > 0, (EXACT[Op.SQRT](x).view(torch.int32) + last_bits).view(torch.float32), x)

    magnitudes = torch.arange(16 * 127**2 + 1) / 16
    result, sign = torch.empty_like(magnitudes, dtype=torch.int32), torch.full_like(magnitudes, 0.5 - toward_zero)
    job = Job(Layout(1, len(result)), {"result": result, "magnitude": magnitudes, "sign": sign})
    launcher_with({Op.SQRT: rough}, job.program(_level))([job])
    assert torch.equal(result, (magnitudes.double().sqrt() + (0 if toward_zero else 0.5)).floor().int())


@pytest.mark.parametrize("format", ["8bit", "fp8", "4bit"])
def test_only_a_shortcut_promises_an_elements_range(format):
    program = adamw(format, FP32, FP32)
    promised = [
        [node.op for node in graph.nodes if node.detail is Promise.IN_RANGE and node.span == 1]
        for graph in (program.general, program.speculative)
    ]
    assert promised == [[], [Op.SQRT, Op.DIV]]


def _quotient(trace, result, x, *, divisor):
    result.store(divide_by_integer(x.value, divisor))


@pytest.mark.parametrize("divisor", sorted({x.largest_level for x in CODECS.values() if isinstance(x, AbsmaxCodec)}))
def test_dividing_by_a_largest_level_is_exact_for_every_mantissa(divisor):
    x = (torch.arange(1 << 23, dtype=torch.int32) + (127 << 23)).view(torch.float32)
    x = torch.cat([x, x[::64] * (divisor * 2.0**-126), x[::64] * 2.0**127])
    result = torch.empty_like(x)
    run(functools.partial(_quotient, divisor=divisor), Job(Layout(1, len(x)), {"result": result, "x": x}))
    assert torch.equal(result, (x.double() / divisor).float())
