"""The contract of every back end: it gives the bits of the reference on the CPU.

These tests use a GPU where there is one. `test_triton.py` runs them again under Triton's interpreter.
"""

import functools
import math
import os
import random
from operator import add, and_, eq, le, lshift, lt, mul, ne, or_, rshift, sub, truediv, xor

import pytest
import torch
from helpers import ADAMW, DTYPES, FORMATS, WEIGHT_FORMATS, assert_same, gradient, make_params, params_of, train
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lowbit
from lowbit import QuantizedState, ir
from lowbit.formats.layout import Layout
from lowbit.kernels import dispatch
from lowbit.kernels.backends import backend_for, use_backend
from lowbit.kernels.job import Job, Noise
from lowbit.kernels.library.row_rounding import round_rows
from lowbit.optim import Adam8bit, AdamW4bit, AdamW8bit, AdEMAMix8bit, Lion4bit, SGDFp8
from lowbit.tensor import access

IS_INTERPRETED = os.environ.get("LOWBIT_BACKEND") == "triton" and not torch.cuda.is_available()
SHAPES = [(2, 2064), (17, 301), (460, 9), (9, 512), (33,), ()]


@pytest.fixture(scope="module", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _compare_only_once(request, monkeypatch):
    """The first-use check would more than double the interpreter's time, and these tests compare the same."""
    if IS_INTERPRETED and not request.node.name.startswith(("test_random_graphs", "test_operands")):
        monkeypatch.setattr("lowbit.kernels.trial.agrees_with_reference", lambda *_: True)


def snapshot(optimizer):
    return [param.detach() for param in params_of(optimizer)], optimizer.state_dict()["state"]


def awkward_run(build, device, dtype, weights=None):
    """An ordinary step, and then gradients that fail every guard of a fast path in some tile."""
    params = make_params(SHAPES, dtype, device)
    if weights:
        params = list(lowbit.quantize_(nn.ParameterList(params), weights, lambda *_: True, preserve_init=True))
    optimizer = train(build(params), 1)
    for param in params[:4]:
        grad = param.grad.view(-1)
        grad[:600], grad[700], grad[1100], grad[2600] = 0, math.inf, math.nan, 6e4
        grad[3000:3300] *= torch.logspace(-25, 0, 300).to(device, dtype)
    optimizer.step()
    return snapshot(train(optimizer, 1, start=3))


@pytest.mark.parametrize(
    ("cls", "options", "dtype", "weights"),
    [
        *((cls, {}, dtype, None) for cls in ADAMW.values() for dtype in DTYPES),
        (Adam8bit, {"amsgrad": True, "maximize": True, "weight_decay": 0.1, "block_size": 16}, torch.float32, None),
        (AdamW4bit, {"block_size": 2048, "bf16_stochastic_round": False}, torch.bfloat16, None),
        (SGDFp8, {"momentum": 0.9, "nesterov": True}, torch.float32, None),
        (Lion4bit, {}, torch.float32, None),
        (AdEMAMix8bit, {}, torch.float32, None),
        *((AdamW8bit, {"master_weight_bits": bits}, torch.bfloat16, None) for bits in (24, 32)),
        (AdamW8bit, {"master_weight_bits": 32}, torch.float16, None),
        *((AdamW4bit, {}, torch.bfloat16, weights) for weights in [*WEIGHT_FORMATS, "int4", "mxfp8", "nvfp4"]),
        (AdamW8bit, {"master_weight_bits": 32, "state_formats": {"exp_avg": "4bit"}}, torch.float32, "nf4"),
    ],
)
def test_steps(cls, options, dtype, weights, device):
    def build(params):
        return cls(params, **options)

    with use_backend("reference"):
        expected = awkward_run(build, "cpu", dtype, weights)
    assert_same(awkward_run(build, device, dtype, weights), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("signed", [True, False, None])
@settings(max_examples=4 if IS_INTERPRETED else 30)
@given(rows=st.integers(1, 4), columns=st.integers(1, 1400), oddities=st.lists(st.floats(width=32), max_size=5))
def test_codecs(format, signed, device, rows, columns, oddities):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns))
    values.view(-1)[: len(oddities)] = torch.tensor(oddities)[: values.numel()]
    values[0 if signed is False else 1 :].abs_()

    def round_trip(device):
        state = QuantizedState.from_tensor(values.to(device), format, signed=signed)
        return state.clone(), state.add_(0.01), state.dequantize()

    with use_backend("reference"):
        expected = round_trip("cpu")
    assert_same(round_trip(device), expected)


