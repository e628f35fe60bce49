"""`CPUOffloadOptimizer` and `_AdamW`."""

import copy

import pytest
import torch
from helpers import assert_same, drift, make_params, params_of, through_file, train
from torch import nn

import lowbit
from lowbit import compat
from lowbit.optim import AdamW8bit, CPUOffloadOptimizer, _AdamW
from lowbit.optim.step.host_gradient import HostGradient

pytestmark = pytest.mark.filterwarnings("ignore:.*saves nothing for parameters on the CPU", "ignore:.*can clip them")


class Unknown(torch.optim.SGD):
    def step(self, closure=None):
        with torch.no_grad():
            for group in self.param_groups:
                for param in (param for param in group["params"] if param.grad is not None):
                    total = self.state[param].setdefault("total", torch.zeros_like(param))
                    param.sub_(total.mul_(0.5).add_(param.grad), alpha=group["lr"])


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64), nn.Linear(64, 64))
    model[2].weight.requires_grad_(False)
    return model


def backward(model, step=0):
    model(torch.randn(4, 64, generator=torch.Generator().manual_seed(step))).square().sum().backward()


def fit(model, optimizers, steps):
    for step in steps:
        backward(model, step)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 / (1 + step)  # after backward, as some loops do
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


@pytest.mark.parametrize("offload_gradients", [False, True])
@pytest.mark.parametrize("cls", [torch.optim.AdamW, AdamW8bit, Unknown])
def test_it_steps_as_its_class_does_and_resumes_exactly(cls, offload_gradients, tmp_path):
    model, twin, plain = make_model(), make_model(), make_model()
    optimizer, resumed = (
        CPUOffloadOptimizer(each.parameters(), cls, offload_gradients=offload_gradients, lr=1.0)
        for each in (model, twin)
    )
    assert isinstance(optimizer, CPUOffloadOptimizer)
    fit(model, [optimizer], range(3))
    lowbit.save_checkpoint(tmp_path, model, optimizer)
    lowbit.load_checkpoint(tmp_path, twin, resumed)
    assert_same(fit(twin, [resumed], range(3, 7)), fit(model, [optimizer], range(3, 7)))
    reference = cls(plain.parameters(), lr=1.0)
    assert not isinstance(reference, CPUOffloadOptimizer)
    assert_same(list(model.parameters()), fit(plain, [reference], range(7)))


@pytest.mark.parametrize("cls", [torch.optim.AdamW, AdamW8bit])
@pytest.mark.parametrize(("options", "on_host"), [({}, [True, False]), ({"minimal_size": 33}, [True, True])])
def test_only_the_state_of_large_parameters_is_on_the_host(cls, options, on_host, stepping_device):
    params = make_params([(33, 130), (33,)], device=stepping_device)
    optimizer = train(CPUOffloadOptimizer(params, cls, **options), 2)
    assert [optimizer.state[param]["exp_avg"].is_cpu for param in params] == on_host


def test_gradients_wait_on_the_host(stepping_device):
    runs = []
    for offload_gradients in (True, False):
        params = make_params([(33, 130), (33,)], device=stepping_device)
        optimizer = CPUOffloadOptimizer(params, offload_gradients=offload_gradients)
        sum(param.square().sum() for param in params).backward()
        assert [isinstance(param.grad, HostGradient) for param in params] == [offload_gradients, False]
        optimizer.step()
        runs.append(params)
    assert_same(*runs)


def test_offloaded_gradients_accumulate_and_are_clipped():
    def run(offload_gradients):
        model = make_model()
        optimizer = CPUOffloadOptimizer(model.parameters(), torch.optim.SGD, offload_gradients=offload_gradients, lr=1)
        for _ in range(2):
            backward(model), model.zero_grad(), backward(model), backward(model)
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3) > 1e-3
            optimizer.step()
        return list(model.parameters())

    assert_same(run(True), run(False))


def test_what_offloaded_gradients_rule_out_is_refused():
    model = make_model()
    optimizer = CPUOffloadOptimizer(model.parameters(), offload_gradients=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(64)).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler cannot check"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="no gradients to offload"):
        lowbit.step_in_backward(optimizer, max_norm=1.0)
    assert_same(model.state_dict(), make_model().state_dict())


def test_a_later_optimizer_takes_over_the_gradients():
    model, plain = make_model(), make_model()
    both = [CPUOffloadOptimizer(model.parameters(), offload_gradients=True) for _ in range(2)]
    assert_same(fit(model, both[1:], range(2)), fit(plain, [torch.optim.AdamW(plain.parameters())], range(2)))


def test_it_continues_a_run_that_torchao_saved():
    """torchao's class needs a GPU. It has one optimizer for each large parameter, and one for the small ones."""
    model = make_model()
    trained = [param for param in model.parameters() if param.requires_grad]
    large = [torch.optim.AdamW([param], weight_decay=0.3) for param in trained if param.numel() >= 4096]
    small = torch.optim.AdamW([param for param in trained if param.numel() < 4096], weight_decay=0.3)
    fit(model, [*large, small], range(3))
    saved = through_file({"offloaded": [each.state_dict() for each in large], "on-device": small.state_dict()})
    twin = copy.deepcopy(model)
    with pytest.raises(ValueError, match="same groups, frozen parameters and minimal_size"):
        CPUOffloadOptimizer(twin.parameters(), minimal_size=100).load_state_dict(saved)
    resumed = CPUOffloadOptimizer(twin.parameters())
    resumed.load_state_dict(saved)
    assert_same(fit(twin, [resumed], range(3, 7)), fit(model, [*large, small], range(3, 7)))


@pytest.mark.parametrize(
    "options", [{"minimal_size": -1}, {"offload_gradients": "yes"}, {"optimizer_class": "AdamW"}, {"offload": False}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        CPUOffloadOptimizer(make_params(), **options)


def test_adamw_has_fp32_state_and_the_steps_of_stock_adamw():
    optimizer, stock = train(_AdamW(make_params()), 10), train(torch.optim.AdamW(make_params()), 10)
    assert {type(tensor) for tensor in compat.tensors_in(list(optimizer.state.values()))} == {torch.Tensor}
    assert drift(params_of(optimizer), params_of(stock), make_params()) < 1e-5
