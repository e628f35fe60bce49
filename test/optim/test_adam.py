import copy
import inspect
import json
import math

import pytest
import torch
from helpers import ADAMW, DTYPES, FORMATS, assert_same, drift, flat, gradient, make_params, params_of, train
from torch import nn
from torch.optim import lr_scheduler

import lowbit
from lowbit.optim import Adam8bit, AdamW8bit

every_format = pytest.mark.parametrize("format", FORMATS)
DRIFT = {"8bit": 0.015, "fp8": 0.03, "4bit": 0.12}


def follow(optimizer_class, gradients, shape=(32, 128), **options):
    """The weights after each step, starting from zero."""
    param = nn.Parameter(torch.zeros(shape))
    optimizer, path = optimizer_class([param], weight_decay=0.0, **options), [torch.zeros(shape)]
    for param.grad in gradients:
        optimizer.step()
        path.append(param.detach().clone())
    return torch.stack(path)


@pytest.mark.parametrize(("ours", "stock"), [(Adam8bit, torch.optim.Adam), (AdamW8bit, torch.optim.AdamW)])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}, {"betas": (0.0, 0.5), "eps": 1e-2}])
def test_unquantized_math_is_stock_math(ours, stock, fused, options):
    params, expected = make_params(), make_params(dtype=torch.float64)
    train(ours([{"params": params, "state_format": "fp32"}], lr=1e-2, weight_decay=0.1, fused=fused, **options), 20)
    train(stock(expected, lr=1e-2, weight_decay=0.1, **options), 20)
    assert drift(params, expected, make_params()) < 1e-5


@pytest.mark.parametrize("name", [name for name in lowbit.optim.__all__ if name.startswith("Adam")])
def test_defaults_and_argument_order_are_stock(name):
    ours, stock = getattr(lowbit.optim, name), torch.optim.AdamW if "W" in name else torch.optim.Adam
    assert list(inspect.signature(ours).parameters)[:6] == list(inspect.signature(stock).parameters)[:6]
    defaults, stock_defaults = ours(make_params()).defaults, stock(make_params()).defaults
    assert all(defaults[key] == stock_defaults[key] for key in defaults.keys() & stock_defaults.keys())
    assert name.lower().endswith(defaults["state_format"])


@every_format
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "block_size": 16}])
def test_it_tracks_stock_adamw(format, options):
    params, expected = make_params(), make_params(dtype=torch.float64)
    train(ADAMW[format](params, **options), 100)
    train(torch.optim.AdamW(expected, **{key: options[key] for key in options if key != "block_size"}), 100)
    assert drift(params, expected, make_params()) < DRIFT[format]


def test_it_tracks_bitsandbytes():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    shapes = [(64, 512)]
    ours, theirs, exact = (
        params_of(train(cls(make_params(shapes)), 100))
        for cls in (AdamW8bit, bitsandbytes.optim.AdamW8bit, torch.optim.AdamW)
    )
    # Both approximate FP32, so they can differ by the sum of their errors, and ours should be the smaller.
    their_error = drift(theirs, exact, make_params(shapes))
    assert drift(ours, exact, make_params(shapes)) < their_error
    assert drift(ours, theirs, make_params(shapes)) < their_error + DRIFT["8bit"]


@pytest.mark.parametrize(("format", "bound"), [("8bit", 2.1), ("fp8", 2.1), ("4bit", 1.15)])
@pytest.mark.parametrize("shape", [(1601, 333), (100_003,), (4099, 16), (1031, 1, 7, 7)])
def test_large_odd_shapes_are_compressed(format, bound, shape):
    (state,) = train(ADAMW[format](make_params([shape])), 1).state.values()
    assert (state["exp_avg"].stored_bytes + state["exp_avg_sq"].stored_bytes) / math.prod(shape) < bound


