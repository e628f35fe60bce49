import copy
import gc
import warnings

import pytest
import torch
from helpers import WEIGHT_FORMATS, assert_same, drift, make_params, params_of, through_file, train
from runs import RECIPES, Net, advance, build, snapshot
from torch import nn

import lowbit
from lowbit.optim import AdamW8bit

WITH_MASTERS = [name for name in RECIPES if "+" in name]


def exact(params, optimizer):
    return list(lowbit.full_precision_state_dict(nn.ParameterList(params), optimizer).values())


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, *WEIGHT_FORMATS])
@pytest.mark.parametrize("fused", [True, False])
def test_the_master_takes_the_fp32_path_and_the_weight_is_its_rounding(kind, fused):
    is_format = isinstance(kind, str)
    model = nn.ParameterList(make_params([(17, 301), (700, 9)], torch.float32 if is_format else kind))
    reference = [nn.Parameter(param.detach().float().clone()) for param in model]
    if is_format:
        lowbit.quantize_(model, kind, lambda *_: True, preserve_init=True)
    optimizer = train(AdamW8bit(model.parameters(), master_weight_bits=32, fused=fused), 10)
    train(AdamW8bit(reference), 10)
    assert_same(exact(model, optimizer), reference)
    for param, master in zip(model, reference):
        if is_format:
            assert_same(param, lowbit.quantize(master, kind))
        else:
            assert_same((param.float() - master).abs(), (master.to(kind).float() - master).abs())


@pytest.mark.parametrize(("bits", "size", "error"), [(32, 2, 1e-12), (24, 1, 0.002)])
def test_bf16_weights_store_only_the_missing_bits(bits, size, error):
    start = [nn.Parameter(param.detach().float()) for param in make_params(dtype=torch.bfloat16)]
    optimizer = train(AdamW8bit(make_params(dtype=torch.bfloat16), master_weight_bits=bits), 30)
    assert all(state["master_weight"].nbytes == size * param.numel() for param, state in optimizer.state.items())
    assert (
        drift(exact(params_of(optimizer), optimizer), params_of(train(AdamW8bit(copy.deepcopy(start)), 30)), start)
        < error
    )


def test_fp32_weights_need_no_master_and_only_bf16_ones_take_24_bits():
    assert all(
        "master_weight" not in state
        for state in train(AdamW8bit(make_params(), master_weight_bits=32), 1).state.values()
    )
    with pytest.raises(ValueError, match="for plain BF16 weights, and parameter 0"):
        AdamW8bit(make_params(dtype=torch.float16), master_weight_bits=24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("on_meta", [False, True])
def test_preserved_values_become_the_masters(dtype, on_meta):
    def initialise(layer):
        torch.manual_seed(1)
        layer.reset_parameters()
        layer.weight.data.mul_(0.3)[2].zero_()
        return layer

    expected = initialise(nn.Linear(300, 20, dtype=dtype))
    if on_meta:
        layer = lowbit.quantize_(nn.Linear(300, 20, dtype=dtype, device="meta"), "nf4", preserve_init=True)
        initialise(layer.to_empty(device="cpu"))
    else:
        layer = lowbit.quantize_(copy.deepcopy(expected), "nf4", preserve_init=True)
    assert lowbit.memory_report(layer).bytes["masters"] == expected.weight.nbytes
    optimizer = train(AdamW8bit([layer.weight], lr=0, master_weight_bits=32), 1)
    assert_same(optimizer.state[layer.weight]["master_weight"], expected.weight.float())
    assert lowbit.memory_report(layer, optimizer).bytes["masters"] == 4 * expected.weight.numel()


def test_preserved_values_follow_a_load_and_stay_on_the_cpu(second_device):
    layer, other = lowbit.quantize_(nn.Linear(300, 20), "fp8", preserve_init=True), nn.Linear(300, 20)
    layer.load_state_dict(other.state_dict())
    assert layer.to(second_device).weight._payload.master.is_cpu
    assert_same(lowbit.full_precision_state_dict(layer.cpu()), dict(other.state_dict()))


@pytest.mark.parametrize("optimizer_class", [AdamW8bit, torch.optim.AdamW])
def test_training_without_masters_frees_the_preserved_values(optimizer_class):
    layer = lowbit.quantize_(nn.Linear(300, 20), "fp8", preserve_init=True)
    train(optimizer_class(layer.parameters()), 1)
    assert lowbit.memory_report(layer).bytes["masters"] == 0


def test_starting_from_rounded_weights_warns_once():
    model = lowbit.quantize_(Net(), "fp8")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        advance(model, AdamW8bit(model.parameters(), master_weight_bits=32), 2)
    assert ["preserve_init=True" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("recipe", WITH_MASTERS)
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(Net().state_dict()),
        lambda model: model.down.reset_parameters(),
        lambda model: model.up.weight.data.zero_(),
        lambda model: model.up.weight.data[3:5].mul_(-2),
    ],
)
def test_a_master_never_undoes_a_change(recipe, change):
    model, optimizer = advance(*build(recipe), 2)
    change(model)
    expected = copy.deepcopy(list(model.parameters()))
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, 2)
    assert_same([param + 0 for param in model.parameters()], [param + 0 for param in expected])


