"""A call that fails changes nothing, and a mistake is named."""

import abc
import copy
import os
import signal

import pytest
import torch
from helpers import assert_same, make_params, params_of, through_file, train
from torch import nn

import lowbit
from lowbit import quantize_optimizer_
from lowbit.kernels import cpu
from lowbit.optim import AdamW8bit
from lowbit.optim.state import storage

SHAPES = [(64, 128), (40, 130), (5,)]
BUILDERS = {
    "fused": AdamW8bit,
    "converted Adam": lambda params: quantize_optimizer_(torch.optim.Adam(params), "8bit"),
    "converted": lambda params: quantize_optimizer_(torch.optim.NAdam(params), "8bit"),
}
every_kind = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


class Slotted:
    __slots__ = ("note",)


@pytest.mark.parametrize("first_base", [abc.ABC, Slotted, type("Mixin", (), {})])
def test_any_order_of_bases_converts_and_the_classes_own_methods_stay(first_base):
    class Own(first_base, torch.optim.Optimizer):
        def __init__(self, params):
            torch.optim.Optimizer.__init__(self, params, {"lr": 0.1})

        def _update(self, param):
            state = self.state[param]
            state["sum"] = state.get("sum", 0) + param.grad
            param.sub_(state["sum"], alpha=0.1)

        @torch.no_grad()
        def step(self, closure=None):
            for param in params_of(self):
                self._update(param)

    ours = train(quantize_optimizer_(Own(make_params(SHAPES)), "fp32"), 2)
    assert isinstance(ours, Own)
    assert_same(params_of(ours), params_of(train(Own(make_params(SHAPES)), 2)))
    ours.param_groups[0]["state_format"] = "8bit"
    assert train(ours, 1).state[params_of(ours)[0]]["sum"].format == "8bit"


def fail_at(monkeypatch, owner, name, call, error=KeyboardInterrupt):
    original, calls = getattr(owner, name), iter(range(10_000))

    def wrapper(*args, **kwargs):
        if next(calls) == call:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize("cause", ["out of memory", "final class"])
def test_a_failed_conversion_leaves_the_optimizer_as_it_was(cause, monkeypatch):
    class Final(torch.optim.RMSprop):
        def __init_subclass__(cls):
            raise MemoryError

    optimizer = train((Final if cause == "final class" else torch.optim.RMSprop)(make_params(SHAPES)), 2)
    cls, defaults, before = type(optimizer), dict(optimizer.defaults), copy.deepcopy(optimizer.state_dict())
    if cause == "out of memory":
        fail_at(monkeypatch, storage, "full", 1, MemoryError)
    with pytest.raises(MemoryError):
        quantize_optimizer_(optimizer, "8bit")
    assert (type(optimizer), optimizer.defaults) == (cls, defaults)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(storage, "full", 0), (storage, "full", 3), (cpu, "tile_function", 1)]
)
@pytest.mark.parametrize("build", list(BUILDERS.values())[:2])
def test_a_fused_first_step_that_fails_can_be_taken_again(build, owner, name, call, monkeypatch):
    optimizer = build(make_params(SHAPES))
    fail_at(monkeypatch, owner, name, call)
    cpu._compiled.cache_clear()
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, 1)
    assert not optimizer.state
    assert_same(params_of(train(optimizer, 3)), params_of(train(build(make_params(SHAPES)), 3)))


@pytest.mark.parametrize("call", range(4))
def test_a_converted_first_step_that_fails_leaves_whole_state_or_none(call, monkeypatch):
    optimizer = BUILDERS["converted"](make_params(SHAPES))
    fail_at(monkeypatch, storage, "full", call)
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, 1)
    assert [len(state) for state in optimizer.state.values()] == [5] * (call // 2)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    assert all(state["step"] == state["rounding_step"] for state in train(optimizer, 1).state.values())


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@every_kind
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_waits_for_the_end_of_the_step(build, steps_before, name, request):
    number = getattr(signal, name)
    inherited = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    optimizer, expected = (
        train(build(make_params(SHAPES)), steps_before),
        train(build(make_params(SHAPES)), steps_before + 1),
    )
    presses, original = [number], cpu.run_on_threads

    def run_and_press(*args):
        original(*args)
        while presses:
            signal.raise_signal(presses.pop())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "run_on_threads", run_and_press)
        with pytest.raises(KeyboardInterrupt):
            train(optimizer, 1, steps_before)
    assert_same([params_of(optimizer), optimizer.state_dict()], [params_of(expected), expected.state_dict()])
    assert signal.getsignal(number) is signal.default_int_handler


