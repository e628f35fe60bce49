"""Tensors of over 2³¹ elements. This needs 12 GB."""

import pytest
import torch
from helpers import ADAMW


@pytest.mark.parametrize("shape", [(2**31 + 257,), (2**21 + 1, 1025)])
def test_the_tail_of_a_huge_tensor_is_updated(shape):
    param = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16))
    param.grad = torch.zeros_like(param)
    param.grad.view(-1)[-100:] = 1
    optimizer = ADAMW["4bit"]([param], lr=0.5)
    optimizer.step()
    weights = param.detach().view(-1)
    assert weights[-100:].tolist() == [-0.5] * 100
    assert weights[:-100].min() == 0
    assert optimizer.state[param]["exp_avg"].view(-1)[-100:].tolist() == pytest.approx([0.1] * 100)
