"""Quantized gradients, against plain ones."""

import copy
import gc
import math
import weakref

import pytest
import torch
from gpt import GPT
from helpers import DTYPES, assert_same, drift, largest_tensor_made, relative_error, through_file, values
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit import QuantizedGradient, quantize_, quantize_gradients_, quantize_optimizer_
from lowbit.kernels.backends import use_backend
from lowbit.optim import AdamW4bit, AdamW8bit

SHAPES = [(64, 512), (17, 301), (9000, 9), (4097,), (40, 16, 3, 3)]
# Each rounding has a relative error of about 1.2%, and those of a sum's parts add up as a random walk.
ONE_ROUNDING = 0.016


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr("lowbit.kernels.chunks.CPU_CHUNK_SIZE", 4096)


def watched(shapes=SHAPES, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(1)
    params = nn.ParameterList([torch.randn(shape, generator=generator).to(dtype) for shape in shapes])
    quantize_gradients_(params, "8bit", **options)
    return params


def backward(params, gradients=None):
    gradients = gradients or [torch.randn(param.shape).to(param.dtype) for param in params]
    torch.autograd.backward(list(params), [each.clone() for each in gradients])
    return gradients


def plain_twins(params):
    twins = [nn.Parameter(values(param).to(param.dtype)) for param in params]
    for twin, param in zip(twins, params):
        twin.grad = param.grad.clone()
    return twins


def tied_model():
    torch.manual_seed(0)
    model = GPT(width=64, layers=1)
    model.head.weight = model.embedding.weight
    return model


def loss_of(model, seed=0):
    return model(torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("micro_batches", [1, 32])
def test_sums_are_close_and_take_about_one_byte(dtype, micro_batches):
    params = watched([*SHAPES, (33,)], dtype)
    batches = [backward(params) for _ in range(micro_batches)]
    for param, *parts in zip(params[:-1], *batches):
        assert (type(param.grad), param.grad.dtype) == (QuantizedGradient, dtype)
        assert relative_error(param.grad, sum(map(values, parts))) < ONE_ROUNDING * ((micro_batches + 1) / 2) ** 0.5
        assert param.grad.stored_bytes < 1.03 * param.numel()
    assert type(params[-1].grad) is torch.Tensor


def test_what_is_far_below_a_level_still_adds_up():
    params, large = watched([(256, 256)]), torch.ones(256, 256)
    large[:, 1::2], large[:, 0] = 0, 100
    backward(params, [large])
    for _ in range(200):
        backward(params, [torch.rand(256, 256) * 2e-4])  # the levels near 1 are 0.16 apart, and the first is 0.006
    added = values(params[0].grad) - large
    assert added[:, 1::2].mean() == pytest.approx(0.02, rel=0.02)
    assert added[:, 2::2].mean() == pytest.approx(0.02, rel=0.2)


def test_rounding_errors_do_not_repeat_from_step_to_step():
    params, steady, errors = watched([(64, 256)], torch.bfloat16), torch.randn(64, 256), []
    for _ in range(64):
        params.zero_grad()
        (exact,) = backward(params, [(steady + 0.05 * torch.randn(64, 256)).bfloat16()])
        errors.append(values(params[0].grad) - values(exact))
    assert torch.stack(errors).mean(0).std() < 1.15 * errors[0].std() / 8


def test_the_back_ends_agree_and_the_options_act():
    def run(backend=None, **options):
        torch.manual_seed(0)
        params, special = watched([(17, 301)], **options), torch.randn(17, 301)
        special[0, :3], special[1] = torch.tensor([math.inf, -math.inf, math.nan]), 0
        with use_backend(backend):
            backward(params), backward(params, [special])
        return params[0].grad

    assert_same(run("reference"), run("cpu"))
    assert not run(seed=1).codes.equal(run().codes)
    assert run(block_size=64).block_size == 64


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("others", [0.0, 1.0])
def test_a_non_finite_value_survives_as_itself_and_spoils_nothing(special, others):
    params, first = watched([(32, 256)]), torch.full((32, 256), others)
    first[3, 5] = special
    backward(params, [first]), backward(params, [torch.full((32, 256), others)])
    params[0].grad.mul_(-0.5)
    torch.testing.assert_close(params[0].grad.clone(), -first, equal_nan=True)


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("order", [2, 1, math.inf])
def test_clipping_by_norm_is_stock_clipping_without_a_decoded_copy(foreach, order):
    params = watched([(256, 512), (40000, 9), (33,)])
    backward(params)
    twins = plain_twins(params)
    with largest_tensor_made() as made:
        norm = nn.utils.clip_grad_norm_(params, 0.5, order, foreach=foreach)
    assert made.nbytes <= 4 * 4096 * 9
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(twins, 0.5, order), rtol=1e-4, atol=0)
    for param, twin in zip(params, twins):
        torch.testing.assert_close(param.grad.clone(), twin.grad, rtol=1e-4, atol=0)


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_by_value(foreach):
    params = watched([(256, 512)])
    backward(params)
    expected, half_level = params[0].grad.clamp(-0.7, 0.7), (0.7 * params[0].grad.abs().max()).sqrt() / 126
    with largest_tensor_made() as made:
        nn.utils.clip_grad_value_(params, 0.7, foreach=foreach)
    assert made.nbytes <= 4 * 4096
    assert relative_error(params[0].grad, expected) < ONE_ROUNDING
    excess = half_level if foreach else 1e-6  # that form clamps each side on its own
    assert params[0].grad.abs().max() <= 0.7 + excess


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("AdamW", {mode: True}) for mode in ("foreach", "fused")),
        *((name, {}) for name in ("AdamW", "Adagrad", "Adamax", "Adadelta", "NAdam", "RAdam", "RMSprop", "Rprop")),
        *(("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": x}) for x in (False, True)),
        ("Adam", {"maximize": True, "weight_decay": 0.1, "foreach": True}),
    ],
)
def test_stock_optimizers_step_as_on_the_decoded_values_and_keep_plain_state(name, options):
    if options.get("fused") and torch.__version__ < "2.4":
        pytest.skip("no fused step on a CPU")
    params = watched()
    backward(params)
    twins = plain_twins(params)
    optimizers = [getattr(torch.optim, name)(each, lr=0.01, **options) for each in (params, twins)]
    for _ in range(3):
        params.zero_grad()
        backward(params)
        for param, twin in zip(params, twins):
            twin.grad = param.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(list(params), twins)
    assert not any(isinstance(x, QuantizedGradient) for own in optimizers[0].state.values() for x in own.values())


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize(
    "build",
    [
        AdamW4bit,
        lambda params: quantize_optimizer_(torch.optim.RMSprop(params), "8bit"),
        lambda params: torch.optim.SGD(params, lr=0.1),
    ],
)
@pytest.mark.parametrize("format", [None, "int12"])
def test_a_step_makes_no_whole_copy_and_gives_the_bits_of_decoded_gradients(build, format):
    model = nn.Linear(512, 256, bias=False)
    model = quantize_(model, format) if format else model
    twin = copy.deepcopy(model)
    quantize_gradients_(model, "8bit")
    optimizer, reference = build(model.parameters()), build(twin.parameters())
    for _ in range(3):
        model.zero_grad()
        backward([model.weight])
        with largest_tensor_made() as made:
            optimizer.step()
        twin.weight.grad = model.weight.grad.clone()
        reference.step()
    assert made.nbytes <= 4 * 4096
    if format and not hasattr(optimizer, "_lowbit_store"):  # each slab draws its own noise
        assert relative_error(model.weight, twin.weight) < 0.002
    else:
        assert_same(model.weight, twin.weight)


