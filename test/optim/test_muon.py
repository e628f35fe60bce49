import copy

import pytest
import torch
from helpers import assert_same, drift, gradient, make_params, params_of, through_file, train
from torch import nn

import lowbit
from lowbit.optim import AdamW8bit, AdEMAMix8bit, Muon4bit, Muon8bit, MuonFp8

MATRICES = [(64, 128), (130, 40), (3, 11)]
needs_stock = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has Muon from 2.9")


@needs_stock
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.8, "ns_steps": 3}, {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 1.0}],
)
def test_with_fp32_state_it_follows_pytorchs_muon(options):
    ours = train(Muon8bit(make_params(MATRICES), 0.02, state_format="fp32", **options), 10)
    stock = train(torch.optim.Muon(make_params(MATRICES), 0.02, **options), 10)
    # A last bit of the momentum can change one of BF16, which the iteration spreads at its own precision of 2**-8.
    assert drift(params_of(ours), params_of(stock), make_params(MATRICES)) < 2**-8
    ours.load_state_dict(stock.state_dict())
    assert drift(params_of(train(ours, 3, 10)), params_of(train(stock, 3, 10)), make_params(MATRICES)) < 2**-8


@pytest.mark.parametrize(("cls", "bound"), [(Muon8bit, 0.04), (MuonFp8, 0.1), (Muon4bit, 0.5)])
def test_low_bit_momentum_stays_near_fp32s(cls, bound):
    ours, exact = (train(cls(make_params(MATRICES), 0.02, state_format=format), 20) for format in (None, "fp32"))
    assert ours.state[params_of(ours)[0]]["momentum_buffer"].format == cls.default_format
    assert drift(params_of(ours), params_of(exact), make_params(MATRICES)) < bound


def test_vectors_and_groups_without_muon_take_adamw():
    params, expected = make_params([(64, 128), (5000,), (17, 301)]), make_params([(64, 128), (5000,), (17, 301)])
    ours = train(Muon8bit([{"params": params[:2]}, {"params": params[2:], "use_muon": False}]), 4)
    train(AdamW8bit(expected, betas=(0.9, 0.95), weight_decay=0.1), 4)
    assert_same(params[1:], expected[1:])
    assert [len(group["params"]) for group in ours.param_groups] == [2, 1]
    assert ours.state[params[0]].keys() == {"step", "momentum_buffer"}


@pytest.mark.parametrize(
    ("shape", "stacked", "parts"),
    [
        ((16, 8, 3, 3), None, (1, 16, 72)),
        ((16, 40, 3), None, (1, 16, 120)),
        ((3, 48, 32), None, (3, 48, 32)),
        ((3, 48, 32), False, (1, 3, 1536)),
        ((4, 8, 16), True, (4, 8, 16)),
    ],
)
def test_convolutions_are_flattened_and_experts_kept_apart(shape, stacked, parts):
    (param,), grad = make_params([shape]), gradient(shape, 0)
    matrices = [nn.Parameter(each.clone()) for each in param.detach().view(parts)]
    param.grad = grad
    for matrix, own in zip(matrices, grad.view(parts)):
        matrix.grad = own
    Muon8bit([param], 0.1, stacked=stacked).step()
    Muon8bit(matrices, 0.1).step()
    assert drift([param], [torch.stack(matrices)], make_params([shape])) < 2**-6  # a batch sums in another order


@pytest.mark.parametrize("cls", [Muon4bit, AdEMAMix8bit])
@pytest.mark.parametrize("route", ["state dict", "checkpoint"])
def test_a_resume_is_exact(cls, route, tmp_path):
    def start():
        model = lowbit.quantize_(nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 8)).bfloat16(), "int12")
        return model, cls(model.parameters())

    saved, resumed = start(), start()
    train(saved[1], 3)
    if route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, *saved)
        lowbit.load_checkpoint(tmp_path, *resumed)
    for old, new in zip(saved, resumed) if route == "state dict" else ():
        new.load_state_dict(through_file(old.state_dict()))
    assert_same(params_of(train(resumed[1], 4, 3)), params_of(train(saved[1], 4, 3)))


def test_stepping_in_backward_changes_nothing():
    model = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 8))
    models = model, copy.deepcopy(model)
    optimizers = [Muon8bit(each.parameters()) for each in models]
    lowbit.step_in_backward(optimizers[0], max_norm=1e9)
    for each, optimizer in [*zip(models, optimizers)] * 3:
        each(torch.ones(2, 128)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(*map(params_of, optimizers))


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        *((Muon8bit, x) for x in [{"momentum": 1}, {"ns_steps": 100}, {"adjust_lr_fn": "rms"}, {"capturable": True}]),
        *((AdEMAMix8bit, x) for x in [{"betas": (0.9, 0.99)}, {"t_alpha": 0}, {"alpha": -1}]),
    ],
)
def test_bad_options_are_named(cls, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cls(make_params(MATRICES), **options)


def ademamix_in_fp64(params, steps, lr, betas, alpha, warm_up, decay):
    """The paper's algorithm 1."""
    (b1, b2, b3), logs = betas, torch.tensor(betas, dtype=torch.float64).log()
    for position, start in enumerate(params):
        w, (m, slow, v) = start.detach().double(), torch.zeros(3, *start.shape, dtype=torch.float64)
        for t in range(1, steps + 1):
            g, share = gradient(w.shape, t - 1, position).double(), min(t / warm_up, 1) if warm_up else 1
            beta3 = min((logs[0] * logs[2] / ((1 - share) * logs[2] + share * logs[0])).exp().item(), b3)
            m, slow, v = b1 * m + (1 - b1) * g, beta3 * slow + (1 - beta3) * g, b2 * v + (1 - b2) * g * g
            w = w - lr * ((m / (1 - b1**t) + alpha * share * slow) / ((v / (1 - b2**t)).sqrt() + 1e-8) + decay * w)
        yield w


@pytest.mark.parametrize(("warm_up", "capturable"), [(None, False), (20, False), (20, True)])
@pytest.mark.parametrize(("format", "bound"), [("fp32", 1e-4), ("8bit", 0.03)])
def test_ademamix_follows_the_paper(format, bound, warm_up, capturable):
    options = {"t_alpha": warm_up, "t_beta3": warm_up, "state_format": format, "capturable": capturable}
    ours = train(AdEMAMix8bit(make_params(), 1e-3, (0.9, 0.999, 0.99), 3.0, weight_decay=0.1, **options), 40)
    expected = list(ademamix_in_fp64(make_params(), 40, 1e-3, (0.9, 0.999, 0.99), 3.0, warm_up, 0.1))
    assert drift(params_of(ours), expected, make_params()) < bound
