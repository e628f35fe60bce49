"""Classes that lowbit has never seen, each of which does something awkward, against their unconverted selves."""

import copy
import math
import weakref
from collections import deque
from unittest import mock

import pytest
import torch
from helpers import assert_same, drift, make_params, params_of, through_file, train
from torch import nn

import lowbit
from lowbit import QuantizedState, quantize_optimizer_
from lowbit.kernels import dispatch
from lowbit.kernels.program import record
from lowbit.optim.converted import routing
from lowbit.optim.converted.recording import recorder, tape_kernel
from lowbit.tracing import working_set

SHAPES = [(64, 128), (17, 301), (4096,), (33,)]
STYLES = {}


@pytest.fixture(autouse=True)
def _one_parameter_at_a_time(monkeypatch):
    monkeypatch.setattr(working_set, "MOST_ELEMENTS", 1)
    monkeypatch.setattr(tape_kernel, "_kernels_of", {})


class Styled(torch.optim.Optimizer):
    def __init__(self, params, style):
        super().__init__(params, {"lr": 1e-2, "calls": 0})
        self.style = STYLES[style][0]

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["calls"] += 1
        for param in group["params"]:
            if not self.state[param]:
                self.state[param].update(m=torch.zeros_like(param), v=torch.full_like(param, 1e-4))
        self.style(self, group, group["params"], [self.state[param] for param in group["params"]])


def style(is_fused):
    def register(function):
        STYLES[function.__name__] = function, is_fused

    return register


@style(is_fused=True)
def schedules_and_branches(self, group, params, states):
    beta = 0.9 - 0.5 / (1 + group["calls"])
    for p, state in zip(params, states):
        state["m"].lerp_(p.grad, 1 - beta)
        state["v"].mul_(0.99).addcmul_(p.grad, p.grad, value=0.01)
        if group["calls"] % 5 < 3:
            p.addcdiv_(state["m"], state["v"].sqrt() + 1e-8, value=-group["lr"] * math.cos(group["calls"] / 20))
        else:
            p.data.sub_(state["m"] * torch.tensor(0.1))


@style(is_fused=True)
def rebinds_its_state(self, group, params, states):
    for p, state in zip(params, states):
        state["m"] = 0.9 * state["m"] + (1 - 0.9) * p.grad
        state["v"] = torch.maximum(state["v"] * 0.99, p.grad**2)
        p -= group["lr"] * state["m"] * state["v"].rsqrt()


@style(is_fused=True)
def masks_and_changes_the_gradient(self, group, params, states):
    for p, state in zip(params, states):
        grad = p.grad.add_(p, alpha=0.01).nan_to_num_()
        state["m"].mul_(0.9).add_(grad, alpha=0.1)
        agrees = (state["m"] * grad > 0).to(grad.dtype)
        update = torch.where(grad.abs() < 1, state["m"] * agrees, 0.0).masked_fill(grad == 7, 1.0)
        p.sub_(update.clamp(-0.01, 0.01))


@style(is_fused=True)
def lists(self, group, params, states):
    grads, (m, v) = [p.grad for p in params], ([state[key] for state in states] for key in "mv")
    torch._foreach_lerp_(m, grads, 0.1)
    torch._foreach_mul_(v, [0.99] * len(v))
    torch._foreach_addcmul_(v, grads, grads, 0.01)
    roots = torch._foreach_sqrt(v)
    torch._foreach_maximum_(roots, 1e-3)
    torch._foreach_addcdiv_(params, m, roots, [-group["lr"]] * len(m))


@style(is_fused=True)
def keeps_its_first_tensors(self, group, params, states):
    for p, m in zip(*vars(self).setdefault("kept", (params, [state["m"] for state in states]))):
        p.sub_(m.lerp_(p.grad, 0.1))


@style(is_fused=False)
def two_passes_with_a_global_norm(self, group, params, states):
    for p, state in zip(params, states):
        state["m"].lerp_(p.grad, 0.1)
    norm = math.sqrt(sum(state["m"].square().sum().item() for state in states))
    for p, state in zip(params, states):
        p.sub_(state["m"], alpha=1 / norm)


