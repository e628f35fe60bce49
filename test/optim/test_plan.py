"""The cached plan sees every live edit, keeps no memory alive, and takes a multiplier and a skip flag."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from helpers import assert_same, gradient, make_params, params_of, train
from torch import nn

import lowbit
from lowbit.optim import AdamW8bit, SGD8bit
from lowbit.optim.params import param_ranges
from lowbit.optim.step import fused_step
from lowbit.optim.step.control import GradientControl
from lowbit.optim.step.driver import step_params

SHAPES = [(128, 128), (128, 128), (40, 130), (5,)]


def set_option(**options):
    return lambda optimizer, param: optimizer.param_groups[0].update(options)


def set_data(change):
    return lambda optimizer, param: setattr(param, "data", change(param.data))


def set_state(key, change):
    return lambda optimizer, param: optimizer.state[param].update({key: change(optimizer.state[param][key])})


def requantize(optimizer, param):
    lowbit.quantize_(nn.ParameterList([param]), "int8", lambda *_: True, preserve_init=True)


EDITS = {
    "lr": set_option(lr=0.1),
    "betas": set_option(betas=(0.5, 0.6)),
    "amsgrad": set_option(amsgrad=True),
    "maximize": set_option(maximize=True),
    "format": set_option(state_format="4bit"),
    "formats in place": lambda optimizer, param: optimizer.param_groups[0]["state_formats"].update(exp_avg="fp32"),
    "block size": set_option(block_size=32),
    "seed": set_option(seed=5),
    "no masters": set_option(master_weight_bits=None),
    "reference": set_option(fused=False),
    "capturable": set_option(capturable=True),
    "order": lambda optimizer, param: optimizer.param_groups[0]["params"].reverse(),
    "fewer": lambda optimizer, param: optimizer.param_groups[0]["params"].pop(0),
    "group in front": lambda optimizer, param: optimizer.param_groups.insert(
        0, optimizer.param_groups[0] | {"params": make_params([(3,)])}
    ),
    "new data": set_data(lambda data: data * 2),
    "transposed data": set_data(lambda data: data.t()),
    "data of another dtype": set_data(lambda data: data.half()),
    "data at the same address": set_data(lambda data: data.view(torch.float16)),
    "shared memory": lambda optimizer, param: [
        each.share_memory_() for each in (param, *optimizer.state[param].values())
    ],
    "shared codes": lambda optimizer, param: optimizer.state[param]["exp_avg"].codes.share_memory_(),
    "alias of another": lambda optimizer, param: setattr(param, "data", params_of(optimizer)[1].data),
    "quantized": requantize,
    "plain state": set_state("exp_avg", lambda state: torch.ones(state.shape)),
    "copied state": set_state("exp_avg", lambda state: state.clone().mul_(0.5)),
    "state data": lambda optimizer, param: setattr(optimizer.state[param]["exp_avg"], "data", torch.ones(128, 128)),
    "state dropped": lambda optimizer, param: optimizer.state.pop(param),
    "all state dropped": lambda optimizer, param: setattr(optimizer, "state", type(optimizer.state)(dict)),
    "new count": set_state("step", lambda step: 7),
    "count in place": lambda optimizer, param: optimizer.state[param]["step"].fill_(7),
    "count data": lambda optimizer, param: setattr(optimizer.state[param]["step"], "data", torch.tensor(7.0)),
    "master": set_state("master_weight", torch.zeros_like),
    "loaded": lambda optimizer, param: optimizer.load_state_dict(optimizer.state_dict()),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_step_after_an_edit_is_that_of_a_fresh_plan(name):
    def run(keeps_plan):
        optimizer = train(AdamW8bit(make_params(SHAPES, torch.bfloat16), master_weight_bits=32), 2)
        for step in range(2, 4):
            if step == 2 or name == "quantized":
                EDITS[name](optimizer, params_of(optimizer)[0])
            if not keeps_plan:
                fused_step.plans_of(optimizer).clear()
            optimizer.zero_grad()
            train(optimizer, 1, step)
        return params_of(optimizer), [optimizer.state[param] for param in params_of(optimizer)]

    assert_same(run(keeps_plan=True), run(keeps_plan=False))


def planned_in(steps, optimizer, absent=lambda step: ()):
    counts, held = [], []
    for step in range(steps):
        for position, param in enumerate(params_of(optimizer)):
            param.grad = None if position in absent(step) else gradient(param.shape, step, position)
            held.append(param.grad)  # so that each new gradient has a new address
        with mock.patch.object(fused_step, "noise_for", wraps=fused_step.noise_for) as spy:
            optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        counts.append(spy.call_count)
    return counts


def test_new_gradients_and_rates_need_no_new_plan():
    fused, reference = (AdamW8bit(make_params(SHAPES), fused=fused) for fused in (None, False))
    assert planned_in(3, fused) == [4, 0, 0]
    planned_in(3, reference)
    assert_same(params_of(fused), params_of(reference))


def test_gradients_that_come_and_go_spare_the_others_plan():
    fused, reference = (AdamW8bit(make_params([(64, 128)] * 10), fused=fused) for fused in (None, False))
    assert planned_in(6, fused, lambda step: [step % 2])[3:] == [1, 1, 1]
    planned_in(6, reference, lambda step: [step % 2])
    assert_same(
        [params_of(fused), fused.state_dict()["state"]], [params_of(reference), reference.state_dict()["state"]]
    )


def test_the_plan_keeps_no_gradient_state_or_optimizer_alive():
    optimizer = train(AdamW8bit(make_params(SHAPES, torch.bfloat16), master_weight_bits=32), 2)
    param = params_of(optimizer)[0]
    state = optimizer.state[param]
    references = [weakref.ref(each) for each in (param.grad, state["exp_avg"].codes, state["master_weight"])]
    optimizer.zero_grad()
    state.clear()
    assert [reference() for reference in references] == [None] * 3
    reference = weakref.ref(optimizer)
    del optimizer
    assert reference() is None


BUILDERS = [
    AdamW8bit,
    lambda params: SGD8bit(params, momentum=0.9, maximize=True),
    lambda params: lowbit.quantize_optimizer_(torch.optim.RMSprop(params), "8bit"),
]


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("multiplier", [0.25, torch.tensor(0.25)])
def test_a_multiplier_scales_the_gradients_and_a_skipped_step_changes_nothing(build, multiplier):
    ours, expected = (train(build(make_params(SHAPES)), 1) for _ in range(2))
    for param in params_of(expected):
        param.grad *= 0.25
    for skip in (0.0, 1.0, 0.0):
        step_params(ours, param_ranges(ours), GradientControl(multiplier, torch.tensor([skip])))
    expected.step(), expected.step()
    assert_same([params_of(ours), ours.state_dict()], [params_of(expected), expected.state_dict()])


class OnDevice(torch.Tensor):
    """A flag that the host must not read."""

    is_cpu = False

    def item(self):
        raise AssertionError("This would wait for the device.")

    __bool__ = __float__ = item

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("fused", [None, False])
def test_a_flag_on_the_device_skips_inside_the_kernel(fused):
    ours, expected = (train(AdamW8bit(make_params(SHAPES), fused=fused, capturable=True), 1) for _ in range(2))
    before = copy.deepcopy([params_of(ours), ours.state_dict()])
    for skip in (1.0, 0.0):
        assert_same([params_of(ours), ours.state_dict()], before)
        control = GradientControl(*(torch.tensor(each).as_subclass(OnDevice) for each in (1.0, skip)))
        step_params(ours, param_ranges(ours), control)
    expected.step()
    assert_same([params_of(ours), ours.state_dict()], [params_of(expected), expected.state_dict()])
