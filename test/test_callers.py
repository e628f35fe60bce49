"""Behaviour that depends on the caller: each row of the table against its real caller, and nobody else.

The rows for distributed training are in `distributed/`, and those for late decoding in `integrations/`.
"""

import contextlib
import copy
import importlib.util

import pytest
import torch
from helpers import assert_same
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit import compat
from lowbit.compat import CALLERS, Need


class PassOperators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (lambda: op(*args, **(kwargs or {})))()


class PassFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def layer(seed=0):
    torch.manual_seed(seed)
    return lowbit.quantize_(nn.Linear(128, 64), "fp8")


ACTIONS = [
    "nn.init.orthogonal_(model.weight)",
    "model.weight.new_zeros(3, 128)",
    "model.weight.data.copy_(torch.full((64, 128), 0.1) + torch.eye(64, 128))",
    "model.state_dict()['weight']",
    "model.weight.data_ptr()",
    "torch.cat([model.weight.bfloat16()] * 2)",
]


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"{package}_finetune", contextlib.nullcontext) for package in ("peft", "accelerate", "transformers")),
        ("torch.nn.init_mine", contextlib.nullcontext),
        ("train", PassOperators),
        ("train", PassFunctions),
    ],
)
def test_neither_a_scripts_name_nor_a_mode_matters(action, name, mode):
    def result(name, mode):
        scope = {"__name__": name, "model": layer(), "nn": nn, "torch": torch}
        with mode():
            return eval(action, scope)

    assert_same(result(name, mode), result("train", contextlib.nullcontext))


def bare(module):
    """Quantized without `quantize_`, so that no hook helps."""
    module.weight = nn.Parameter(lowbit.quantize(module.weight.detach(), "fp8"))
    return module


def initialised():
    for module in (nn.Linear(128, 64), bare(nn.Linear(128, 64))):
        torch.manual_seed(1)
        yield nn.init.orthogonal_(module.weight)


def loaded():
    plain, quantized = nn.Linear(128, 64), bare(nn.Linear(128, 64))
    quantized.load_state_dict(plain.state_dict())
    return plain.weight, quantized.weight


@pytest.mark.parametrize("make", [initialised, loaded])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, PassOperators, PassFunctions])
def test_initialisers_and_loaders_round_to_nearest(make, mode):
    with mode():
        plain, quantized = make()
    assert_same(quantized.dequantize(), lowbit.quantize(plain, "fp8").dequantize())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older convolutions initialise in place")
def test_a_convolution_that_resets_itself_by_copying_rounds_to_nearest():
    def as_channels_last(weight):
        return nn.Parameter(lowbit.quantize(weight.detach().movedim(1, -1), "fp8").movedim(-1, 1))

    plain = nn.Conv2d(16, 16, 3)
    quantized = copy.deepcopy(plain)
    quantized.weight = as_channels_last(plain.weight)
    for module in (plain, quantized):
        torch.manual_seed(1)
        module.reset_parameters()
    assert_same(quantized.weight, as_channels_last(plain.weight))


def test_few_rows_read_the_stack():
    assert len(CALLERS) <= 14


def test_a_triton_kernel_is_refused_a_quantized_weight():
    convert_argument = pytest.importorskip("triton.runtime.interpreter")._implicit_cvt
    with pytest.raises(TypeError, match="A Triton kernel was given a quantized weight"):
        convert_argument(layer().weight)


INSTALLED = [row for row in CALLERS if importlib.util.find_spec(row.module.partition(".")[0])]


@pytest.mark.parametrize("row", INSTALLED, ids=lambda row: f"{row.module}.{row.function}")
def test_each_row_names_code_that_exists(row):
    if torch.__version__ >= "2.13":
        importlib.import_module(row.module)
    assert row not in compat.stale_callers()


@pytest.mark.parametrize(("module", "function"), [("json.decoder", "renamed"), ("json.moved", None)])
def test_a_row_that_an_upgrade_has_outdated_is_reported(module, function, monkeypatch):
    monkeypatch.setattr(compat.callers, "CALLERS", [compat.Caller(Need.SAME_FORMAT, module, "it loads", function)])
    with pytest.warns(UserWarning, match=f"lowbit expects {module}"):
        layer()


@pytest.mark.parametrize("format", ["nf4", "fp8"])
@pytest.mark.parametrize("name", ["train", "torch.nn.init"])
def test_copying_in_what_a_weight_was_rounded_from_changes_nothing(format, name):
    values = torch.randn(64, 128)
    weight = lowbit.quantize(values, format)
    eval("weight.copy_(values)", {"__name__": name, "weight": weight, "values": values})
    assert_same(weight, lowbit.quantize(values, format))