@every_format
@pytest.mark.parametrize(
    "restride",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.stack([x, x], dim=-1)[..., 1],
    ],
)
@pytest.mark.parametrize("shape", [(20, 31, 3, 3), (9001, 2, 3, 3), (2, 9, 130, 131), (70, 64, 4, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strides_change_nothing(format, restride, shape, dtype):
    (twin,) = make_params([shape], dtype)
    param, strided_grad_only = nn.Parameter(restride(twin.detach().clone())), nn.Parameter(twin.detach().clone())
    strides, optimizers = param.stride(), [ADAMW[format]([each]) for each in (twin, param, strided_grad_only)]
    for step in range(2):
        twin.grad = gradient(shape, step).to(dtype)
        param.grad = strided_grad_only.grad = restride(twin.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_same([param, strided_grad_only], [twin, twin])
    assert param.stride() == strides


def test_strided_tensors_warn_once():
    param = nn.Parameter(torch.zeros(512, 128).t())
    param.grad, optimizer = torch.ones_like(param), AdamW8bit([param])
    with pytest.warns(UserWarning, match="not contiguous") as caught:
        optimizer.step(), optimizer.step()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(300, 37, 3, 3), (150, 17, 3, 3, 3)])
def test_channels_last_needs_no_slow_path_and_suits_masters_and_threads(shape, set_threads):
    set_threads(3)
    (twin,) = make_params([shape], torch.bfloat16)
    param = nn.Parameter(twin.detach().movedim(1, -1).contiguous().movedim(-1, 1))
    optimizers = [AdamW8bit([each], master_weight_bits=32) for each in (twin, param)]
    for step in range(3):
        twin.grad = gradient(shape, step).bfloat16()
        param.grad = torch.empty_like(param).copy_(twin.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_same([param, optimizers[1].state[param]], [twin, optimizers[0].state[twin]])


@every_format
@pytest.mark.parametrize(("betas", "limit"), [((0.9, 0.999), 7.28), ((0.9, 0.95), 3.001), ((0.99, 0.99), 3.001)])
def test_no_step_is_longer_than_adam_can_take(format, betas, limit):
    """Silent elements stretch their blocks' levels, so the others' second moments can be rounded far down."""
    sizes, is_active = torch.logspace(-2, 0, 128), torch.arange(128) % 3 > 0
    gradients = [torch.randn(32, 128) * sizes * (is_active + 1e-18 * (step == 0)) for step in range(300)]
    assert follow(ADAMW[format], gradients, lr=1.0, betas=betas).diff(dim=0).abs().max() < limit


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.999), (0.9, 0.5)])
def test_the_longest_step_that_adam_can_take_is_not_cut_short(betas):
    gradients = [torch.zeros(32, 128)] * 3000 + [torch.ones(32, 128) * (betas[1] / betas[0]) ** n for n in range(25)]
    path, expected = (follow(cls, gradients, betas=betas, eps=1e-20) for cls in (AdamW8bit, torch.optim.AdamW))
    torch.testing.assert_close(path[-1] - path[-2], expected[-1] - expected[-2], rtol=1e-3, atol=0)


@every_format
def test_gradients_many_orders_apart_in_one_block(format):
    sizes = torch.tensor([0, 1e-8, 1e-4, 1]).repeat(32)
    gradients = [(torch.randn(32, 128) * 0.5 + 1) * sizes for _ in range(500)]
    path, expected = follow(ADAMW[format], gradients), follow(torch.optim.AdamW, gradients)
    assert path[..., 0::4].count_nonzero() == 0
    assert path.diff(dim=0).abs().max() < 4e-3
    # 14 levels over 53 octaves are a factor of up to 70 apart, and the root of that divides the step.
    tolerance = 0.5 if format == "4bit" else 0.05
    for column in (1, 2, 3):
        assert path[-1, :, column::4].mean() / expected[-1, :, column::4].mean() == pytest.approx(1, abs=tolerance)


@every_format
@pytest.mark.parametrize(("size", "eps"), [(1e-12, 1e-8), (1e-17, 1e-30), (1e-28, 1e-8), (1e15, 1e-8)])
def test_gradients_of_any_size_train_as_in_fp32(format, size, eps):
    gradients = [gradient((32, 128), step) * 64 * size for step in range(100)]
    path, expected = (follow(cls, gradients, eps=eps) for cls in (ADAMW[format], torch.optim.AdamW))
    assert drift(path[-1:], expected[-1:], path[:1]) < DRIFT[format]


@every_format
def test_the_second_moment_follows_a_falling_gradient(format):
    param = nn.Parameter(torch.zeros(32, 128))
    optimizer = ADAMW[format]([param])
    for step in range(2000):
        param.grad = torch.ones(32, 128)
        param.grad[:, 1:] *= 1 if step < 500 else 0.1
        param.grad[:, 0] *= 3
        param.grad[:, 1] = 0.01
        optimizer.step()
    expected = (1 - 0.999**500) * 0.999**1500 + 0.01 * (1 - 0.999**1500)
    second = optimizer.state[param]["exp_avg_sq"].dequantize()[:, 2:]
    # Within half a level, of a block that spans 16.5 octaves. Stalled, it would be two octaves off.
    half_level = {"8bit": 16.5 / 253, "fp8": 16 / 125, "4bit": 12 / 13}[format] / 2
    assert second.log2().mean().item() == pytest.approx(math.log2(expected), abs=half_level)


