"""Rounding must not push the weights anywhere, however the optimizer is used and whatever lies beside them."""

import pytest
import torch
from helpers import ADAMW, FORMATS, make_params, values
from torch import nn

import lowbit
from lowbit.optim import AdamW8bit, Lion8bit

BUILDERS = {
    "fused": lambda params: Lion8bit(params, lr=2e-4),
    "converted": lambda params: lowbit.quantize_optimizer_(torch.optim.Rprop(params, lr=2e-4), "8bit"),
}


def weight(kind, seed=0):
    start = torch.rand(32, 128, generator=torch.Generator().manual_seed(seed)) / 2 + 1.25
    return nn.Parameter(lowbit.quantize(start, kind) if isinstance(kind, str) else start.to(kind))


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("kind", [torch.bfloat16, "int8", "fp8"])
@pytest.mark.parametrize("how", ["new optimizer", "cleared state"])
def test_errors_cancel_when_every_step_is_the_first(name, kind, how):
    """Each step is exactly -lr. With the same noise each time, some weights would never move, and others run away."""
    param, steps = weight(kind), 200
    start, optimizer = values(param), BUILDERS[name]([param])
    for _ in range(steps):
        if how == "new optimizer":
            optimizer = BUILDERS[name]([param])
        optimizer.state.clear()
        param.grad = torch.randn(param.shape).abs().to(param.dtype)
        optimizer.step()
    error, level = values(param) - start + steps * 2e-4, {torch.bfloat16: 2**-7, "int8": 1.75 / 127, "fp8": 0.125}[kind]
    random_walk = (steps * 2e-4 * level) ** 0.5
    assert error.mean().abs() < 4 * random_walk / error.numel() ** 0.5
    assert error.std() < 1.2 * random_walk


def test_the_second_moment_follows_when_the_count_is_stuck():
    """An FP32 count stops at 2**24."""

    def error(is_stuck):
        param, sizes = nn.Parameter(torch.zeros(32, 128)), torch.logspace(-1, 0, 128)
        optimizer = ADAMW["4bit"]([param], betas=(0.9, 0.99))
        for step in range(600):
            param.grad = torch.randn(32, 128) * sizes * (1 if step < 100 else 0.3)
            optimizer.step()
            optimizer.state[param]["step"].fill_(2**24 if is_stuck else 2**20 + step)
        return (optimizer.state[param]["exp_avg_sq"] / (0.3 * sizes) ** 2).log2().square().mean().sqrt().item()

    assert error(is_stuck=True) == pytest.approx(error(is_stuck=False), rel=0.1)


@pytest.mark.parametrize("other", ["gradients", "opposite gradients", "doubled gradients", "weights"])
def test_two_optimizers_with_one_seed_round_independently(other):
    def error(start, grad):
        param = nn.Parameter(torch.full((64, 1024), start, dtype=torch.bfloat16))
        param.grad = grad.bfloat16()
        Lion8bit([param], lr=2**-8).step()  # half a level
        return (values(param) - start + 2**-8 * grad.sign()).flatten()

    grad = torch.randn(64, 1024)
    changes = {"gradients": torch.randn(64, 1024), "opposite gradients": -grad, "doubled gradients": 2 * grad}
    second = error(1.25 if other == "weights" else 1.5, changes.get(other, grad))
    assert torch.corrcoef(torch.stack([error(1.5, grad), second]))[0, 1].abs() < 4.5 / 256


@pytest.mark.parametrize(("format", "least"), [("8bit", 0.9), ("fp8", 0.9), ("4bit", 0.75)])
@pytest.mark.parametrize("is_steady", [False, True])
def test_an_outlier_does_not_slow_its_neighbours(format, least, is_steady):
    ratios = torch.logspace(2, 6, 13).view(-1, 1, 1)
    signal = torch.randn(13, 8, 256) * 0.3
    params = [nn.Parameter(torch.zeros(13 * 8, 256)) for _ in range(2)]
    optimizers = [cls([param], weight_decay=0) for cls, param in zip((ADAMW[format], torch.optim.AdamW), params)]
    for _ in range(1000):
        grad = signal + torch.randn(signal.shape)
        grad[..., ::128] = (1 if is_steady else grad[..., ::128].sign()) * ratios
        before = params[0].detach().clone()
        for param, optimizer in zip(params, optimizers):
            param.grad = grad.view(-1, 256)
            optimizer.step()
        assert (params[0] - before).abs().max() < (7.28e-3 if format == "4bit" else 3.5e-3)
    ours, exact = (values(param)[:, torch.arange(256) % 128 > 0].reshape(13, -1) for param in params)
    travel = (ours * exact).sum(1) / exact.square().sum(1)
    assert least < travel.min() <= travel.max() < 1.05


def test_the_state_does_not_depend_on_the_weights():
    optimizers = [AdamW8bit([weight(torch.bfloat16, seed)]) for seed in range(2)]
    for grad in torch.randn(3, 32, 128).bfloat16():
        for optimizer in optimizers:
            optimizer.param_groups[0]["params"][0].grad = grad
            optimizer.step()
    first, second = (optimizer.state_dict()["state"][0]["exp_avg_sq"] for optimizer in optimizers)
    assert first.equal(second)


@pytest.mark.parametrize("eps", [torch.finfo(torch.float32).tiny, 1e-41])
@pytest.mark.parametrize("format", FORMATS)
def test_the_tiniest_eps_leaves_weights_without_gradients_alone(format, eps):
    (param,), (start,) = make_params([(16, 512)]), make_params([(16, 512)])
    param.grad = torch.randn(16, 512).index_fill(0, torch.tensor(3), 0)
    ADAMW[format]([param], eps=eps, weight_decay=0).step()
    assert torch.equal(param[3], start[3])
