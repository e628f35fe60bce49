"""Rounding noise is new in each step, even where the step count and the gradient are not."""

import pytest
import torch
from helpers import exact
from torch import nn

import lowbit
from lowbit.optim import AdamW4bit, SGD8bit


def weight():
    param = nn.Parameter(torch.rand(64, 128).add(1).bfloat16())
    param.grad = torch.ones_like(param)
    return param


@pytest.mark.parametrize("capturable", [False, True])
def test_where_an_fp32_count_would_stick(capturable):
    param = weight()
    optimizer = SGD8bit([param], lr=1e-4, capturable=capturable)
    optimizer.step()
    optimizer.state[param]["step"].fill_(2**24)
    start = exact(param)
    for _ in range(200):
        optimizer.step()
    assert (start - param).mean().item() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize(
    "build",
    [
        lambda params: SGD8bit(params, lr=1e-4),
        lambda params: lowbit.quantize_optimizer_(torch.optim.SGD(params, lr=1e-4), "8bit"),
    ],
)
def test_with_a_new_optimizer_for_each_step(build):
    param = weight()
    start = exact(param)
    for _ in range(200):
        build([param]).step()
    assert (start - param).mean().item() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("betas", [(0.9, 0.5), (0.95, 0.9), (0.9, 0.0)])
def test_4bit_adam_has_a_longest_step_where_exact_adam_has_none(betas):
    param = nn.Parameter(torch.zeros(64, 128))
    optimizer = AdamW4bit([param], lr=1, betas=betas, weight_decay=0)
    for _ in range(30):
        before, param.grad = exact(param), torch.randn(64, 128) * 10 ** torch.randn(64, 128).mul(2)
        optimizer.step()
        assert (param - before).abs().max() < 10.001
