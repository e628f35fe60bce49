import copy
import math

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import (
    ADAMW,
    DTYPES,
    FORMATS,
    ROUNDING_ERROR,
    assert_same,
    drift,
    make_params,
    params_of,
    relative_error,
    through_file,
    train,
)

import lowbit
from lowbit import QuantizedState
from lowbit.optim import AdamW8bit

every_format = pytest.mark.parametrize("format", FORMATS)


def loaded_into(cls, optimizer, state_dict=None, **options):
    resumed = cls(copy.deepcopy(params_of(optimizer)), **options)
    resumed.load_state_dict(state_dict or optimizer.state_dict())
    return resumed


def test_state_layout():
    saved = train(AdamW8bit(make_params([(17, 301), (33,)])), 1).state_dict()
    lines = [
        f"{index} {key}: "
        + " ".join(
            f"{part.dtype}{list(part.shape)}"
            for part in ([value.codes, value.scales] if hasattr(value, "codes") else [value])
        )
        for index, state in saved["state"].items()
        for key, value in state.items()
    ]
    lines += [f"{key} = {value!r}" for key, value in saved["param_groups"][0].items()]
    assert_expected_inline(
        "\n".join(lines),
        """\
0 exp_avg: torch.uint8[17, 301] torch.float32[17, 2, 1]
0 exp_avg_sq: torch.uint8[17, 301] torch.float32[17, 2, 2]
0 step: torch.float32[]
1 exp_avg: torch.float32[33]
1 exp_avg_sq: torch.float32[33]
1 step: torch.float32[]
lr = 0.001
betas = (0.9, 0.999)
eps = 1e-08
weight_decay = 0.01
amsgrad = False
decoupled_weight_decay = True
maximize = False
fused = None
foreach = None
capturable = False
differentiable = False
state_format = '8bit'
state_formats = {}
block_size = None
master_weight_bits = None
bf16_stochastic_round = True
seed = 0
offload = False
format_version = 1
params = [0, 1]""",
    )


@every_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_resume_is_bit_exact_with_the_saved_options(format, dtype):
    optimizer = train(ADAMW[format](make_params(dtype=dtype), lr=0.01, betas=(0.8, 0.9), seed=3), 5)
    resumed = loaded_into(ADAMW[format], optimizer, through_file(optimizer.state_dict()))
    for step in range(5, 10):
        assert_same(params_of(train(resumed, 1, step)), params_of(train(optimizer, 1, step)))
    assert_same(resumed.state_dict(), optimizer.state_dict())


@every_format
@pytest.mark.parametrize(("saved_dtype", "dtype"), [DTYPES[:2], DTYPES[1::-1], DTYPES[:1] * 2])
def test_state_follows_the_device_and_is_never_cast(format, saved_dtype, dtype, second_device):
    saved = train(ADAMW[format](make_params(dtype=saved_dtype)), 3).state_dict()
    for device in (torch.device("meta"), second_device):
        optimizer = ADAMW[format](make_params(dtype=dtype, device=device))
        optimizer.load_state_dict(saved)
        for state in optimizer.state.values():
            assert state["step"].device.type == "cpu"
            assert state["exp_avg"].device == getattr(state["exp_avg"], "codes", state["exp_avg"]).device == device
    back = ADAMW[format](make_params(dtype=saved_dtype))
    back.load_state_dict(optimizer.state_dict())
    assert_same(back.state_dict(), saved)


def test_loading_does_not_alias_or_change_its_input():
    optimizer = train(AdamW8bit(make_params()), 2)
    saved = optimizer.state_dict()
    before = copy.deepcopy(saved)
    train(loaded_into(AdamW8bit, optimizer, saved), 2)
    optimizer.load_state_dict(saved)
    train(optimizer, 2)
    assert_same(saved, before)


@every_format
@pytest.mark.parametrize(
    "source", [torch.optim.AdamW, *ADAMW.values(), lambda params: AdamW8bit(params, block_size=64)]
)
def test_other_state_is_converted(format, source):
    optimizer = train(source(make_params()), 20)
    resumed = loaded_into(ADAMW[format], optimizer, block_size=256)
    for key in ("exp_avg", "exp_avg_sq"):
        new, old = (each.state_dict()["state"][1][key] for each in (resumed, optimizer))
        assert (new.format, new.block_size) == (format, 256)
        assert relative_error(new, old) < ROUNDING_ERROR[format]