@style(is_fused=False)
def assigns_data(self, group, params, states):
    for p, state in zip(params, states):
        old = p.data
        p.data = p.data - p.grad
        state["m"].data = 0.9 * state["m"] + (p.data - old)
        plain = torch.zeros(p.shape)
        plain.data = state["m"] * 0.1
        p.add_(plain)


@style(is_fused=False)
def swaps_and_keeps_gradients(self, group, params, states):
    for p, state in zip(params, states):
        state["previous"], state["m"] = state["m"], state["m"].lerp(p.grad, 0.1)
        history = state.setdefault("history", deque(maxlen=2))
        history.append(p.grad)
        p.sub_(2 * state["m"] - state["previous"] + 0.1 * history[0])


@style(is_fused=False)
def views_and_products(self, group, params, states):
    for p, state in zip(params, states):
        state["m"].view(-1)[::2].lerp_(p.grad.flatten()[::2], 0.1)
        update = state["m"].clone().unsqueeze_(0).flatten(0, -2)
        state["gram"] = 0.9 * state.get("gram", 0) + update[:, :9].t() @ update[:, :9]
        state["v"] = (state["v"].view(1, -1) * 0.5).view_as(p)
        assert torch.zeros_like(update.t()).stride() == update.t().clone().stride()
        p.sub_(update.view_as(p) / (1 + state["gram"].trace()))


@style(is_fused=False)
def keeps_bf16_state(self, group, params, states):
    for p, state in zip(params, states):
        half = state.setdefault("half", torch.zeros_like(p, dtype=torch.bfloat16))
        p.sub_(half.lerp_(p.grad.bfloat16(), 0.1))


@style(is_fused=False)
def goes_through_numpy(self, group, params, states):
    arrays = [state["m"].numpy() for state in states]
    for p, state, array in zip(params, states, arrays):
        array += 0.1 * (p.grad.numpy() - array)
        p.sub_(state["m"])


@style(is_fused=False)
def copies_the_weights_in_its_second_pass(self, group, params, states):
    for p, state in zip(params[:3], states):
        state["m"].lerp_(p.grad / p.grad.norm() + state.setdefault("z", torch.zeros_like(p)).sum() * 0, 0.1)
    params[3].grad.norm()
    for p, state in zip(params[:3], states):
        p.copy_((state["z"].copy_(p) if group["calls"] == 1 else state["z"]).sub_(state["m"], alpha=0.01))


@style(is_fused=False)
def keeps_one_key_in_two_dtypes(self, group, params, states):
    for p, state in zip(params, states):
        dtype = torch.bfloat16 if p.dim() == 1 else torch.float32
        assert state.setdefault("own", torch.zeros_like(p, dtype=dtype)).dtype == dtype
        p.grad = p.grad.clamp(-0.01, 0.01)
        p.sub_(state["m"].lerp_(p.grad, 0.1))


every_style = pytest.mark.parametrize("name", STYLES)


def start(name, format=None, dtype=torch.float32, **options):
    optimizer = Styled(make_params(SHAPES, dtype), name)
    return quantize_optimizer_(optimizer, format, **options) if format else optimizer


def method_of(optimizer):
    return lowbit.memory_report(nn.ParameterList(params_of(optimizer)), optimizer).methods[0]


@every_style
def test_with_fp32_state_it_is_exactly_itself(name):
    ours, stock = train(start(name, "fp32"), 12), train(start(name), 12)
    assert_same(params_of(ours), params_of(stock))
    assert_same([x.grad for x in params_of(ours)], [x.grad for x in params_of(stock)])