@pytest.mark.parametrize("recipe", WITH_MASTERS)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_either_order_of_loading_resumes_exactly(recipe, order):
    run, resumed = advance(*build(recipe), 3), build(recipe, seed=1)
    for part in order:
        resumed[part].load_state_dict(through_file(run[part].state_dict()))
    assert_same(snapshot(*advance(*resumed, 5, 3)), snapshot(*advance(*run, 5, 3)))


def test_masters_convert_between_their_forms():
    model, optimizer = advance(*build("bf16+32"), 3)
    narrow = AdamW8bit(model.parameters(), master_weight_bits=24)
    narrow.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(snapshot(model, narrow)[1], snapshot(model, optimizer)[1], rtol=2**-15, atol=0)
    without = AdamW8bit(model.parameters())
    with pytest.warns(UserWarning, match="left out the saved master weights"):
        without.load_state_dict(optimizer.state_dict())
    assert lowbit.memory_report(model, without).bytes["masters"] == 0


def test_a_master_that_was_cast_is_refused():
    model, optimizer = advance(*build("fp8+32"), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["master_weight"] = saved["state"][0]["master_weight"].bfloat16()
    with pytest.raises(ValueError, match="parameter 0.*'master_weight' is torch.bfloat16"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("format", ["int8", "fp8", "nf4"])
@pytest.mark.parametrize("constrain", [lambda w: w.clamp_(-0.1, 0.1), lambda w: w.mul_(torch.arange(64) % 2)])
def test_constraining_some_weights_after_each_step_lets_the_others_train(format, constrain):
    layer = lowbit.quantize_(nn.Linear(64, 64), format, preserve_init=True)
    optimizer = AdamW8bit([layer.weight], lr=1e-4, weight_decay=0, master_weight_bits=32)
    (start,) = exact([layer.weight], optimizer)
    for _ in range(200):
        layer.weight.grad = -torch.ones(64, 64)
        optimizer.step()
        constrain(layer.weight.data)
    is_free = (start.abs() < 0.06) & (torch.arange(64) % 2 == 1)
    assert (exact([layer.weight], optimizer)[0] - start)[is_free].mean().item() == pytest.approx(0.02, rel=0.15)


def test_replaced_weights_leave_no_trace_of_their_masters():
    model, optimizer = advance(*build("nf4+32"), 2)
    model.load_state_dict(other := Net().state_dict())
    assert_same(snapshot(model, optimizer)[1]["down.weight"], other["down.weight"])
    assert_same(model.down.weight.dequantize(torch.float32), lowbit.quantize(other["down.weight"], "nf4").dequantize())


def test_values_preserved_after_a_warm_up_in_bf16_are_used():
    layer = nn.Linear(64, 64, bias=False).bfloat16()
    optimizer = train(AdamW8bit(layer.parameters(), master_weight_bits=32), 1)
    expected, optimizer.param_groups[0]["lr"] = layer.weight.detach().float(), 0
    lowbit.quantize_(layer, "nf4", preserve_init=True)
    assert_same(exact([layer.weight], train(optimizer, 1)), [expected])


@pytest.mark.parametrize(
    "update",
    [
        lambda weight: weight.data.sub_(weight.grad, alpha=5e-5),
        lambda weight: nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([weight]).float() - 5e-5, [weight]),
    ],
)
def test_hand_written_updates_add_up_despite_preserved_values(update):
    weight = lowbit.quantize_(nn.Linear(64, 64).bfloat16(), "int8", preserve_init=True).weight
    start = weight.dequantize(torch.float32)
    for _ in range(100):
        weight.grad = torch.ones(64, 64, dtype=weight.dtype)
        update(weight)
    assert (start - weight.dequantize(torch.float32)).mean().item() == pytest.approx(0.005, rel=0.05)


@pytest.mark.parametrize("format", ["int12", "fp8", "nf4", "mxfp4"])
@pytest.mark.parametrize("successor", [{"master_weight_bits": 32}, {}, "stock"])
def test_a_weight_keeps_what_it_has_learnt_when_its_optimizer_goes(format, successor):
    layer = lowbit.quantize_(nn.Linear(256, 64, bias=False), format, preserve_init=True)
    start = layer.weight.detach() + 0
    optimizer = train(AdamW8bit(layer.parameters(), lr=1e-3, master_weight_bits=32), 20)
    learnt = optimizer.state[layer.weight]["master_weight"].clone()
    del optimizer
    gc.collect()
    assert_same(layer.weight.detach() + 0, learnt)
    train(
        torch.optim.SGD([layer.weight], lr=0) if successor == "stock" else AdamW8bit([layer.weight], 0, **successor), 1
    )
    has_master = successor not in ({}, "stock")
    assert drift([layer.weight.detach() + 0], [learnt], [start]) <= (0 if has_master else 0.05)
    assert lowbit.memory_report(layer).bytes["masters"] == learnt.nbytes * has_master


@pytest.mark.parametrize("kind", ["nf4", "int4", torch.float16])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.weight, "data", layer.weight.data + 0.01),
        lambda layer: layer.double().float().weight.data.add_(0.01) if hasattr(layer.weight, "codes") else None,
        lambda layer: layer.load_state_dict({"weight": layer.weight.data + 0.01}),
    ],
)
def test_a_saved_master_is_never_stale(kind, change):
    layer = nn.Linear(256, 64, bias=False)
    lowbit.quantize_(layer, kind, preserve_init=True) if isinstance(kind, str) else layer.to(kind)
    optimizer = train(AdamW8bit(layer.parameters(), master_weight_bits=32), 2)
    optimizer.zero_grad()
    change(layer)
    (expected,) = exact([layer.weight], optimizer)
    assert_same(through_file(optimizer.state_dict())["state"][0]["master_weight"], expected)


@torch.no_grad()
def test_a_master_starts_from_a_pruned_weights_exact_values():
    layer = lowbit.quantize_(nn.Linear(256, 64, bias=False), "nf4")
    train(AdamW8bit(layer.parameters()), 1)
    expected = layer.weight.copy_(layer.weight * (layer.weight.abs() < 0.05)) + 0
    train(AdamW8bit(layer.parameters(), lr=0, master_weight_bits=32), 1)
    torch.testing.assert_close(layer.weight + 0, expected)


@torch.no_grad()
def test_a_loader_may_fill_the_master_before_the_weight():
    layer, values = lowbit.quantize_(nn.Linear(256, 64), "nf4", preserve_init=True), torch.randn(64, 256)
    optimizer = train(AdamW8bit([layer.weight], master_weight_bits=32), 1)
    optimizer.state[layer.weight]["master_weight"].copy_(values)
    layer.state_dict()["weight"].copy_(values)
    assert_same([layer.weight + 0, layer.weight.dequantize()], [values, lowbit.quantize(values, "nf4").dequantize()])
