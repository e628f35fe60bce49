"""One table of optimizers, and the promises that each of them keeps."""

import contextlib
import copy
import importlib
import inspect
import pickle
from functools import partial

import pytest
import torch
from helpers import (
    FORMATS,
    ROUNDING_ERROR,
    assert_same,
    drift,
    flat,
    make_params,
    params_of,
    run_python,
    through_file,
    train,
    values,
)
from torch import nn

import lowbit
from lowbit import QuantizedState, quantize_optimizer_

# name: class, options, and the keys that have to stay in FP32
TABLE = {
    "Adadelta": ("torch.optim.Adadelta", {"lr": 1.0}),
    "Adafactor": ("torch.optim.Adafactor", {"lr": 0.03}, "row_var", "col_var"),
    "Adagrad": ("torch.optim.Adagrad", {"lr": 0.03, "lr_decay": 0.01, "initial_accumulator_value": 2**-13}),
    "Adam": ("torch.optim.Adam", {"weight_decay": 0.01}),
    "Adam amsgrad": ("torch.optim.Adam", {"amsgrad": True}),
    "AdamW": ("torch.optim.AdamW", {"weight_decay": 0.1}),
    "Adamax": ("torch.optim.Adamax", {}),
    "ASGD": ("torch.optim.ASGD", {"lr": 0.1, "t0": 3}, "ax"),
    "Muon": ("torch.optim.Muon", {"lr": 0.02}),
    "NAdam": ("torch.optim.NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "RAdam": ("torch.optim.RAdam", {"lr": 0.05}),
    "RMSprop": ("torch.optim.RMSprop", {"lr": 0.003}),
    "RMSprop centered": ("torch.optim.RMSprop", {"lr": 0.001, "centered": True, "momentum": 0.8}),
    "Rprop": ("torch.optim.Rprop", {}, "step_size"),
    "SGD": ("torch.optim.SGD", {"lr": 0.1}),
    "SGD nesterov": ("torch.optim.SGD", {"lr": 0.03, "momentum": 0.9, "nesterov": True}),
    "SGD dampened": ("torch.optim.SGD", {"lr": 0.03, "momentum": 0.9, "dampening": 0.3}),
    "Lion": ("lion_pytorch.Lion", {"lr": 0.003}),
    "Prodigy": ("prodigyopt.Prodigy", {"lr": 1.0, "d0": 1e-3}, "p0"),
    "ScheduleFree": ("schedulefree.AdamWScheduleFree", {"warmup_steps": 3}, "z"),
}
for name in ("Adagrad", "Adam amsgrad", "AdamW", "SGD nesterov"):
    TABLE[f"{name} fused"] = (TABLE[name][0], TABLE[name][1] | {"fused": True})
for name, (path, options, *exact) in list(TABLE.items()):
    if path.startswith("torch") and name != "Muon" and "fused" not in name:
        TABLE[f"{name} foreach"] = (path, options | {"foreach": True}, *exact)

SHAPES = [(17, 301), (700, 9), (3, 11)]
WEIGHTS = {
    "fp32": lambda: make_params(SHAPES),
    "bf16": lambda: make_params(SHAPES, torch.bfloat16),
    "quantized": lambda: [nn.Parameter(lowbit.quantize(param, "int8")) for param in make_params(SHAPES)],
}
every_optimizer = pytest.mark.parametrize("name", TABLE)


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr("lowbit.kernels.chunks.CPU_CHUNK_SIZE", 4096)


def build(name, params, format=None, use_options=True, **conversion):
    path, options, *_ = TABLE[name]
    module, class_name = path.rsplit(".", 1)
    cls = getattr(pytest.importorskip(module), class_name, None)
    if cls is None or ("fused" in options and torch.__version__ < "2.4"):
        pytest.skip(f"{name} needs a newer PyTorch")
    kept = {key: options[key] for key in options if use_options or key in ("fused", "foreach")}
    optimizer = cls([{"params": params[:1]}, {"params": params[1:]}], **{"lr": 0.01} | kept)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return quantize_optimizer_(optimizer, format, **conversion) if format else optimizer


def descend(optimizer, steps=60):
    """How much of the distance to a target is left, after noisy gradients that point to it."""
    params, generator = params_of(optimizer), torch.Generator().manual_seed(0)
    targets = [values(param).float() + torch.randn(param.shape, generator=generator) * 0.1 for param in params]
    start = (flat(params) - flat(targets)).norm()
    for _ in range(steps):
        for param, target in zip(params, targets):
            noise = torch.randn(param.shape, generator=generator) * 0.03
            param.grad = (values(param).float() - target + noise).to(param.dtype)
        optimizer.step()
    return ((flat(params) - flat(targets)).norm() / start).item()


def test_the_table_has_every_stock_class():
    stock = {
        name for name, cls in vars(torch.optim).items() if inspect.isclass(cls) and cls is not torch.optim.Optimizer
    }
    assert stock - {"LBFGS", "SparseAdam"} <= set(TABLE)  # those two have tests of their own


@every_optimizer
def test_in_fp32_it_is_exactly_its_stock_self(name):
    ours, stock = (train(build(name, make_params(SHAPES), format), 8) for format in ("fp32", None))
    assert isinstance(ours, type(stock))
    assert_same(params_of(ours), params_of(stock))
    assert_same(lowbit.dequantize_state_dict(ours.state_dict()), stock.state_dict())


@every_optimizer
@pytest.mark.parametrize(
    ("format", "weights"), [*((f, "fp32") for f in FORMATS), ("8bit", "bf16"), ("8bit", "quantized")]
)
def test_it_converges_like_stock_in_less_memory(name, format, weights):
    expected, optimizer = descend(build(name, WEIGHTS["fp32"]())), build(name, WEIGHTS[weights](), format)
    assert expected < 0.8
    assert descend(optimizer) < expected + (0.1 if format == "4bit" or weights == "quantized" else 0.02)
    for key, value in optimizer.state[params_of(optimizer)[0]].items():
        if isinstance(value, torch.Tensor) and value.dim():
            assert isinstance(value, QuantizedState) != (key in TABLE[name][2:])
            if isinstance(value, QuantizedState):
                assert value.stored_bytes / value.numel() < (0.6 if value.format == "4bit" else 1.06)
                assert value.format == format or (value.format == "8bit" and (value.dequantize() >= 0).all())
            else:
                assert value.dtype == torch.float32


@every_optimizer
@pytest.mark.parametrize("weights", WEIGHTS)
def test_resuming_and_copying_are_exact(name, weights):
    optimizer = train(build(name, WEIGHTS[weights](), "4bit", seed=2), 4)
    resumed = build(name, through_file(params_of(optimizer)), "4bit", use_options=False)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    twins = [resumed]
    if TABLE[name][0].startswith("torch"):  # others keep attributes that PyTorch does not copy
        twins += [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    train(optimizer, 5, start=4)
    for twin in twins:
        assert_same(params_of(train(twin, 5, start=4)), params_of(optimizer))


def test_a_new_process_resumes_each_of_them(tmp_path):
    runs = {}
    for name in TABLE:
        with contextlib.suppress(pytest.skip.Exception):  # it is not installed
            optimizer = train(build(name, WEIGHTS["bf16"](), "8bit", seed=2), 5)
            saved = copy.deepcopy([params_of(optimizer), optimizer.state_dict()])
            runs[name] = [*saved, params_of(train(optimizer, 5, start=5))]
    torch.save(runs, tmp_path / "runs.pt")
    code = """
        import sys
        from optim.test_every_optimizer import *
        sys.modules["lowbit.kernels.chunks"].CPU_CHUNK_SIZE = 4096
        for name, (params, state, expected) in torch.load(sys.argv[1], weights_only=True).items():
            optimizer = build(name, params, "8bit", use_options=False)
            optimizer.load_state_dict(state)
            assert_same(params_of(train(optimizer, 5, start=5)), expected)
            print(f"resumed {name}")
    """
    assert run_python(code, tmp_path / "runs.pt").count("resumed ") == len(runs) > 20


@every_optimizer
def test_state_loads_across_dtypes_and_devices(name):
    saved = train(build(name, WEIGHTS["fp32"](), "8bit"), 2).state_dict()
    other_dtype, other_device = build(name, WEIGHTS["bf16"](), "8bit"), build(name, WEIGHTS["fp32"](), "8bit")
    other_dtype.load_state_dict(saved)
    assert_same(other_dtype.state_dict()["state"], saved["state"])
    for group in other_device.param_groups:
        group["params"] = [nn.Parameter(param.to("meta")) for param in group["params"]]
    other_device.load_state_dict(saved)
    state = other_device.state[params_of(other_device)[0]]
    assert all(value.codes.is_meta for value in state.values() if isinstance(value, QuantizedState))


@every_optimizer
def test_converting_mid_run_keeps_schedulers_hooks_and_closures(name):
    def run(format):
        optimizer, calls = build(name, make_params(SHAPES)), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        for step in range(12):
            if step == 6 and format:
                assert quantize_optimizer_(optimizer, format) is optimizer
            train(optimizer, 1, step)
            scheduler.step()
        optimizer.zero_grad(set_to_none=False)  # stock SGD with foreach has added its momentum to them
        assert optimizer.step(lambda: calls.append("closure") or 5) == 5
        return optimizer, calls

    (ours, calls), (stock, stock_calls) = run("8bit"), run(None)
    assert calls == stock_calls
    assert drift(params_of(ours), params_of(stock), make_params(SHAPES)) < 0.06
    state = ours.state[params_of(ours)[0]]
    large = {key for key, value in state.items() if isinstance(value, torch.Tensor) and value.dim()}
    assert {key for key in large if not isinstance(state[key], QuantizedState)} == set(TABLE[name][2:])


@pytest.mark.parametrize("name", [name for name in TABLE if not name.endswith(("foreach", "fused"))])
def test_with_masters_bf16_weights_take_the_fp32_path(name):
    params = make_params(SHAPES, torch.bfloat16)
    exact = train(build(name, [nn.Parameter(param.detach().float()) for param in params], "8bit"), 5)
    ours = train(build(name, params, "8bit", master_weight_bits=32), 5)
    assert_same(list(lowbit.full_precision_state_dict(nn.ParameterList(params), ours).values()), params_of(exact))


FUSED_RULES = [
    ("SGD", "torch.optim.SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "maximize": True}),
    ("SGD", "torch.optim.SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    ("SGD", "torch.optim.SGD", {"lr": 0.01, "dampening": 0.5}),
    ("Lion", "lion_pytorch.Lion", {"lr": 1e-3, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("family", "reference", "options"), FUSED_RULES)
@pytest.mark.parametrize("format", ["fp32", *FORMATS])
def test_fused_rules_follow_their_references(family, reference, options, format):
    module, class_name = reference.rsplit(".", 1)
    pytest.importorskip(module)
    stock = train(getattr(importlib.import_module(module), class_name)(make_params(dtype=torch.float64), **options), 50)
    cls = getattr(lowbit.optim, family + {"fp32": "8bit", "fp8": "Fp8"}.get(format, format))
    cls = partial(cls, state_format="fp32") if format == "fp32" else cls
    ours = train(cls(make_params(), **options), 50)
    # With feedback, SGD is off by the travel that the momentum's present error stands for: 9 steps' worth of
    # 2.3 roundings, out of 40 steps' travel. Lion's sign magnifies every error near zero.
    sgd = [1e-4, *(ROUNDING_ERROR[each] * 9 * 2.3 / 40 for each in FORMATS)]
    bounds = {"SGD": sgd, "Lion": [1e-3, 0.04, 0.08, 0.3]}[family]
    assert drift(params_of(ours), params_of(stock), make_params()) < bounds[["fp32", *FORMATS].index(format)]

    resumed = cls(copy.deepcopy(params_of(ours)))
    resumed.load_state_dict(through_file(ours.state_dict()))
    assert_same(params_of(train(resumed, 5, start=50)), params_of(train(ours, 5, start=50)))
    resumed.load_state_dict(stock.state_dict())
    assert flat(params_of(train(resumed, 1))).isfinite().all()
