"""A converted class whose state shares memory computes what the unconverted one does."""

import copy

import pytest
import torch
from helpers import gradient, relative_error, through_file
from torch import nn

import lowbit

ALIASES = {
    "another key": lambda param, momentum: momentum,
    "a flat view": lambda param, momentum: momentum.view(-1),
    "a row": lambda param, momentum: momentum[3],
    "a transposed view": lambda param, momentum: momentum.t(),
    "a list": lambda param, momentum: [momentum],
    "a tuple in a dict": lambda param, momentum: {"inner": (1, momentum)},
    "the weight": lambda param, momentum: param.data,
    "the gradient": lambda param, momentum: param.grad,
}


class Aliasing(torch.optim.Optimizer):
    def __init__(self, params, alias):
        super().__init__(params, {"alias": alias})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            if "momentum" not in state:
                state["momentum"] = torch.zeros_like(param)
                state["alias"] = ALIASES[self.defaults["alias"]](param, state["momentum"])
            state["momentum"].lerp_(param.grad, 0.1)
            seen = state["alias"]
            seen = seen[0] if isinstance(seen, list) else seen["inner"][1] if isinstance(seen, dict) else seen
            param.sub_(seen.reshape(-1, param.shape[1]) + state["momentum"], alpha=0.1)


def advance(optimizer, steps, set_to_none=True):
    (param,) = optimizer.param_groups[0]["params"]
    for step in steps:
        (param * gradient(param.shape, step)).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return param


def build(alias):
    return Aliasing([nn.Parameter(torch.zeros(64, 128))], alias)


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("granularity", [None, "parameter", "all"])
@pytest.mark.parametrize(("format", "steps_before"), [("fp32", 0), ("8bit", 0), ("fp32", 2)])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_it_follows_the_unconverted_class(alias, granularity, format, steps_before, set_to_none):
    advance(optimizer := build(alias), range(steps_before), set_to_none)
    lowbit.quantize_optimizer_(optimizer, format, granularity=granularity)
    found, expected = (
        advance(optimizer, range(steps_before, 8), set_to_none),
        advance(build(alias), range(8), set_to_none),
    )
    assert relative_error(found, expected) < (1e-6 if format == "fp32" else 0.02)


@pytest.mark.parametrize("alias", ["another key", "a row", "a list"])
@pytest.mark.parametrize("route", ["state dict", "checkpoint", "unconverted"])
def test_aliases_survive_a_resume(alias, route, tmp_path):
    saved, resumed = build(alias), lowbit.quantize_optimizer_(build(alias), "fp32")
    saved = saved if route == "unconverted" else lowbit.quantize_optimizer_(saved, "fp32")
    advance(saved, range(3))
    models = [nn.ParameterList(each.param_groups[0]["params"]) for each in (saved, resumed)]
    if route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, models[0], saved)
        lowbit.load_checkpoint(tmp_path, models[1], resumed)
    else:
        models[1].load_state_dict(copy.deepcopy(models[0].state_dict()))
        resumed.load_state_dict(through_file(saved.state_dict()))
    assert relative_error(advance(resumed, range(3, 8)), advance(build(alias), range(8))) < 1e-6