@pytest.mark.parametrize("name", [name for name, (_, is_fused) in STYLES.items() if is_fused])
def test_a_kernel_without_rounding_is_itself_to_the_last_bits(name):
    ours, stock = train(start(name, "8bit", state_formats={"m": "fp32", "v": "fp32"}), 12), train(start(name), 12)
    assert method_of(ours) == "Styled steps as recorded kernels"
    assert drift(params_of(ours), params_of(stock), make_params(SHAPES)) < 1e-5
    torch.testing.assert_close([x.grad for x in params_of(ours)], [x.grad for x in params_of(stock)])


@every_style
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_8_bits_it_stays_close_and_resumes_exactly(name, dtype):
    options = {"master_weight_bits": 32}
    ours, stock = train(start(name, "8bit", dtype, **options), 12), start(name)
    first = [x.detach().float() for x in make_params(SHAPES, dtype)]
    for param, values in zip(params_of(stock), first):
        param.data.copy_(values)
    exact = lowbit.full_precision_state_dict(nn.ParameterList(params_of(ours)), ours).values()
    assert drift(exact, params_of(train(stock, 12)), first) < 0.05
    assert isinstance(ours.state[params_of(ours)[0]]["half" if "bf16" in name else "m"], QuantizedState)
    assert ("kernels" in method_of(ours)) == STYLES[name][1]

    resumed = quantize_optimizer_(Styled(through_file(params_of(ours)), name), "8bit", **options)
    resumed.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert_same(params_of(train(resumed, 4, 12)), params_of(train(ours, 4, 12)))


def test_changing_numbers_compile_nothing():
    optimizer = train(start("schedules_and_branches", "8bit"), 6)
    compiled = record.cache_info().currsize
    optimizer.param_groups[0]["lr"] = 0.5
    train(optimizer, 10, 6)
    assert record.cache_info().currsize == compiled


def test_a_step_that_never_settles_stops_compiling_and_gives_the_same_bits(monkeypatch):
    expected = train(start("schedules_and_branches", "8bit"), 6)
    monkeypatch.setattr(tape_kernel, "_kernels_of", {})
    monkeypatch.setattr(tape_kernel, "MOST_KERNELS", 1)
    with pytest.warns(UserWarning, match="never settles"):
        assert_same(params_of(train(start("schedules_and_branches", "8bit"), 6)), params_of(expected))


def test_two_passes_round_each_value_once_and_hold_one_parameters_copies(monkeypatch):
    optimizer, written, held = train(start("two_passes_with_a_global_norm", "8bit"), 2), [], []
    add = working_set.WorkingSet.add
    monkeypatch.setattr(
        "lowbit.optim.state.param_state.run",
        lambda function, job: (written.append(job.layout), dispatch.run(function, job)),
    )
    monkeypatch.setattr(
        working_set.WorkingSet, "add", lambda self, *x: (add(self, *x), held.append(len(self.recorders)))
    )
    train(optimizer, 1, 2)
    assert len(written) == len(set(written)) == 3
    assert max(held) == 1


def test_the_first_step_rounds_each_parameters_state_before_it_goes_on():
    seen = []

    class Watching(torch.optim.Optimizer):
        def step(self, closure=None):
            for param in self.param_groups[0]["params"]:
                self.state[param]["m"] = param.grad / param.grad.norm()
                seen.append(sum(isinstance(state.get("m"), QuantizedState) for state in stored.values()))

    optimizer = quantize_optimizer_(Watching(make_params([(64, 128)] * 3), {}), "8bit")
    stored = optimizer.state
    train(optimizer, 1)
    assert seen == [0, 1, 2]


class Keyed(torch.optim.SGD):
    def __init__(self, params, key):
        super().__init__(params, lr=0.1, momentum=0.9)
        self.key, self.factors = key, {key(param): 1.0 + number for number, param in enumerate(params)}

    def step(self, closure=None):
        for param in params_of(self):
            param.grad.mul_(self.factors.get(self.key(param), 0.0))
        super().step()


@pytest.mark.parametrize("key", [id, lambda param: param])
def test_a_class_that_finds_things_by_its_parameters_gets_the_real_ones(key):
    ours = train(quantize_optimizer_(Keyed(make_params(SHAPES), key), "8bit"), 8)
    assert drift(params_of(ours), params_of(train(Keyed(make_params(SHAPES), key), 8)), make_params(SHAPES)) < 0.02