def test_the_saved_block_size_holds_unless_one_is_given():
    optimizer = train(AdamW8bit(make_params(), block_size=64), 2)
    assert_same(loaded_into(AdamW8bit, optimizer).state_dict(), optimizer.state_dict())


def test_a_run_moves_from_stock_and_back():
    stock = train(torch.optim.AdamW(make_params(), amsgrad=True), 30)
    start = copy.deepcopy(params_of(stock))
    ours = train(loaded_into(AdamW8bit, stock), 10, start=30)
    plain = lowbit.dequantize_state_dict(ours.state_dict())
    assert all(type(value) is torch.Tensor for state in plain["state"].values() for value in state.values())
    assert "state_format" not in plain["param_groups"][0]
    back = train(loaded_into(torch.optim.AdamW, ours, plain), 10, start=40)
    assert drift(params_of(back), params_of(train(stock, 20, start=30)), start) < 2 * ROUNDING_ERROR["8bit"]


def test_an_exempt_group_stays_exempt():
    def build(params):
        return AdamW8bit([{"params": params[:1], "state_format": "fp32"}, {"params": params[1:]}])

    optimizer = train(build(make_params()), 2)
    resumed = loaded_into(build, optimizer)
    assert type(resumed.state_dict()["state"][0]["exp_avg"]) is torch.Tensor
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_state_dict_hooks_see_the_whole_state():
    optimizer, seen = train(AdamW8bit(make_params()), 1), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [7, 7]


DAMAGE = {
    r"parameter 1 of shape \(17, 301\): 'exp_avg' has the shape \(301, 17\)": lambda saved: saved["state"][1].update(
        exp_avg=QuantizedState.from_tensor(torch.zeros(301, 17), "8bit")
    ),
    "parameter 3 .*'exp_avg_sq' is missing": lambda saved: saved["state"][3].pop("exp_avg_sq"),
    "parameter 3 .*'exp_avg' is damaged": lambda saved: saved["state"][3]["exp_avg"].scales[0, 1].fill_(math.nan),
    "parameter 2 .*'exp_avg_sq' is damaged": lambda saved: saved["state"][2]["exp_avg_sq"].scales[0, 1, 0].fill_(9),
    "parameter 4 .*negative values": lambda saved: saved["state"][4]["exp_avg_sq"].neg_(),
    "parameter 4 .*is torch.uint8": lambda saved: saved["state"][4].update(exp_avg=torch.zeros(33, dtype=torch.uint8)),
    "parameter 4 .*meta device": lambda saved: saved["state"][4].update(exp_avg=torch.zeros(33, device="meta")),
    "parameter 5 .*no count": lambda saved: saved["state"][5]["step"].fill_(-1),
    "format version 99.*Upgrade lowbit": lambda saved: saved["param_groups"][0].update(format_version=99),
    "betas must be": lambda saved: saved["param_groups"][0].update(betas=(2, 3)),
    r"saved groups have \[6\] parameters": lambda saved: saved["param_groups"][0]["params"].pop(),
    "no group has the parameters": lambda saved: saved["state"].update({99: {}}),
    "no optimizer state dict": lambda saved: saved.pop("state"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_state_is_refused_and_changes_nothing(message):
    optimizer = train(AdamW8bit(make_params()), 1)
    before, saved = copy.deepcopy(optimizer.state_dict()), train(AdamW8bit(make_params(), lr=0.5), 2).state_dict()
    DAMAGE[message](saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="optimizers take named parameters from PyTorch 2.6")
def test_errors_use_the_parameter_name():
    saved = train(AdamW8bit(torch.nn.Linear(3, 4).parameters()), 1).state_dict()
    with pytest.raises(ValueError, match="Cannot load") as error:
        AdamW8bit(torch.nn.Linear(5, 4).named_parameters()).load_state_dict(saved)
    assert_expected_inline(
        str(error.value),
        """Cannot load the state of parameter 'weight' of shape (4, 5): 'exp_avg' has the shape (4, 3). Check that it was saved from the same model and kind of optimizer, or restore another copy.""",  # noqa: E501
    )
