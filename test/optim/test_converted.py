import math

import pytest
import torch
from helpers import FORMATS, assert_same, drift, flat, gradient, make_params, params_of, relative_error, train
from torch import nn

import lowbit
from lowbit import QuantizedState, quantize_optimizer_, step_in_backward
from lowbit.optim import AdamW8bit


class Homemade(torch.optim.Optimizer):
    """Divides by one state with no epsilon, keeps weights in another, and notes what it is shown."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})
        self.shown = []

    @torch.no_grad()
    def step(self, closure=None):
        params = [param for param in params_of(self) if param.grad is not None]
        self.shown.append([param.numel() for param in params])
        for param in params:
            state = self.state[param]
            if not state:
                state.update(size=torch.zeros_like(param), anchor=param.clone())
            state["size"].lerp_(param.grad.abs(), 0.1)
            state["anchor"].addcdiv_(param.grad, state["size"], value=-1e-3)
            param.lerp_(state["anchor"], 0.5)


@pytest.mark.parametrize("format", FORMATS)
def test_unknown_state_is_safe_to_divide_by_and_weights_are_left_exact(format):
    def run(optimizer):
        (param,) = params_of(optimizer)
        for _ in range(30):
            param.grad = torch.logspace(-10, 0, 128).expand(64, -1)
            optimizer.step()
        return optimizer.state[param], [param]

    state, params = run(quantize_optimizer_(Homemade(make_params([(64, 128)])), format))
    assert state["size"].format == ("8bit" if format == "4bit" else format)
    assert type(state["anchor"]) is torch.Tensor
    expected = run(Homemade(make_params([(64, 128)])))[1]
    assert drift(params, expected, make_params([(64, 128)])) < 0.05


@pytest.mark.parametrize(
    ("granularity", "shown"), [("parameter", [[8192], [5000]]), ("chunk", [[4096], [4096], [4096], [904]])]
)
def test_granularity_decides_what_a_step_in_backward_is_shown(granularity, shown, monkeypatch):
    monkeypatch.setattr("lowbit.kernels.chunks.CPU_CHUNK_SIZE", 4096)

    def run(granularity):
        params = make_params([(64, 128), (5000,)])
        optimizer = Homemade(params)
        for step in range(4):
            if step == 1:  # with state, the rehearsal rounds nothing
                quantize_optimizer_(optimizer, "8bit", granularity=granularity)
                optimizer.shown.clear()
                if granularity != "all":
                    step_in_backward(optimizer, max_norm=math.inf)
            for param in params:
                param.backward(gradient(param.shape, step) + 1e-4)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    optimizer, together = run(granularity), run("all")
    assert (list(filter(None, optimizer.shown)), together.shown) == (shown * 3, [[8192, 5000]] * 3)
    assert_same(params_of(optimizer), params_of(together))


def test_a_subclass_with_its_own_step_is_shown_everything():
    class Counting(torch.optim.RMSprop):
        def step(self, closure=None):
            self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
            return super().step(closure)

    class Plain(torch.optim.RMSprop):
        pass

    assert train(quantize_optimizer_(Counting(make_params()), "8bit"), 2).param_groups[0]["calls"] == 2
    assert quantize_optimizer_(Plain(make_params()), "8bit").defaults["granularity"] == "chunk"


@pytest.mark.parametrize("build", [torch.optim.NAdam, torch.optim.AdamW, AdamW8bit])
def test_formats_can_be_set_for_each_key(build):
    params, formats = make_params([(64, 128)]), {"exp_avg_sq": "4bit", "exp_avg": "fp32"}
    if build is AdamW8bit:
        optimizer = build(params, state_formats=formats)
    else:
        optimizer = quantize_optimizer_(build(params), "8bit", state_formats=formats)
    state = train(optimizer, 2).state[params[0]]
    assert {key: getattr(state[key], "format", "fp32") for key in formats} == formats


def test_a_misspelt_key_is_reported():
    optimizer = quantize_optimizer_(torch.optim.NAdam(make_params()), "8bit", state_formats={"exp_avgsq": "fp32"})
    with pytest.warns(UserWarning, match="'exp_avgsq', but the optimizer keeps no such state"):
        train(optimizer, 1)


def test_stock_adamw_takes_the_fused_kernel():
    converted_adamw = quantize_optimizer_(torch.optim.AdamW(make_params(dtype=torch.bfloat16)), "8bit")
    assert_same(params_of(train(converted_adamw, 3)), params_of(train(AdamW8bit(make_params(dtype=torch.bfloat16)), 3)))


@pytest.mark.parametrize("format", FORMATS)
def test_centered_rmsprop_survives_a_steady_gradient(format):
    (param,) = make_params([(64, 128)])
    optimizer = quantize_optimizer_(torch.optim.RMSprop([param], lr=1e-4, alpha=0.9, centered=True), format)
    steady = torch.randn(64, 128)
    for _ in range(100):
        param.grad = steady + torch.randn(64, 128) * 0.01
        optimizer.step()
    assert flat([param]).abs().max() < 1


@pytest.mark.parametrize("cls", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients(cls):
    def run(format):
        torch.manual_seed(0)
        embedding = nn.Embedding(500, 128, sparse=True)
        start, optimizer = embedding.weight.detach().clone(), cls(embedding.parameters(), lr=0.01)
        optimizer = quantize_optimizer_(optimizer, format) if format else optimizer
        for _ in range(20):
            optimizer.zero_grad()
            embedding(torch.randint(250, (100,))).square().sum().backward()
            optimizer.step()
        return embedding.weight - start, optimizer.state[embedding.weight]

    (moved, state), (expected, _) = run("8bit"), run(None)
    assert any(isinstance(value, QuantizedState) for value in state.values())
    assert moved[250:].count_nonzero() == 0
    assert relative_error(moved, expected) < 0.03
    assert_same(run("fp32")[0], expected)


def test_strided_parameters_and_later_groups():
    def run(restride):
        params = [nn.Parameter(restride(param.detach())) for param in make_params([(64, 128)] * 2, torch.bfloat16)]
        optimizer = train(quantize_optimizer_(torch.optim.RMSprop(params[:1]), "8bit"), 1)
        optimizer.add_param_group({"params": params[1:]})
        assert train(optimizer, 2).state[params[1]]["square_avg"].format == "8bit"
        return params

    assert_same(run(lambda x: x.t().contiguous().t()), run(lambda x: x))


@pytest.mark.skipif(torch.__version__ < "2.4", reason="fused optimizers run on CPUs from PyTorch 2.4")
def test_grad_scaler_unscales_for_a_converted_fused_optimizer():
    (param,) = make_params([(64, 128)])
    optimizer, scaler = quantize_optimizer_(torch.optim.Adam([param], fused=True), "8bit"), torch.amp.GradScaler("cpu")
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert optimizer.state[param]["exp_avg"].mean().item() == pytest.approx(0.1)


def test_schedule_free_switches_between_its_weights():
    schedulefree = pytest.importorskip("schedulefree")

    def run(format):
        optimizer = schedulefree.AdamWScheduleFree(make_params())
        optimizer = quantize_optimizer_(optimizer, format) if format else optimizer
        for start in (0, 10):
            optimizer.train()
            train(optimizer, 10, start).eval()
        return params_of(optimizer)

    assert drift(run("8bit"), run(None), make_params()) < 0.02


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (torch.optim.LBFGS, {}, "LBFGS cannot run in low bit: it calls the model"),
        (lambda params: torch.optim.SGD(params, differentiable=True), {}, "without differentiable=True"),
        (lambda params: torch.optim.NAdam(params, capturable=True), {}, "without capturable=True"),
        (torch.optim.SGD, {"format": "2bit"}, "Unknown format '2bit'"),
        (torch.optim.SGD, {"state_formats": {"z": "exact"}}, "Unknown format 'exact'"),
        (torch.optim.SGD, {"granularity": "row"}, "granularity must be"),
        (torch.optim.SGD, {"master_weight_bits": 16}, "master_weight_bits must be"),
        (lambda params: torch.optim.SGD([*params, torch.zeros(3).double().requires_grad_()]), {}, "is torch.float64"),
        (AdamW8bit, {}, "low-bit already"),
    ],
)
def test_what_cannot_work_is_refused_and_left_alone(build, options, message):
    optimizer = build(make_params())
    cls, before = type(optimizer), optimizer.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        quantize_optimizer_(optimizer, **{"format": "8bit"} | options)
    assert type(optimizer) is cls
    assert_same(optimizer.state_dict(), before)


def test_state_of_another_shape_is_refused():
    saved = train(torch.optim.RMSprop(make_params([(64, 128)])), 1).state_dict()
    with pytest.raises(ValueError, match=r"'square_avg' has the shape \(64, 128\)"):
        quantize_optimizer_(torch.optim.RMSprop(make_params([(128, 64)])), "8bit").load_state_dict(saved)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="fused optimizers run on CPUs from PyTorch 2.4")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stock_fused_step_sees_matching_strides(dtype):
    def run(memory_format):
        param = nn.Parameter(make_params([(32, 32, 3, 3)], dtype)[0].detach().contiguous(memory_format=memory_format))
        optimizer = quantize_optimizer_(torch.optim.SGD([param], momentum=0.9, fused=True), "8bit")
        for step in range(3):
            param.grad = gradient(param.shape, step).to(dtype, memory_format=memory_format)
            optimizer.step()
        return param

    assert_same(run(torch.channels_last), run(torch.contiguous_format))


def test_an_optimizer_that_bypasses_its_groups_is_reported():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.inner = torch.optim.SGD(params)

        def step(self, closure=None):
            self.inner.step()

    with pytest.raises(RuntimeError, match="through a reference of its own"):
        train(quantize_optimizer_(Wrapper(make_params(dtype=torch.bfloat16)), "8bit"), 1)


class WithOwnStep(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    "cls", [torch.optim.AdamW, WithOwnStep, torch.optim.NAdam, torch.optim.RAdam, torch.optim.Adamax]
)
def test_4_bits_keep_the_longest_step_near_the_unconverted_one(cls):
    """A rounding at most doubles a momentum, but several in a row may round up. So the longest step is random."""

    def longest_step(converts, seed=0):
        torch.manual_seed(0)
        param, longest = torch.nn.Parameter(torch.zeros(64, 128)), 0
        optimizer = lowbit.quantize_optimizer_(cls([param]), "4bit", seed=seed) if converts else cls([param])
        for _ in range(200):
            before = param.detach().clone()
            param.grad = torch.randn(64, 128) * torch.logspace(-4, 0, 128) * (torch.rand(64, 128) < 0.1)
            optimizer.step()
            longest = max(longest, float((param.detach() - before).abs().max()))
        assert not converts or optimizer.state[param]["exp_avg"].format == "4bit"
        return longest / optimizer.defaults["lr"]

    _, median, highest = sorted(longest_step(converts=True, seed=seed) for seed in range(3))
    assert median < 3 * longest_step(converts=False)
    assert highest < 7.3  # what exact Adam can reach


@pytest.mark.parametrize("options", [{"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.9, "nesterov": True}, {}])
@pytest.mark.parametrize("steps_before", [0, 3])
def test_stock_sgd_takes_lowbits_rule(options, steps_before):
    converted, stock = (train(torch.optim.SGD(make_params(), **options), steps_before) for _ in range(2))
    lowbit.quantize_optimizer_(converted, "8bit")
    for optimizer in (converted, stock):
        train(optimizer, 60, steps_before)
    assert drift(params_of(converted), params_of(stock), make_params()) < 0.005


@pytest.mark.parametrize("is_from_the_first_release", [True, False])
def test_granularity_all_is_loaded_only_where_a_class_needed_it(is_from_the_first_release):
    saved = train(quantize_optimizer_(Homemade(make_params([(64, 128)])), "8bit", granularity="all"), 2).state_dict()
    if is_from_the_first_release:
        del saved["param_groups"][0]["offload"]
    optimizer = quantize_optimizer_(Homemade(make_params([(64, 128)])), "8bit")
    optimizer.load_state_dict(saved)
    assert train(optimizer, 1).param_groups[0]["granularity"] == (None if is_from_the_first_release else "all")