@pytest.mark.parametrize("build", [AdamW8bit, torch.optim.AdamW])
def test_grad_scaler_unscales_and_skips(build):
    params, scaler = watched([(64, 256)]), torch.amp.GradScaler("cpu", 1024.0)
    optimizer, start = build(params), params[0].detach().clone()
    for poison in (math.inf, math.nan, 1.0):
        assert params[0].equal(start)
        optimizer.zero_grad()
        signal = torch.randn(64, 256)
        signal[2, 3] = poison
        for _ in range(2):
            scaler.scale((params[0] * signal).sum()).backward()
        with largest_tensor_made() as made:
            scaler.unscale_(optimizer)
        assert made.nbytes <= 64 * 256
        scaler.step(optimizer), scaler.update()
    assert relative_error(params[0].grad, 2 * signal) < 2 * ONE_ROUNDING
    assert scaler.get_scale() == 256
    assert not params[0].equal(start)


def train(model, optimizer, steps, start=0, set_to_none=True):
    for step in range(start, start + steps):
        for batch in range(2):
            loss_of(model, 2 * step + batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("format", [None, "int12"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tied_checkpointed_model_follows_stock_training(format, reentrant):
    model = quantize_(tied_model(), format) if format else tied_model()
    reference = lowbit.dequantize_(copy.deepcopy(model))
    start, forward = copy.deepcopy(list(reference.parameters())), model.blocks.forward
    model.blocks.forward = lambda x: checkpoint(forward, x, use_reentrant=reentrant)
    quantize_gradients_(model, "8bit")
    for each in (model, reference):
        train(each, torch.optim.SGD(each.parameters(), lr=0.5, momentum=0.9), 5)
    assert drift(model.parameters(), reference.parameters(), start) < 0.04


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_resume_is_exact_however_gradients_are_zeroed(set_to_none, tmp_path):
    def fresh():
        model = quantize_(tied_model().bfloat16(), "int12")
        quantize_gradients_(model, "8bit")
        return model, AdamW4bit(model.parameters())

    first, second = fresh(), fresh()
    train(*first, 2, set_to_none=set_to_none)
    lowbit.save_checkpoint(tmp_path, *first)
    lowbit.load_checkpoint(tmp_path, *second)
    expected = train(*fresh(), 5)
    assert_same(train(*first, 3, 2, set_to_none), expected)
    assert_same(train(*second, 3, 2, set_to_none), expected)


def test_copies_and_files_are_plain(tmp_path):
    params = watched([(64, 256)])
    backward(params)
    gradient = params[0].grad
    lowbit.save_safetensors({"g": gradient}, tmp_path / "g")
    copies = [
        gradient.clone(),
        gradient.to(copy=True),
        through_file(gradient),
        lowbit.load_safetensors(tmp_path / "g")["g"],
    ]
    assert_same(copies, [gradient.dequantize()] * 4)
    assert_same([torch.zeros_like(gradient), gradient.new_zeros(3)], [torch.zeros(64, 256), torch.zeros(3)])
    params.bfloat16()
    assert relative_error(params[0].grad, copies[0]) < ONE_ROUNDING


def test_sparse_and_second_order_gradients_stay_as_they_are():
    model = nn.Sequential(nn.Embedding(100, 128, sparse=True), nn.Linear(128, 64))
    quantize_gradients_(model, "8bit")
    with pytest.warns(UserWarning, match="create_graph"):
        model(torch.arange(5)).square().sum().backward(create_graph=True)
    assert model[0].weight.grad.is_sparse
    assert model[1].weight.grad.grad_fn is not None


def test_parameters_that_come_later_are_reported_once_and_then_covered():
    model = tied_model()
    model.head.requires_grad_(False)
    quantize_gradients_(model, "8bit")
    optimizer = AdamW8bit(model.parameters())
    optimizer.step()
    loss_of(model.requires_grad_()).backward()
    with pytest.warns(UserWarning, match="after you unfreeze or replace"):
        optimizer.step()
    optimizer.zero_grad()
    loss_of(model).backward()
    assert isinstance(model.head.weight.grad, QuantizedGradient)


def test_the_handle_removes_it_all_and_a_dropped_model_is_freed():
    model = tied_model()
    handle = quantize_gradients_(model, "8bit")
    with pytest.raises(RuntimeError, match="quantized already"):
        quantize_gradients_(model.blocks, "8bit")
    loss_of(model).backward()
    handle.remove()
    loss_of(model).backward()
    torch.optim.SGD(model.parameters()).step()
    assert {type(param.grad) for param in model.parameters()} == {torch.Tensor}
    quantize_gradients_(model, "8bit")
    loss_of(model).backward()
    reference = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert reference() is None


def test_bad_arguments_are_refused_and_a_call_that_cannot_save_warns():
    model = tied_model()
    with pytest.raises(ValueError, match="Unknown format '4bit'. Choose one of '8bit'"):
        quantize_gradients_(model, "4bit")
    with pytest.raises(ValueError, match="block_size"):
        quantize_gradients_(model, "8bit", block_size=100)
    with pytest.raises(TypeError, match="Pass the model itself"):
        quantize_gradients_(model.parameters(), "8bit")
    with pytest.warns(UserWarning, match="nothing to do"):
        quantize_gradients_(model.requires_grad_(False), "8bit")


@pytest.mark.parametrize("saving", ["gradients", "backward"])
@pytest.mark.parametrize("whole", [False, True])
def test_compiling_the_whole_model_is_right_and_warns(saving, whole, recwarn):
    torch.compiler.reset()
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(6)))
    reference, inputs = copy.deepcopy(model), torch.randn(4, 128)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    quantize_gradients_(model) if saving == "gradients" else lowbit.step_in_backward(optimizer, max_norm=math.inf)
    layers = [torch.compile(each, backend="aot_eager") for each in ([model] if whole else model)]
    start = copy.deepcopy(list(model.parameters()))
    for net, own in ((nn.Sequential(*layers), optimizer), (reference, torch.optim.SGD(reference.parameters(), lr=0.1))):
        for _ in range(2):
            own.zero_grad()
            net(inputs).square().mean().backward()
            own.step()
    assert drift(model.parameters(), reference.parameters(), start) < ONE_ROUNDING
    assert sum("Compile each block" in str(each.message) for each in recwarn) == whole


@pytest.mark.parametrize("count", [32, 33, 600])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_accumulation_stays_accurate_and_a_short_one_small(count, dtype):
    layer, expected = nn.Linear(128, 64, bias=False, dtype=dtype), 0
    lowbit.quantize_gradients_(layer)
    for gradient in torch.randn(count, 64, 128).to(dtype):
        (layer.weight * gradient).sum().backward()
        expected += gradient.double()
    gradient = layer.weight.grad
    assert relative_error(gradient, expected) < 0.05
    assert (gradient.stored_bytes < 1.1 * gradient.numel()) == (count <= 32)
    nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    assert relative_error(gradient, expected / expected.norm()) < 0.05
    layer.zero_grad(set_to_none=False)
    assert gradient.stored_bytes < 1.1 * gradient.numel()
    assert not gradient.dequantize().any()


def test_grad_scaler_sees_an_infinity_in_a_long_accumulation():
    layer, scaler = nn.Linear(128, 64, bias=False), torch.amp.GradScaler("cpu")
    lowbit.quantize_gradients_(layer)
    before, optimizer = layer.weight.detach().clone(), torch.optim.SGD(layer.parameters(), lr=1)
    for value in [1.0] * 40 + [torch.inf]:
        scaler.scale((layer.weight * value).sum()).backward()
    scaler.step(optimizer)
    assert_same(layer.weight.detach(), before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_changes_its_dtype_with_its_gradients(dtype):
    layer, inputs = nn.Linear(128, 64), torch.randn(2, 128)
    lowbit.quantize_gradients_(layer)
    layer(inputs).sum().backward()
    layer.to(dtype)(inputs.to(dtype)).sum().backward()
    assert {x.dtype for param in layer.parameters() for x in (param, param.grad)} == {dtype}
    assert relative_error(layer.weight.grad, 2 * inputs.sum(0).expand(64, 128)) < 0.03


def prepared(model):
    accelerate = pytest.importorskip("accelerate")
    try:
        return accelerate.Accelerator(cpu=True).prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("move", [prepared, nn.Module.cpu, nn.Module.bfloat16, lambda x: x.to_empty(device="cpu")])
@pytest.mark.parametrize("is_late", [False, True])
def test_it_survives_prepare_and_moves(move, is_late):
    model = lowbit.quantize_(
        nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)), "int12", lambda _, name: name == "0"
    )
    quantize_gradients_(model)
    if is_late:
        model(torch.ones(128)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        model.zero_grad()
    model = move(model)
    model(torch.ones(128, dtype=model[0].bias.dtype)).sum().backward()
    assert [layer.weight.grad.format for layer in model] == ["8bit", "8bit"]