@pytest.mark.parametrize("build", [AdamW8bit, Lion4bit, lambda *args, **more: SGDFp8(*args, 0.9, 0.1, **more)])
def test_capturable_steps_read_the_step_and_the_lr_from_the_device(build, device):
    lr = torch.tensor(0.5, device=device)
    capturable = train(build(make_params(SHAPES[1:], device=device), lr, capturable=True), 1)
    plain = train(build(make_params(SHAPES[1:], device=device), 0.5), 1)
    lr.fill_(0.25)
    plain.param_groups[0]["lr"] = 0.25
    capturable.load_state_dict(capturable.state_dict())
    torch.testing.assert_close(params_of(train(capturable, 2, 1)), params_of(train(plain, 2, 1)), rtol=1e-6, atol=1e-6)
    assert {state["step"].device.type for state in capturable.state.values()} == {device}


@pytest.mark.parametrize("weights", [None, "int12"])
def test_quantized_gradients_and_tensors_of_very_different_sizes(weights, device):
    def run(device):
        model = nn.ParameterList(make_params([(9, 512), (17, 301), (280, 512)][: 2 if weights else 3], device=device))
        if weights:
            lowbit.quantize_(model, weights, lambda *_: True)
        lowbit.quantize_gradients_(model, "8bit")
        optimizer = AdamW4bit(model.parameters())
        for step in range(2):
            for part in range(2):
                torch.autograd.backward(list(model), [gradient(x.shape, step, part).to(device) for x in model])
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    with use_backend("reference"):
        expected = run("cpu")
    assert_same(run(device), expected)


@pytest.mark.parametrize(("format", "source"), [("int8", torch.bfloat16), ("fp8", "int12")])
def test_operands_of_8_bit_products(format, source, device):
    matrix = torch.randn(4, 700) * torch.tensor([1, 0, 1e-30, 1])[:, None]

    def run(device):
        given = lowbit.quantize(matrix.to(device), source) if source == "int12" else matrix.to(device, source)
        given[3, 5] = math.nan
        return [part.float() for part in round_rows(access.operand_of(given), format)]

    with use_backend("reference"):
        expected = run("cpu")
    assert_same(run(device), expected)


def test_recorded_kernels(device):
    def run(device):
        optimizer = lowbit.quantize_optimizer_(torch.optim.RMSprop(make_params([(9, 512)]), momentum=0.9), "8bit")
        (param,) = params_of(train(optimizer, 1))  # a first step is PyTorch's own arithmetic, so it stays on the CPU
        param.grad, param.data = None, param.data.to(device)
        return snapshot(train(optimizer, 2, 1))

    with use_backend("reference"):
        expected = run("cpu")
    assert_same(run(device), expected)


def test_strided_and_misaligned_tensors(device):
    def run(device):
        whole = make_params([(64, 129)], device=device)[0].detach()
        params = [nn.Parameter(whole.clone().t()), nn.Parameter(whole.view(-1)[1:8193].view(64, 128))]
        return snapshot(train(AdamW8bit(params), 2))

    with use_backend("reference"):
        expected = run("cpu")
    assert_same(run(device), expected)


@pytest.mark.parametrize("format", ["8bit", "4bit"])
def test_chunk_size_changes_nothing(format, monkeypatch):
    expected = snapshot(train(ADAMW[format](make_params(dtype=torch.bfloat16)), 2))
    monkeypatch.setattr("lowbit.kernels.chunks.kernel_chunk_size", lambda *_: 512)
    assert_same(snapshot(train(ADAMW[format](make_params(dtype=torch.bfloat16), fused=False), 2)), expected)