def negated(tensor):
    """The same values, with the opposite ones in memory."""
    return torch._neg_view(-tensor.detach())


@every_kind
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("form", ["negated gradient", "negated weight", "zeros without memory", "expanded gradient"])
def test_lazy_tensors_mean_what_they_say(build, steps_before, form):
    def run(is_lazy):
        optimizer = train(build(make_params(SHAPES)), steps_before)
        for param in params_of(optimizer):
            grad = torch.full(param.shape, 0.0 if form == "zeros without memory" else 0.5)
            lazy = {
                "negated gradient": negated(grad),
                "zeros without memory": torch._efficientzerotensor(param.shape),
                "expanded gradient": torch.tensor(0.5).expand(param.shape),
            }
            param.grad = lazy.get(form, grad) if is_lazy else grad
            if is_lazy and form == "negated weight":
                param.data = negated(param)
        optimizer.step()
        return [param.detach().resolve_neg() for param in params_of(optimizer)]

    assert_same(run(is_lazy=True), run(is_lazy=False))


@every_kind
@pytest.mark.parametrize("which", ["weight", "grad", "codes", "scales", "small state"])
@pytest.mark.parametrize("left", [0, 8])
def test_freed_or_shrunken_memory_is_refused_before_anything_changes(build, which, left):
    params = [nn.Parameter(torch.zeros(2, *shape)[1]) for shape in SHAPES]
    optimizer = train(build(params), 2)
    state, before = optimizer.state[params[1]], params[0].detach().clone()
    tensors = {"weight": params[1], "grad": params[1].grad, "small state": optimizer.state[params[2]]["exp_avg"]}
    tensor = tensors[which] if which in tensors else getattr(state["exp_avg"], which)
    tensor.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        optimizer.step()
    assert_same(params[0].detach(), before)


def test_a_weight_whose_memory_is_freed_is_not_read():
    weight = lowbit.quantize(torch.randn(8, 128), "int8")
    rows = weight[4:]
    weight.codes.untyped_storage().resize_(100)
    with pytest.raises(RuntimeError, match="freed or shrunk|out of bounds"):
        rows.dequantize()
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        weight.dequantize()


@pytest.mark.parametrize(
    ("key", "option"), [("state_fromat", "state_format"), ("blocksize", "block_size"), ("LR", "lr")]
)
@every_kind
def test_a_group_key_that_nearly_is_an_option_warns_once(build, key, option):
    with pytest.warns(UserWarning, match=f"'{key}'. Did you mean '{option}'") as caught:
        train(build([{"params": make_params(SHAPES), key: 1}]), 2)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_the_keys_that_users_and_schedulers_add_do_not_warn():
    keys = dict.fromkeys(["name", "lr_scale", "is_embedding", "weight_decay_mult", "base_lr"], 1)
    optimizer = lowbit.optim.SGD8bit([{"params": make_params(SHAPES), **keys}], momentum=0.9)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    assert len(train(optimizer, 1).state) == 3


@pytest.mark.parametrize("name", [name for name in lowbit.optim.__all__ if name != "CPUOffloadOptimizer"])
def test_a_mistyped_keyword_names_the_class_and_the_option(name):
    cls = getattr(lowbit.optim, name)
    for each in (cls, type("Mine", (cls,), {})):
        with pytest.raises(TypeError, match=f"^{each.__name__} got .*'master_bits'. Did you mean 'master_weight_bits'"):
            each(make_params(SHAPES), master_bits=32)


def test_a_mistyped_keyword_of_the_converter_is_named():
    with pytest.raises(TypeError, match="^quantize_optimizer_ got .* Did you mean 'block_size'"):
        quantize_optimizer_(torch.optim.SGD(make_params()), "8bit", blocksize=64)
