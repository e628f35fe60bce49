"""Scripts that were written for bitsandbytes."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
from helpers import assert_same, drift, make_params, params_of, through_file, train
from torch import nn

import lowbit
from lowbit import QuantizedState, compat
from lowbit.optim import Adam8bit, AdamW4bit, AdamW8bit, PagedAdam8bit

PAGED = ["PagedAdam8bit", "PagedAdamW8bit", "PagedLion8bit", "PagedAdEMAMix8bit"]
SHAPES = [(16, 512), (17, 301), (300,), ()]
pytestmark = pytest.mark.filterwarnings("ignore:.*saves nothing for parameters on the CPU", "ignore:Paged optimizers")


@pytest.fixture
def bnb():
    module = pytest.importorskip("bitsandbytes")
    manager = module.optim.GlobalOptimManager.get_instance()
    manager.initialize()
    yield module
    manager.initialize()


def quantized(optimizer):
    states = [optimizer.state[param] for param in params_of(optimizer)]
    return [any(isinstance(x, QuantizedState) or "absmax1" in state for x in state.values()) for state in states]


@pytest.mark.parametrize(
    ("name", "theirs"),
    [*zip(PAGED, PAGED), ("AdamW8bit", "Adam8bit"), ("SGD8bit", "SGD8bit"), ("Lion8bit", "Lion8bit")],
)
def test_with_fp32_state_the_steps_are_those_of_bitsandbytes(name, theirs, bnb):
    options = {"lr": 1e-2, "weight_decay": 0.3, "min_8bit_size": 10**6} | ({"momentum": 0.9} if "SGD" in name else {})
    ours, expected = make_params(SHAPES[:3]), make_params(SHAPES[:3])
    train(getattr(lowbit.optim, name)(ours, **options), 10)
    train(getattr(bnb.optim, theirs)(expected, **options), 10)
    assert drift(ours, expected, make_params(SHAPES[:3])) < 1e-5


@pytest.mark.parametrize("name", PAGED)
def test_paged_classes_have_the_defaults_and_order_of_bitsandbytes(name, bnb):
    ours, theirs = (inspect.signature(getattr(each.optim, name)).parameters.values() for each in (lowbit, bnb))
    positional = [(each.name, each.default) for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == [(each.name, each.default) for each in theirs][: len(positional)]


def test_paged_adam_decays_as_adamw_and_adam_keeps_its_penalty():
    for ours, stock in ((PagedAdam8bit, torch.optim.AdamW), (Adam8bit, torch.optim.Adam)):
        params, expected = make_params(SHAPES), make_params(SHAPES)
        train(ours(params, lr=1e-2, weight_decay=0.3, state_format="fp32"), 10)
        train(stock(expected, lr=1e-2, weight_decay=0.3), 10)
        assert drift(params, expected, make_params(SHAPES)) < 1e-5


def test_a_run_of_bitsandbytes_that_would_get_an_l2_penalty_warns(bnb):
    saved = train(bnb.optim.Adam8bit(make_params(SHAPES[:2]), weight_decay=0.1), 1).state_dict()
    PagedAdam8bit(make_params(SHAPES[:2])).load_state_dict(saved)
    with pytest.warns(UserWarning, match="L2 penalty"):
        Adam8bit(make_params(SHAPES[:2])).load_state_dict(saved)
    lowbit.notices.forget_warnings()
    with pytest.warns(UserWarning, match="L2 penalty"):
        Adam8bit(make_params(), weight_decay=0.1, min_8bit_size=4096)


@pytest.mark.parametrize(
    "build",
    [
        *(getattr(lowbit.optim, name) for name in PAGED),
        lambda params: AdamW8bit(params, is_paged=True),
        lambda params: AdamW8bit([{"params": params, "is_paged": True}]),
    ],
)
def test_paged_state_is_on_the_host_and_resumes_exactly(build, stepping_device):
    saved = train(build(make_params([(33, 130)], device=stepping_device)), 1)
    resumed = build([nn.Parameter(param.detach().clone()) for param in params_of(saved)])
    resumed.load_state_dict(through_file(saved.state_dict()))
    for optimizer in (saved, resumed):
        train(optimizer, 3, 1)
        assert {tensor.device.type for tensor in compat.tensors_in(list(optimizer.state.values()))} == {"cpu"}
    assert_same(params_of(resumed), params_of(saved))


@pytest.mark.parametrize("options", [{"min_8bit_size": 300}, {"min_8bit_size": 301}, {"min_8bit_size": 8192}, {}])
def test_the_same_tensors_are_quantized_as_in_bitsandbytes(options, bnb):
    with pytest.warns(UserWarning, match="ignores the keyword optim_bits=32"):
        ours = AdamW8bit(make_params(SHAPES[:3]), optim_bits=32, args=None, **options)
    theirs = bnb.optim.AdamW8bit(make_params(SHAPES[:3]), optim_bits=32, args=None, **options)
    assert quantized(train(ours, 1)) == quantized(train(theirs, 1))


@pytest.mark.parametrize(
    "build", [AdamW8bit, lambda groups: lowbit.quantize_optimizer_(torch.optim.RMSprop(groups), "8bit")]
)
def test_a_groups_options_are_followed_and_the_run_resumes_exactly(build):
    def start(params):
        return build([{"params": params[:1], "optim_bits": 32}, {"params": params[1:], "min_8bit_size": 0}])

    saved = train(start(make_params(SHAPES)), 3)
    assert quantized(saved) == [False, True, True, False]
    resumed = start(copy.deepcopy(params_of(saved)))
    resumed.load_state_dict(through_file(saved.state_dict()))
    assert_same(*(params_of(train(each, 4, 3)) for each in (saved, resumed)))


def test_a_group_can_change_its_bits_in_the_middle_of_a_run():
    optimizer = train(AdamW4bit(make_params(SHAPES[:1])), 2)
    (state,) = optimizer.state.values()
    optimizer.param_groups[0]["optim_bits"] = 8
    train(optimizer, 1)
    assert state["exp_avg"].format == "8bit"
    optimizer.param_groups[0]["optim_bits"] = 32
    assert quantized(train(optimizer, 1)) == [False]


def with_embedding(bnb):
    torch.manual_seed(0)
    return nn.Sequential(bnb.nn.StableEmbedding(100, 64), nn.Linear(64, 128), nn.Linear(128, 64))


def test_overrides_keep_the_same_tensors_in_fp32_as_in_bitsandbytes(bnb):
    found = []
    for library in (lowbit, bnb):
        model = with_embedding(bnb)
        optimizer = library.optim.AdamW8bit(model.parameters())
        bnb.optim.GlobalOptimManager.get_instance().override_config(model[2].weight, "optim_bits", 32)
        found.append(quantized(train(optimizer, 1)))
    assert found[0] == found[1] == [False, False, False, True, False, False, False]


@pytest.mark.parametrize("route", ["checkpoint", "deepcopy", "pickle"])
def test_a_stable_embedding_steps_as_in_stock_adamw_across_a_resume(route, bnb, tmp_path):
    model, stock = with_embedding(bnb), with_embedding(bnb)
    optimizer = train(AdamW8bit(model.parameters()), 3)
    if route == "checkpoint":
        lowbit.save_checkpoint(tmp_path, model, optimizer)
        resumed = AdamW8bit((twin := with_embedding(bnb)).parameters())
        lowbit.load_checkpoint(tmp_path, twin, resumed)
    else:
        resumed = copy.deepcopy(optimizer) if route == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
    assert_same(*(params_of(train(each, 4, 3)) for each in (optimizer, resumed)))
    train(torch.optim.AdamW(stock.parameters()), 7)
    assert drift(params_of(resumed)[:1], [stock[0].weight], [with_embedding(bnb)[0].weight]) < 1e-4


@pytest.mark.parametrize(
    ("override", "message"),
    [({"lr": 0.1}, "a group of its own"), ({"skip_zeros": True}, "SparseAdam"), ({"optim_bits": 16}, "8 or 32")],
)
def test_an_override_that_lowbit_cannot_follow_raises_before_any_change(override, message, bnb):
    params = make_params(SHAPES)
    optimizer = train(AdamW8bit(params), 2)
    before = copy.deepcopy((params, optimizer.state_dict()))
    bnb.optim.GlobalOptimManager.get_instance().override_config(params[2], key_value_dict=override)
    for action in (optimizer.step, lambda: optimizer.load_state_dict(before[1])):
        with pytest.raises(ValueError, match=message):
            action()
        assert_same((params, optimizer.state_dict()), before)


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"percentile_clipping": 5}, "no counterpart .* percentile_clipping=5. Clip with"),
        ({"block_wise": False}, "no counterpart"),
        ({"optim_bits": 4}, "optim_bits must be 8 or 32"),
        ({"min_8bit_size": -1}, "min_8bit_size must be"),
        ({"is_paged": "yes"}, "is_paged must be True or False"),
        ({"percentile_clipping": 100, "block_wise": True, "optim_bits": 8}, None),
    ],
)
def test_bad_options_are_refused(options, message, in_group):
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        AdamW8bit([{"params": make_params()} | (options if in_group else {})], **({} if in_group else options))


def test_eight_bits_contradict_a_class_of_another_format():
    with pytest.raises(ValueError, match="contradicts the state format '4bit'"):
        AdamW4bit(make_params(), optim_bits=8)
