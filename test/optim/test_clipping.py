"""Clipping in backward, and `GradScaler`."""

import copy
import math
import sys
from unittest import mock

import pytest
import torch
from helpers import assert_same, relative_error, through_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit import quantize_optimizer_, step_in_backward
from lowbit.optim import AdamW8bit, SGD8bit

SGDS = {
    "stock": lambda params: torch.optim.SGD(params, lr=1.0),
    "fused": lambda params: SGD8bit(params, lr=1.0, state_format="fp32"),
    "converted": lambda params: quantize_optimizer_(torch.optim.SGD(params, lr=1.0), "8bit"),
}


def zeros(count=6):
    return nn.ParameterList([torch.zeros(64, 128) for _ in range(count)])


def backward(params, gradients):
    """The gradients arrive in the order given."""
    sum((param * gradient).sum() for param, gradient in reversed(list(zip(params, gradients)))).backward()


def update_of(params, optimizer, gradients):
    before = torch.stack(list(params)).detach()
    backward(params, gradients)
    optimizer.step()
    return before - torch.stack(list(params)).detach()


@pytest.mark.parametrize("build", SGDS.values(), ids=SGDS)
def test_each_gradient_is_clipped_by_the_documented_rule_and_within_its_bound(build):
    params, last, norms = zeros(), 0.0, []
    optimizer = build(params)
    handle = step_in_backward(optimizer, max_norm=2.0)
    update_of(params, optimizer, torch.zeros(6, 64, 128))  # the rehearsal, which rounds its gradients
    for size in (1e-3, 1e-1, 1e-1, 100.0, 1e-3, 1e-3):
        gradients = torch.randn(6, 64, 128) * size
        running = gradients.double().square().sum((1, 2)).cumsum(0).sqrt()
        factors = (2.0 / running.clamp(min=last)).clamp(max=1)
        update = update_of(params, optimizer, gradients)
        torch.testing.assert_close(update, gradients * factors.float().view(-1, 1, 1), rtol=1e-4, atol=1e-7)
        assert handle.grad_norm == pytest.approx(running[-1].item(), rel=1e-5)
        assert update.norm() <= 2.0 * math.sqrt(1 + 2 * max(math.log(running[-1] / max(last, 2.0)), 0)) * 1.0001
        norms.append(running[-1].item())
        last = min(norms[-2:])  # so the step after the spike is not shrunk


@pytest.mark.parametrize("build", SGDS.values(), ids=SGDS)
@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_non_finite_gradient_is_skipped_and_reported_and_spoils_no_later_step(build, special):
    params, gradients = zeros(3), torch.full((3, 64, 128), 1e-3)
    optimizer = build(params)
    handle = step_in_backward(optimizer, max_norm=1.0)
    poisoned = gradients.clone()
    poisoned[1, 0, 0] = special
    assert update_of(params, optimizer, poisoned).amax((1, 2)).tolist() == pytest.approx([1e-3, 0, 1e-3])
    assert not handle.grad_norm.isfinite()
    torch.testing.assert_close(update_of(params, optimizer, gradients), gradients)


@pytest.mark.parametrize("through_closure", [False, True])
def test_gradients_that_the_last_pass_missed_are_clipped_too(through_closure):
    params = zeros(2)
    optimizer = SGDS["stock"](params)
    handle = step_in_backward(optimizer, max_norm=1.0)
    with handle.accumulate():
        backward(params, torch.ones(2, 64, 128))

    def last_pass():
        backward(params[:1], torch.ones(1, 64, 128))
        return "loss"

    assert optimizer.step(closure=last_pass) == "loss" if through_closure else (last_pass(), optimizer.step())
    assert [param.norm().item() for param in params] == pytest.approx([1.0, 5**-0.5], rel=1e-4)


@pytest.mark.parametrize("route", ["state_dict", "checkpoint"])
def test_a_resume_clips_as_the_unbroken_run_does(route, tmp_path):
    gradients = torch.randn(6, 6, 64, 128) * torch.tensor([1, 9, 1, 2, 3, 1]).view(-1, 1, 1, 1)
    runs = [(params, AdamW8bit(params)) for params in (zeros(), zeros())]
    for _, optimizer in runs:
        step_in_backward(optimizer, max_norm=1.0)
    for each in gradients[:2]:
        update_of(*runs[0], each)
    if route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, *runs[0])
        lowbit.load_checkpoint(tmp_path, *runs[1])
    for saved, resumed in zip(*runs) if route == "state_dict" else ():
        resumed.load_state_dict(through_file(saved.state_dict()))
    for each in gradients[2:]:
        assert_same(*(update_of(*run, each) for run in runs))


def test_a_bad_max_norm_is_refused():
    optimizer = AdamW8bit(zeros())
    for bad in (0, -1.0, math.nan, "1", True):
        with pytest.raises(ValueError, match="max_norm must be a number above zero"):
            step_in_backward(optimizer, max_norm=bad)
    assert step_in_backward(optimizer).grad_norm is None


