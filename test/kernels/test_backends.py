"""Every back end gives the reference's bits."""

import math

import pytest
import torch
from helpers import ADAMW, DTYPES, FORMATS, assert_same, make_params, params_of, train
from hypothesis import given
from hypothesis import strategies as st

from lowbit import QuantizedState
from lowbit.kernels import dispatch
from lowbit.kernels.backends import backend_for, use_backend


def snapshot(optimizer):
    return [param.detach() for param in params_of(optimizer)], optimizer.state_dict()["state"]


def awkward_run(build, dtype=torch.float32):
    """Ordinary steps, and then gradients that fail every guard of the fast path in some tile."""
    optimizer = train(build(make_params([(3, 2500), (17, 301), (700, 9), (33,), ()], dtype)), 2)
    for param in params_of(optimizer)[:3]:
        grad = param.grad.view(-1)
        grad[:600], grad[700], grad[1100], grad[2600] = 0, math.inf, math.nan, 6e4
        grad[3000:3300] *= torch.logspace(-25, 0, 300).to(dtype)
    optimizer.step()
    return snapshot(train(optimizer, 2, start=3))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [*((dtype, {}) for dtype in DTYPES), (torch.float32, {"amsgrad": True, "maximize": True, "block_size": 16})],
)
def test_step_matches_the_reference(format, dtype, options):
    def build(params):
        return ADAMW[format](params, **options)

    with use_backend("reference"):
        expected = awkward_run(build, dtype)
    assert_same(awkward_run(build, dtype), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("signed", [True, False])
@given(st.integers(1, 4), st.integers(1, 1400), st.lists(st.floats(width=32), max_size=5))
def test_codecs_match_the_reference(format, signed, rows, columns, oddities):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns))
    values.view(-1)[: len(oddities)] = torch.tensor(oddities)[: values.numel()]
    values = values if signed else values.abs()

    def round_trip():
        state = QuantizedState.from_tensor(values, format, signed=signed)
        return state.clone(), state.add_(0.01), state.dequantize()

    with use_backend("reference"):
        expected = round_trip()
    assert_same(round_trip(), expected)


@pytest.mark.parametrize("format", ["8bit", "4bit"])
def test_chunk_size_changes_nothing(format, monkeypatch):
    expected = snapshot(train(ADAMW[format](make_params(dtype=torch.bfloat16)), 2))
    monkeypatch.setattr(dispatch, "CHUNK_SIZE", 512)
    assert_same(snapshot(train(ADAMW[format](make_params(dtype=torch.bfloat16), fused=False), 2)), expected)


def test_the_fused_kernel_is_the_default_on_cpu():
    assert backend_for(torch.device("cpu")).name == "cpu"


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("LOWBIT_BACKEND", "cuda")
    with pytest.raises(ValueError, match="Unknown back end 'cuda'"):
        train(ADAMW["8bit"](make_params()), 1)