@every_format
@pytest.mark.parametrize("beta2", [0.999, 0.95])
def test_weights_come_to_rest_when_their_gradients_stop(format, beta2):
    mask = torch.arange(128) % 2
    gradients = [gradient((32, 128), step) * (mask if step >= 50 else 1) for step in range(500)]
    path, expected = (
        follow(cls, gradients, betas=(0.9, beta2))[..., ::2] for cls in (ADAMW[format], torch.optim.AdamW)
    )
    # The weights travel for only 50 steps, so the last few roundings weigh more than elsewhere.
    assert drift(path[-1:], expected[-1:], path[:1]) < 2 * DRIFT[format]
    assert (path[-1] - path[200]).abs().max() < 1e-5


@every_format
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e30])
def test_one_bad_gradient_harms_only_its_own_element(format, bad):
    gradients = [gradient((32, 128), step) for step in range(100)]
    gradients[3][4, 5] = bad
    ours, stock = follow(ADAMW[format], gradients)[-1], follow(torch.optim.AdamW, gradients)[-1]
    assert_same(ours.isfinite(), stock.isfinite())
    assert drift([ours[4].nan_to_num()], [stock[4].nan_to_num()], [torch.zeros(128)]) < 0.15


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_weight_decay_survives_sixteen_bit_weights(dtype):
    def shrinkage(build=AdamW8bit, **options):
        param = nn.Parameter((torch.rand(64, 256) + 1).to(dtype))
        param.grad, start = torch.zeros_like(param), flat([param]).mean()
        optimizer = build([param], **options)
        for _ in range(2000):
            optimizer.step()
        return 1 - (flat([param]).mean() / start).item()

    def converted(params):
        return lowbit.quantize_optimizer_(torch.optim.AdamW(params), "fp32")

    assert [shrinkage(), shrinkage(converted)] == pytest.approx([1 - (1 - 1e-5) ** 2000] * 2, rel=0.03)
    assert shrinkage(bf16_stochastic_round=False) == 0


def test_noise_comes_from_the_seed_and_not_from_the_global_generator():
    def trained(seed):
        return flat(params_of(train(AdamW8bit(make_params(dtype=torch.bfloat16), seed=seed), 3)))

    before, first = torch.get_rng_state(), trained(0)
    assert_same(torch.get_rng_state(), before)
    torch.manual_seed(5)
    assert torch.equal(trained(0), first)
    assert not torch.equal(trained(1), first)


def test_parameters_without_gradients_are_left_alone():
    params = make_params()
    params[1].requires_grad_(False)
    params[0].grad = torch.ones_like(params[0])
    optimizer = AdamW8bit(params)
    optimizer.step()
    assert_same(params[1:], make_params()[1:])
    assert len(optimizer.state) == 1


def test_a_step_count_can_be_reset_by_hand():
    optimizer = train(AdamW8bit(make_params([(3,)])), 2)
    (state,) = optimizer.state.values()
    state["step"] = 0
    train(optimizer, 1)
    assert state["step"] == 1


def test_autograd_sees_the_update():
    (param,) = make_params([(64, 128)])
    loss = param.square().sum()
    train(AdamW8bit([param]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_closures_and_hooks_run_once():
    (param,) = make_params([(64, 128)])
    optimizer, calls = AdamW8bit([param]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        param.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert calls == ["before", "closure", "after"]
    assert optimizer.state[param]["step"] == 1


def test_groups_choose_their_format_at_any_time():
    params = make_params([(64, 128)] * 3)
    optimizer = train(AdamW8bit([{"params": params[:1]}, {"params": params[1:2], "state_format": "fp32"}]), 1)
    optimizer.add_param_group({"params": params[2:], "state_format": "4bit", "block_size": 64})

    def formats():
        return [getattr(train(optimizer, 1).state[param]["exp_avg"], "format", "fp32") for param in params]

    assert formats() == ["8bit", "fp32", "4bit"]
    assert optimizer.state[params[2]]["exp_avg"].block_size == 64
    optimizer.param_groups[0]["state_format"] = "fp8"
    assert formats() == ["fp8", "fp32", "4bit"]


SCHEDULERS = {
    "Lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: 0.9**step),
    "Multiplicative": lambda opt: lr_scheduler.MultiplicativeLR(opt, lambda step: 0.9),
    "Step": lambda opt: lr_scheduler.StepLR(opt, 2),
    "MultiStep": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 4]),
    "Polynomial": lr_scheduler.PolynomialLR,
    "Cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 8),
    "Restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 3),
    "Cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 1e-3, 1e-2, 3),
    "OneCycle": lambda opt: lr_scheduler.OneCycleLR(opt, 1e-2, 10),
    "Plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=1),
    "Sequential": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.ConstantLR(opt)], [3]
    ),
    "Chained": lambda opt: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(opt), lr_scheduler.ExponentialLR(opt, 0.9)]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_act_as_on_stock(name):
    def run(cls):
        params = make_params([(33,), (5, 7), (3,)])
        optimizer = cls([{"params": params[:1], "lr": 0.1}, {"params": params[1:2]}])
        optimizer.add_param_group({"params": params[2:]})
        optimizer.param_groups[2]["lr"] = 0.02
        scheduler, rates = SCHEDULERS[name](optimizer), []
        for step in range(8):
            train(optimizer, 1, step)
            scheduler.step(*[1.0] * (name == "Plateau"))
            rates.append(json.dumps([group["lr"] for group in optimizer.param_groups]))
        return rates, flat(params)

    (rates, weights), (stock_rates, stock_weights) = run(AdamW8bit), run(torch.optim.AdamW)
    assert rates == stock_rates
    torch.testing.assert_close(weights, stock_weights, rtol=0, atol=1e-6)