def test_a_fused_back_end_is_the_default(device):
    assert backend_for(torch.device(device)).name == ("triton" if IS_INTERPRETED or device == "cuda" else "cpu")


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("LOWBIT_BACKEND", "cuda")
    with pytest.raises(ValueError, match="Unknown back end 'cuda'"):
        train(ADAMW["8bit"](make_params()), 1)


def random_kernel(seed):
    """Some sixty operations, drawn from all that there are, on values per element, per block and per tensor."""

    def kernel(trace, result, x, blocks):
        choose = random.Random(seed).choice

        def tame(value):  # the bits of a NaN are not defined
            return ir.where(abs(value) < 1e6, value, 1.5)

        def addend(value):  # the reference's FP64 would lose a tiny one, which decides where a product is a tie
            return ir.where(abs(value) < 1e-3, 0.0, value)

        floats = [tame(x.value), tame(blocks.value), *blocks.scales, trace.scalars.first, trace.scalars.second]
        ints, bools = [trace.stochastic().dither, ir.as_int(x.value)], [x.value > 0.0]

        makers = [
            (floats, lambda: tame(choose([add, sub, mul, truediv])(choose(floats), choose(floats)))),
            (floats, lambda: tame(ir.fma(choose(floats), choose(floats), addend(choose(floats))))),
            (floats, lambda: choose([ir.minimum, ir.maximum])(choose(floats), choose(floats)) + 0.0),  # either zero
            (floats, lambda: ir.limit_magnitude(choose(floats), abs(choose(floats)) + 0.5)),
            (floats, lambda: ir.sqrt(abs(choose(floats)))),
            (floats, lambda: tame(choose([ir.to_float, ir.as_float])(choose(ints)))),
            (floats, lambda: ir.lookup([0.5 * n - 3 for n in range(16)], choose(ints) & 15)),
            (floats, lambda: ir.where(choose(bools), choose(floats), -choose(floats))),
            (ints, lambda: choose([add, sub, mul, and_, or_, xor])(choose(ints), choose(ints))),
            (ints, lambda: choose([lshift, rshift])(choose(ints), choose(range(32)))),
            (ints, lambda: choose([ir.as_int, ir.truncate])(choose(floats))),
            (ints, lambda: choose([ir.block_max, ir.block_min])(choose(ints) ^ ints[1], 32)),
            (bools, lambda: choose([lt, le, eq, ne])(*(choose(pool) for pool in [choose([floats, ints])] * 2))),
            (bools, lambda: choose([and_, or_, xor])(choose(bools), ~choose(bools))),
        ]
        for _ in range(60):
            pool, make = choose(makers)
            pool.append(make())
        every = [*ints, *map(ir.as_int, floats), *(ir.where(each, 1, 0) for each in bools)]
        result.store(functools.reduce(lambda total, each: total * 31 + each, every))

    return kernel


@pytest.mark.parametrize("seed", range(3 if IS_INTERPRETED else 6))
def test_random_graphs(seed, device):
    kernel, shape = random_kernel(seed), (2, 2101 + 11 * (seed % 2))
    x = torch.randn(shape) * torch.logspace(-42, 3, shape[1])

    def compute(device):
        result = torch.zeros(shape, dtype=torch.int32, device=device)
        blocks = access.blocks_of(lowbit.quantize(x.flip(1).to(device), "int8", block_size=32))
        operands = {"result": result, "x": x.to(device), "blocks": blocks}
        dispatch.run(kernel, Job(Layout(*shape), operands, [0.3, -7.1], Noise(1, 2, 3)))
        return result

    with use_backend("reference"):
        expected = compute("cpu")
    assert_same(compute(device), expected)


def _copy_unless_skipped(trace, target, source):
    trace.skip_if = trace.scalars.skip != 0.0
    target.store(source.value)


@pytest.mark.parametrize("skip", [0.0, 1.0])
def test_a_skipped_job_stores_nothing(skip, device):
    old, new = (lowbit.quantize(torch.randn(3, 200, device=device), "nf4") for _ in range(2))
    target = old.clone()
    operands = {"target": access.blocks_of(target), "source": new.dequantize()}
    dispatch.run(_copy_unless_skipped, Job(Layout(3, 200), operands, torch.tensor([skip], device=device)))
    assert_same(target, old if skip else new)
