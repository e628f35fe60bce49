import contextlib
import gc
import math
import os
import pickle
import signal
import weakref

import pytest
import torch
from devices import backward_in_threads
from gpt import GPT
from helpers import assert_same, flat, make_params, params_of, relative_error
from torch import nn

from lowbit import quantize_, quantize_gradients_, quantize_optimizer_, step_in_backward
from lowbit.optim import AdamW4bit, AdamW8bit, Lion8bit

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step")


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
        loss_of(model).backward(), optimizer.step(), model.zero_grad()  # with state, the rehearsal rounds nothing
        handle = step_in_backward(optimizer) if early else None
        for step in range(4):
            for batch in range(micro_batches):
                with handle.accumulate() if early and batch < micro_batches - 1 else contextlib.nullcontext():
                    loss_of(model, 10 * step + batch).backward()
            assert [param.grad is None for param in params[:-2]] == [early and step > 0] * (len(params) - 2)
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


def usual(model, optimizer):
    loss_of(model).backward()


def clips(model, optimizer):
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e6 if not optimizer.state else 0.1)  # at first it changes nothing


def clamps_data(model, optimizer):
    loss_of(model).backward()
    for param in model.parameters():
        param.grad.data.clamp_(-1e-3, 1e-3)


def accumulates(model, optimizer):
    loss_of(model, 1).backward(), loss_of(model, 2).backward()


def drops_a_pass(model, optimizer):
    loss_of(model, 1).backward(), model.zero_grad(), loss_of(model, 2).backward()


def moved_by(loop, early, through_closure=False, **options):
    model = tied_model()
    start, optimizer = flat(model.parameters()), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    handle = early and step_in_backward(optimizer, **options)
    for _ in range(3):
        if through_closure:
            optimizer.step(lambda: loop(model, optimizer))
        else:
            loop(model, optimizer), optimizer.step()
        optimizer.zero_grad()
    return flat(model.parameters()) - start, handle


@pytest.mark.parametrize("loop", [clips, clamps_data, accumulates, drops_a_pass])
@pytest.mark.parametrize("through_closure", [False, True])
def test_a_loop_that_needs_its_gradients_trains_as_it_would_without_it(loop, through_closure):
    with pytest.warns(UserWarning, match="steps in step.., and saves nothing") as said:
        moved, handle = moved_by(loop, True, through_closure)
    assert (len(said), handle.is_active) == (1, False)
    assert relative_error(moved, moved_by(loop, False)[0]) < 0.02


@pytest.mark.parametrize("max_norm", [None, math.inf, 1e6])
@pytest.mark.parametrize("through_closure", [False, True])
def test_the_usual_loop_passes_the_rehearsal(max_norm, through_closure):
    moved, handle = moved_by(usual, True, through_closure, max_norm=max_norm)
    assert handle.is_active
    assert relative_error(moved, moved_by(usual, False)[0]) < 0.02


def test_the_first_iteration_changes_nothing_before_step_and_holds_a_byte_for_each_weight():
    layer = nn.Linear(256, 256, bias=False)
    before, optimizer = layer.weight.detach().clone(), AdamW8bit(layer.parameters())
    step_in_backward(optimizer)
    layer(torch.randn(2, 256)).sum().backward()
    assert_same(layer.weight.detach(), before)
    assert layer.weight.grad.stored_bytes < 1.05 * before.numel()
    with pytest.raises(RuntimeError, match="already steps in backward"):
        step_in_backward(optimizer)


@pytest.mark.parametrize("clipping", [False, True])
@pytest.mark.filterwarnings("ignore:.*saves nothing")
def test_an_accelerators_first_gradients_wait_on_the_host_and_lose_no_bit(clipping, second_device):
    def run(early):
        params = make_params([(33, 130)], device=second_device)
        optimizer = torch.optim.SGD(params, lr=0.1)
        handle = early and step_in_backward(optimizer)
        params[0].square().sum().backward()
        assert not early or params[0].grad.values_on_host.is_cpu
        if clipping:
            params[0].grad.mul_(0.5)
        optimizer.step()
        assert not early or handle.is_active != clipping
        return params

    assert_same(run(early=True), run(early=False))


@pytest.mark.parametrize(("steps", "max_norm"), [(1, None), (0, 1.0)])
def test_a_second_pass_that_cannot_be_served_raises_before_it_changes_anything(steps, max_norm):
    model = tied_model()
    optimizer = AdamW8bit(model.parameters())
    step_in_backward(optimizer, max_norm=max_norm)
    for _ in range(steps):
        loss_of(model).backward(), optimizer.step()
    loss_of(model).backward()
    before = flat(model.parameters())
    with pytest.raises(RuntimeError, match=r"twice before step.*handle.accumulate\(\)"):
        loss_of(model).backward()
    assert_same(flat(model.parameters()), before)


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_grad_scaler_is_refused_before_anything_is_changed(max_norm):
    model, scaler = tied_model(), torch.amp.GradScaler("cpu")
    optimizer = AdamW8bit(model.parameters())
    step_in_backward(optimizer, max_norm=max_norm)
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match="GradScaler cannot work with step_in_backward"):
        scaler.step(optimizer)
    assert_same(model.state_dict(), tied_model().state_dict())


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("build", [AdamW8bit, torch.optim.AdamW])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_signal_during_backward_never_sees_half_a_step(build, steps, request):
    def handler(*_):
        seen.append({int(optimizer.state.get(param, {}).get("step", 0)) for param in model.parameters()})

    inherited, model, seen = signal.signal(signal.SIGUSR1, handler), tied_model(), []
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, inherited))
    optimizer = build(model.parameters())
    step_in_backward(optimizer)
    for _ in range(steps):
        loss_of(model).backward(), optimizer.step()
    model.blocks[0].attention_norm.weight.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
    loss_of(model).backward(), optimizer.step()
    assert seen == [{2 * steps}]
    assert signal.getsignal(signal.SIGUSR1) is handler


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


def test_a_script_that_never_calls_step_is_told_to():
    model = tied_model()
    step_in_backward(AdamW8bit(model.parameters()))
    gc.collect()
    loss_of(model).backward(), model.zero_grad()
    with pytest.warns(UserWarning, match=r"Call step\(\) after each backward pass"):
        loss_of(model).backward()
    assert b"lowbit.optim" not in pickle.dumps(model)


def test_the_newest_optimizer_takes_over():
    model = tied_model()
    earlier, later = AdamW8bit(model.parameters()), AdamW8bit(model.parameters())
    for optimizer in (earlier, later):
        step_in_backward(optimizer)
        loss_of(model).backward(), optimizer.step()
    loss_of(model).backward()
    assert [optimizer.state[model.head.weight]["step"] for optimizer in (earlier, later)] == [1, 2]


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