def test_a_tensor_lr_is_read_at_each_step():
    lr = torch.tensor(0.5)
    with_tensor, with_float = train(AdamW8bit(make_params(), lr), 1), train(AdamW8bit(make_params(), 0.5), 1)
    lr.fill_(0.25)
    with_float.param_groups[0]["lr"] = 0.25
    assert_same(params_of(train(with_tensor, 1)), params_of(train(with_float, 1)))


def test_grad_scaler_and_clipping():
    (param,), (twin,) = make_params([(64, 128)]), make_params([(64, 128)])
    optimizer, plain, scaler = AdamW8bit([param]), AdamW8bit([twin]), torch.amp.GradScaler("cpu")
    for factor in (1.0, math.inf, 2.0):
        optimizer.zero_grad(), plain.zero_grad()
        scaler.scale(param.square().sum() * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([param], 1.0)
        scaler.step(optimizer)
        scaler.update()
        if math.isfinite(factor):
            (twin.square().sum() * factor).backward()
            nn.utils.clip_grad_norm_([twin], 1.0)
            plain.step()
    assert_same(param, twin)
    assert optimizer.state[param]["step"] == 2


@every_format
def test_a_deep_copy_continues_alike_and_apart(format):
    optimizer = train(ADAMW[format](make_params(dtype=torch.bfloat16), seed=4), 3)
    twin = train(copy.deepcopy(optimizer), 3, start=3)
    assert_same(params_of(train(optimizer, 3, start=3)), params_of(twin))


def test_parameters_that_share_memory_are_each_stepped():
    def run(cls):
        (param,) = make_params([(1000, 700)])
        return params_of(train(cls([param, nn.Parameter(param.detach())], weight_decay=0.5), 5))[:1]

    assert drift(run(AdamW8bit), run(torch.optim.AdamW), make_params([(1000, 700)])) < DRIFT["8bit"]


def test_sparse_gradients_are_refused_before_anything_changes():
    params, embedding = make_params(), nn.Embedding(5000, 64, sparse=True)
    optimizer = AdamW8bit([{"params": params}, {"params": embedding.parameters()}])
    (embedding(torch.tensor([3])).sum() + params[0].sum()).backward()
    with pytest.raises(TypeError, match=r"parameter 7 of shape \(5000, 64\) or its gradient is sparse.*sparse=False"):
        optimizer.step()
    assert not optimizer.state
    assert_same(params, make_params())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64])
def test_other_dtypes_are_refused(dtype):
    optimizer = AdamW8bit(make_params())
    with pytest.raises(TypeError, match=f"is {dtype}. Convert it"):
        optimizer.add_param_group({"params": make_params([(5,)], dtype)})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be zero or more, not -1"),
        ({"eps": math.nan}, "eps must be"),
        ({"weight_decay": -1}, "weight_decay must be"),
        ({"betas": (0.9, 1.0)}, "betas must be"),
        ({"block_size": 100}, "block_size must be a power of two from 16 to 4096, not 100"),
        ({"state_format": "int8"}, "Unknown format 'int8'. Choose one of '8bit', 'fp8', '4bit', 'fp32'"),
        ({"seed": 0.5}, "seed must be an int"),
        ({"differentiable": True}, "do not support differentiable=True"),
        ({"foreach": True}, "do not support foreach=True"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        AdamW8bit(make_params(), **options)
    with pytest.raises(ValueError, match=message):
        AdamW8bit([{"params": make_params(), **options}])