def scaled_run(build, dtype, unscale_first=False, poisoned=(1,)):
    torch.manual_seed(0)
    model, scaler = nn.Linear(128, 64).to(dtype), torch.amp.GradScaler("cpu", 256.0)
    optimizer = build(model.parameters())
    for step, inputs in enumerate(torch.randn(5, 8, 128)):
        optimizer.zero_grad()
        scaler.scale(model(inputs.to(dtype)).float().square().mean()).backward()
        if step in poisoned:
            model.weight.grad[0, 0] = math.inf
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update()
    return lowbit.full_precision_state_dict(model, optimizer)["weight"], optimizer


@pytest.mark.parametrize(
    "build",
    [
        lambda params: SGD8bit(params, lr=0.1, momentum=0.9, master_weight_bits=32, state_format="fp32"),
        lambda params: quantize_optimizer_(torch.optim.SGD(params, 0.1, 0.9), "fp32", master_weight_bits=32),
    ],
)
@pytest.mark.parametrize("poisoned", [(0,), (2, 3)])
def test_fp16_weights_with_masters_follow_fp32_training_under_grad_scaler(build, poisoned):
    start, expected = (
        scaled_run(lambda params, lr=lr: torch.optim.SGD(params, lr, 0.9), torch.float32, poisoned=poisoned)[0]
        for lr in (0.0, 0.1)
    )
    actual, _ = scaled_run(build, torch.float16, poisoned=poisoned)
    assert relative_error(actual - start, expected - start) < 0.01


def test_unscaling_in_the_step_gives_the_same_bits_and_the_scaler_reads_no_flag(monkeypatch):
    for name in ("lightning", "pytorch_lightning"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    expected = scaled_run(AdamW8bit, torch.float32, unscale_first=True)
    with mock.patch.object(torch.amp.GradScaler, "_maybe_opt_step", side_effect=AssertionError):
        weight, optimizer = scaled_run(AdamW8bit, torch.float32)
    assert_same((weight, optimizer.state_dict()), (expected[0], expected[1].state_dict()))
    assert optimizer.state_dict()["state"][0]["step"] == 4


def test_hooks_and_subclasses_still_see_unscaled_gradients():
    seen = {"stock": [], "hook": [], "subclass": []}

    def note(name, optimizer):
        seen[name].append(copy.deepcopy(optimizer.param_groups[0]["params"][0].grad))

    def hooked(cls, name):
        def build(params):
            optimizer = cls(params, lr=0.0)
            optimizer.register_step_pre_hook(lambda own, *_: note(name, own))
            return optimizer

        return build

    class Reading(AdamW8bit):
        def step(self):
            note("subclass", self)
            super().step()

    for build in (hooked(torch.optim.AdamW, "stock"), hooked(AdamW8bit, "hook"), lambda x: Reading(x, lr=0.0)):
        scaled_run(build, torch.float32)
    assert_same([seen["hook"], seen["subclass"]], [seen["stock"]] * 2)


class _Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or "empty" in op.name() or "profiler" in op.name())
        return op(*args, **(kwargs or {}))


def on_device(count, **options):
    """With `capturable`, a CPU keeps the counts and the clip's numbers in tensors, as a GPU does."""
    params = zeros(count)
    optimizer = AdamW8bit(params, **options)
    return params, optimizer, step_in_backward(optimizer, max_norm=1.0)


@pytest.mark.parametrize("maximize", [False, True])
def test_counting_on_the_device_clips_and_skips_as_the_host_does(maximize):
    runs = [on_device(4, capturable=capturable, maximize=maximize) for capturable in (True, False)]
    for step, size in enumerate((1e-3, 1e-1, 1e-1, 1e25, 1e-3, 1e-3)):
        gradients = torch.randn(4, 64, 128) * size
        gradients[2, 0, 0] = math.nan if step == 2 else 0
        for params, optimizer, _ in runs:
            optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
            update_of(params, optimizer, gradients)
        torch.testing.assert_close(*(list(params) for params, *_ in runs))
        assert_same(*(handle.grad_norm for *_, handle in runs))
    assert [state["step"].item() for state in runs[0][1].state_dict()["state"].values()].count(4) == 1


def test_each_parameter_takes_three_launches():
    def launches(count):
        params, optimizer, handle = on_device(count, capturable=True)
        for _ in range(2):
            update_of(params, optimizer, torch.randn(count, 64, 128))
        for param in params:
            param.grad = torch.ones_like(param)
        with mock.patch("lowbit.kernels.cpu._run_tiles") as kernels, _Launches() as operators:
            for param in params:
                handle._stepper._step(param)
        optimizer.step()
        return kernels.call_count + operators.count

    pytest.importorskip("numba")
    assert launches(12) - launches(2) == 10 * 3