def test_a_class_that_cannot_take_proxies_is_shown_plain_tensors_and_told_so():
    class Extension(Styled):
        def step(self, closure=None):
            self.param_groups[0]["tries"] = self.param_groups[0].get("tries", 0) + 1
            if type(param := params_of(self)[0]) is not nn.Parameter:
                param.sub_(param.grad.div_(param.grad.norm()))  # this must not stay
                raise RuntimeError("Cannot access data pointer")
            Styled.step(self)

    optimizer = quantize_optimizer_(Extension(make_params(SHAPES), "lists"), "fp32")
    with pytest.warns(UserWarning, match="cannot record Extension"):
        train(optimizer, 3)
    assert optimizer.param_groups[0]["tries"] == 3
    resumed = quantize_optimizer_(Extension(params_of(optimizer), "lists"), "fp32")
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(params_of(train(resumed, 2, 3)), params_of(train(start("lists"), 5)))


@pytest.mark.parametrize("granularity", ["parameter", "chunk"])
def test_a_false_granularity_is_harmless_in_step_and_detected_in_backward(granularity):
    optimizer = train(start("schedules_and_branches", "8bit", granularity=granularity), 4)
    assert_same(params_of(optimizer), params_of(train(start("schedules_and_branches", "8bit"), 4)))
    lowbit.step_in_backward(optimizer, max_norm=math.inf)
    params_of(optimizer)[0].sum().backward()
    with pytest.raises(RuntimeError, match="changes 'calls' in each call"):
        optimizer.step()


def test_a_class_gets_the_closures_loss_but_no_second_evaluation():
    class Asking(torch.optim.SGD):
        def step(self, closure=None):
            self.losses = [closure() for _ in range(self.times)]

    optimizer = quantize_optimizer_(Asking(make_params(SHAPES)), "8bit")
    optimizer.times = 1
    assert [optimizer.step(lambda: 5)] == optimizer.losses == [5]
    optimizer.times = 2
    with pytest.raises(TypeError, match="calls the model again"):
        optimizer.step(lambda: 5)


@pytest.mark.parametrize("bits", [None, 32])
@pytest.mark.parametrize("weights", [None, "int12"])
def test_schedule_free_evaluates_in_bf16(weights, bits):
    schedulefree = pytest.importorskip("schedulefree")

    def run(model, is_converted):
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01)
        if is_converted:
            quantize_optimizer_(optimizer, "8bit", master_weight_bits=bits)
        for first in (0, 10):
            optimizer.train()
            train(optimizer, 10, first).eval()
        return list(lowbit.full_precision_state_dict(model, optimizer).values())

    model = nn.ParameterList(make_params(SHAPES[:2], torch.bfloat16))
    exact, first = copy.deepcopy(model).float(), make_params(SHAPES[:2], torch.bfloat16)
    if weights:
        lowbit.quantize_(model, weights, lambda *_: True, preserve_init=bool(bits))
    assert drift(run(model, True), run(exact, False), first) < 0.03


def test_projected_moments_are_quantized_and_load_in_any_shape():
    class Projecting(torch.optim.Optimizer):
        def step(self, closure=None):
            (param,) = params_of(self)
            state, half = self.state[param], param.grad[:, :64]
            state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + half
            state["preconditioner"] = half.t() @ half
            param.data[:, :64] -= 0.01 * state["exp_avg"]

    saved, resumed = (quantize_optimizer_(Projecting(make_params([(128, 128)]), {}), "8bit") for _ in range(2))
    (state,) = train(saved, 3).state.values()
    assert (type(state["exp_avg"]), type(state["preconditioner"])) == (QuantizedState, torch.Tensor)
    params_of(resumed)[0].data.copy_(params_of(saved)[0])
    resumed.load_state_dict(through_file(saved.state_dict()))
    assert_same(params_of(train(resumed, 3, 3)), params_of(train(saved, 3, 3)))


