import contextlib
import gc
import math
import pickle
import weakref

import pytest
import torch
from devices import backward_in_threads
from gpt import GPT
from helpers import assert_same, params_of
from torch import nn

from lowbit import quantize_, quantize_gradients_, quantize_optimizer_, step_in_backward
from lowbit.optim import AdamW4bit, AdamW8bit, Lion8bit

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step", "ignore:.*Pass max_norm")


def tied_model():
    torch.manual_seed(0)
    model = GPT(width=64, layers=1)
    model.head.weight = model.embedding.weight
    return model


def loss_of(model, seed=0):
    return model(torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize(
    "build",
    [
        AdamW4bit,
        Lion8bit,
        torch.optim.AdamW,
        lambda params: quantize_optimizer_(torch.optim.NAdam(params), "8bit"),
        lambda params: quantize_optimizer_(torch.optim.Adam(params), "fp8"),
    ],
)
@pytest.mark.parametrize("prepare", [lambda model: model.bfloat16(), lambda model: quantize_(model, "fp8")])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_it_equals_the_ordinary_loop(build, prepare, micro_batches):
    def run(early):
        model = prepare(tied_model())
        params, steps = list(model.parameters()), []
        optimizer = build(params[:-2])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        handle = step_in_backward(optimizer) if early else None
        for step in range(4):
            for batch in range(micro_batches):
                with handle.accumulate() if early and batch < micro_batches - 1 else contextlib.nullcontext():
                    loss_of(model, 10 * step + batch).backward()
            assert [param.grad is None for param in params[:-2]] == [early] * (len(params) - 2)
            optimizer.step()
            model.zero_grad()
            scheduler.step()
            if step == 1:
                optimizer.load_state_dict(optimizer.state_dict())
        return model.state_dict(), optimizer.state_dict(), steps

    assert_same(run(early=True), run(early=False))


def test_groups_added_later_join_and_the_handle_removes_it_all():
    model = tied_model()
    first, *rest = model.parameters()
    optimizer = AdamW8bit(rest)
    handle = step_in_backward(optimizer)
    optimizer.add_param_group({"params": [first]})
    for _ in range(2):
        loss_of(model).backward()
        optimizer.step()
        was_freed, first.grad = first.grad is None, None
    assert was_freed
    assert optimizer.state[first]["step"] == 2
    handle.remove()
    loss_of(model).backward()
    assert all(param.grad is not None for param in model.parameters())


def test_accumulating_without_saying_so_is_reported():
    model = tied_model()
    optimizer = AdamW8bit(model.parameters())
    step_in_backward(optimizer)
    loss_of(model).backward(), loss_of(model).backward()
    with pytest.raises(RuntimeError, match=r"more than once.*handle.accumulate\(\)"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="already steps in backward"):
        step_in_backward(optimizer)


def test_grad_scaler_is_reported():
    model, scaler = tied_model(), torch.amp.GradScaler("cpu")
    optimizer = AdamW8bit(model.parameters())
    step_in_backward(optimizer)
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match="GradScaler cannot work with step_in_backward"):
        scaler.step(optimizer)


def test_optimizers_that_may_need_all_gradients_are_refused():
    prodigy = pytest.importorskip("prodigyopt").Prodigy
    for optimizer in (
        prodigy(tied_model().parameters()),
        quantize_optimizer_(prodigy(tied_model().parameters()), "8bit"),
    ):
        with pytest.raises(TypeError, match="Prodigy may need all gradients at once"):
            step_in_backward(optimizer)


def test_it_survives_moving_a_quantized_model():
    model = quantize_(tied_model(), "int8")
    optimizer = AdamW8bit(model.parameters())
    step_in_backward(optimizer)
    loss_of(model.to("cpu")).backward()
    optimizer.step()
    loss_of(model).backward()
    assert all(param.grad is None and optimizer.state[param]["step"] == 2 for param in model.parameters())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("build", [AdamW8bit, torch.optim.AdamW])
def test_a_dropped_run_is_freed(build, steps):
    model = quantize_(tied_model(), "int8")
    optimizer = build(model.parameters())
    step_in_backward(optimizer)
    loss_of(model).backward()
    for _ in range(steps):
        optimizer.step()
    references = [weakref.ref(each) for each in (optimizer, model.head.weight)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_dropped_optimizer_lets_go_of_a_model_that_lives_on():
    model = tied_model()
    optimizer = AdamW8bit(model.parameters())
    step_in_backward(optimizer)
    loss_of(model).backward()
    optimizer.step()
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    loss_of(model).backward()
    assert reference() is None
    assert all(param.grad is not None for param in model.parameters())


def test_a_script_that_never_calls_step_needs_no_reference_and_the_newest_optimizer_wins():
    model = tied_model()
    earlier, before = AdamW8bit(model.parameters()), model.head.weight.detach().clone()
    step_in_backward(earlier)
    step_in_backward(AdamW8bit(model.parameters()))
    gc.collect()
    loss_of(model).backward()
    assert not earlier.state
    assert not model.head.weight.equal(before)
    assert b"lowbit.optim" not in pickle.dumps(model)


@pytest.mark.parametrize("quantizes_gradients", [False, True])
@pytest.mark.parametrize("cls", [torch.optim.AdamW, AdamW8bit])
def test_a_thread_for_each_device_changes_nothing(cls, quantizes_gradients):
    def run(backward):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Sequential(*(nn.Linear(128, 128) for _ in range(6))) for _ in range(3))
        if quantizes_gradients:
            quantize_gradients_(model, "8bit")
        optimizer = cls(model.parameters())
        step_in_backward(optimizer, max_norm=math.inf)
        for _ in range(10):
            backward([part(torch.ones(4, 128)).square().sum() for part in model])
            optimizer.step()
        return params_of(optimizer)

    assert_same(run(backward_in_threads), run(lambda losses: [loss.backward() for loss in losses]))