NO_DECAY = set()


def test_a_class_finds_its_parameters_through_a_model_or_a_global():
    class ByName(torch.optim.Optimizer):
        def step(self, closure=None):
            for param in self.model.parameters() if self.model else params_of(self):
                momentum = self.state[param].setdefault("m", torch.zeros_like(param)).lerp_(param.grad, 0.1)
                param.data.mul_(1 if param in NO_DECAY else 0.9).sub_(momentum)

    def run(format, holds_model):
        model = nn.Sequential(nn.Sequential(nn.ParameterList(make_params(SHAPES))))
        optimizer = ByName(model.parameters(), {})
        optimizer.model = model if holds_model else None
        NO_DECAY.add(params_of(optimizer)[0])
        return params_of(train(quantize_optimizer_(optimizer, format) if format else optimizer, 5))

    for holds_model in (False, True):
        assert_same(run("fp32", holds_model), run(None, holds_model))


def test_a_kept_gradient_follows_one_that_is_refilled_in_place():
    class Caching(torch.optim.Optimizer):
        def step(self, closure=None):
            for param, grad in zip(params_of(self), vars(self).setdefault("grads", [x.grad for x in params_of(self)])):
                param.data.sub_(grad)

    optimizer = quantize_optimizer_(Caching([param := nn.Parameter(torch.zeros(64, 64))], {}), "8bit")
    param.grad = torch.empty(64, 64)
    for value in (1.0, 2.0, 4.0):
        param.grad.fill_(value)
        optimizer.step()
    assert param.unique().tolist() == [-7.0]


def test_what_a_step_did_before_it_raised_stays_as_without_lowbit():
    def run(format):
        optimizer = train(start("rebinds_its_state", format), 2)
        style = optimizer.style
        optimizer.style = lambda self, group, params, states: (style(self, group, params[:1], states), 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(optimizer, 1, 2)
        return params_of(optimizer)

    assert_same(run("fp32"), run(None))


def test_neither_gradients_nor_parameters_are_kept_alive():
    optimizer = train(start("keeps_its_first_tensors", "8bit"), 2)
    gradient = weakref.ref(params_of(optimizer)[0].grad)
    optimizer.zero_grad()
    assert gradient() is None
    optimizer = train(start("lists", "8bit"), 2)
    param = weakref.ref(params_of(optimizer)[0])
    del optimizer
    assert param() is None


@pytest.mark.parametrize("name", ["RMSprop", "NAdam", "RAdam", "Adagrad", "Adamax", "Adadelta", "ASGD"])
def test_a_stock_class_is_recorded_once_for_parameters_of_a_kind_and_gives_the_same_bits(name, monkeypatch):
    if name in ("RMSprop", "Adadelta") and torch.__version__ < "2.4":
        pytest.skip("it counts its steps in an int, so each parameter is recorded")

    def run():
        params = make_params([(16, 512), (17, 301), (40, 256), (32, 256)]) + make_params([(16, 512)], torch.bfloat16)
        optimizer = train(quantize_optimizer_(getattr(torch.optim, name)(params, weight_decay=0.1), "8bit"), 2)
        params[3].grad = None  # so its count falls behind
        optimizer.step()
        with (
            mock.patch.object(recorder, "as_kernel", wraps=recorder.as_kernel) as recorded,
            mock.patch.object(tape_kernel, "run_all", wraps=tape_kernel.run_all) as launched,
        ):
            train(optimizer, 1, 3)
        return recorded.call_count, launched.call_count, params, train(optimizer, 4, 4).state_dict()["state"]

    recordings, launches, *found = run()
    monkeypatch.setattr(routing, "by_kind", lambda step, refs: [[ref] for ref in refs])
    assert (recordings, launches) == (3, 3)
    recordings, launches, *expected = run()
    assert (recordings, launches) == (5, 2)
    assert_same(found, expected)
