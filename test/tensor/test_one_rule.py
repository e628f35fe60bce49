"""A weight is its exact value, and only layers see the served one. Each test has a plain shadow of the weight."""

import copy
import gc
import random

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import PUBLISHED_FORMATS, WEIGHT_FORMATS, assert_same, exact, gradient, relative_error, through_file, train
from torch import nn

import lowbit
from lowbit import notices
from lowbit.tensor.transposed import swapped

SHAPE, RATE = (32, 128), 1e-3
MASK = torch.rand(SHAPE, generator=torch.Generator().manual_seed(1)) < 0.9
# The error of one rounding into 12 bits. A float's levels are furthest apart, as it spends bits on its exponent.
RESIDUAL_ERROR = {"fp8": 0.005, "mxfp8": 0.005}


class Run:
    def __init__(self, format, has_master, is_transposed, folder):
        self.format, self.has_master, self.is_transposed, self.folder = format, has_master, is_transposed, folder
        self.layer, self.steps = self.new_layer(), 0
        self.new_optimizer()
        self.weight.grad = torch.zeros(SHAPE)
        self.optimizer.step()

    @property
    def weight(self):
        return self.layer.weight

    def new_layer(self):
        sizes = SHAPE if self.is_transposed else SHAPE[::-1]
        layer = lowbit.quantize_(nn.Linear(*sizes, bias=False), self.format, preserve_init=self.has_master)
        if self.is_transposed:
            layer.weight = nn.Parameter(swapped(layer.weight))
        return layer

    def new_optimizer(self, is_stock=False):
        self.optimizer = None
        gc.collect(0)
        if is_stock and not self.has_master:
            self.optimizer = torch.optim.SGD([self.weight], lr=RATE)
        else:
            self.optimizer = lowbit.optim.SGD8bit(
                [self.weight], lr=RATE, master_weight_bits=32 * self.has_master or None
            )

    def step(self, shadow):
        self.steps += 1
        self.weight.grad = gradient(SHAPE, self.steps) * 50
        self.optimizer.step()
        shadow.sub_(self.weight.grad, alpha=RATE)

    def move(self):
        self.weight.grad = None
        self.layer.bfloat16().float()

    def reload(self, route):
        old, self.layer = self.layer, self.new_layer()
        route(old, self.layer, self.folder)
        self.new_optimizer()


def by_checkpoint(old, new, folder):
    lowbit.save_checkpoint(folder / "checkpoint", old)
    lowbit.load_checkpoint(folder / "checkpoint", new)


def by_packed_file(old, new, folder):
    lowbit.save_safetensors(old.state_dict(), folder / "packed")
    new.load_state_dict(lowbit.load_safetensors(folder / "packed"))


def by_plain_file(old, new, _):
    lowbit.tensor.access.start_residual(new.weight)  # as in a run that is under way
    new.load_state_dict(safetensors.torch.load(safetensors.torch.save(old.state_dict())))


WRITES = [
    lambda p, x: p.copy_(x),
    lambda p, x: p.copy_(p + 0.01 * x),
    lambda p, x: setattr(p, "data", 0.9 * p.data + 0.1 * x),
    lambda p, x: p.copy_(p * MASK),
    lambda p, x: p.add_(x, alpha=0.001),
    lambda p, x: p.lerp_(x, 0.02),
    lambda p, x: p.mul_(0.99),
    lambda p, x: p.clamp_(-0.08, 0.08),
    lambda p, x: p[3:9, 5:77].copy_(x[3:9, 5:77]),
    lambda p, x: p.t()[7].sub_(1e-3),
    lambda p, x: p.__setitem__(~MASK, p[~MASK] * 0.5),
    lambda p, x: p.__setitem__(torch.tensor([1, 4]), p[torch.tensor([1, 4])] + 1e-3),
    lambda p, x: p.copy_(torch.cat([p[:5], p[5:]]).t().contiguous().t()),
    lambda p, x: nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([p]) * 1.001, [p]),
]
LOSSLESS = [
    Run.move,
    Run.new_optimizer,
    lambda run: run.new_optimizer(is_stock=True),
    lambda run: run.weight.copy_(run.weight.bfloat16().add(0).to(torch.bfloat16)),
    lambda run: run.weight.copy_(exact(run.weight).bfloat16()),
    lambda run: run.optimizer.load_state_dict(through_file(run.optimizer.state_dict())),
    lambda run: run.reload(lambda old, new, _: new.load_state_dict(through_file(old.state_dict()))),
    lambda run: run.reload(lambda old, new, _: setattr(new, "weight", copy.deepcopy(old).weight)),
    lambda run: run.reload(by_checkpoint),
    lambda run: run.reload(by_packed_file),
]


@pytest.mark.parametrize("has_master", [False, True], ids=["residual", "master"])
@pytest.mark.parametrize(
    ("format", "is_transposed"),
    [*((x, False) for x in WEIGHT_FORMATS + PUBLISHED_FORMATS), ("mxfp4", True), ("nf4", True)],
)
@torch.no_grad()
def test_random_operations_beside_a_plain_shadow(format, is_transposed, has_master, tmp_path):
    run, chance = Run(format, has_master, is_transposed, tmp_path), random.Random(f"{format} {has_master}")
    rounding = 3e-7 if has_master else RESIDUAL_ERROR.get(format, 0.0015)
    actions = [*WRITES, *LOSSLESS, *[Run.step] * 6, by_plain_file]
    for action in chance.sample(actions, len(actions)) + chance.choices(actions, k=20):
        shadow, served = exact(run.weight), run.weight.dequantize()
        if action in WRITES:
            values = torch.randn(SHAPE) * 0.05
            action(run.weight, values), action(shadow, values)
        elif action is by_plain_file:
            run.reload(action)
        else:
            action(run, *[shadow] * (action is Run.step))
        if action in LOSSLESS:
            assert_same([exact(run.weight), run.weight.dequantize()], [shadow, served])
        assert relative_error(exact(run.weight), shadow) <= rounding, actions.index(action)
        assert run.weight.format == format
        assert_same(run.layer(torch.eye(SHAPE[1])).t(), run.weight.dequantize())
        assert relative_error(run.weight.dequantize(), shadow) < 0.2
    run.step(shadow)
    assert lowbit.memory_report(run.layer).bytes["masters"] == shadow.nbytes * has_master


def trained_weight(shape, format="nf4", dtype=torch.float32):
    weight = nn.Parameter(lowbit.quantize(torch.randn(shape, dtype=dtype), format))
    weight.grad = torch.randn(shape, dtype=dtype)
    torch.optim.SGD([weight], lr=1e-3).step()
    return weight


READS = [
    *(torch.sum, torch.norm, torch.abs, torch.square, torch.triu, lambda w: torch.tensor(w.tolist())),
    *(lambda w: w > 0.1, lambda w: w.double() + 0, lambda w: w[w > 0], lambda w: w.t().reshape(-1) + 0),
    *(
        lambda w: w[torch.tensor([2, 0])] + 0,
        lambda w: torch.stack([w, w]) + 0,
        lambda w: torch.tensor(w.numpy(force=True)),
    ),
    lambda w: torch.addmm(w, torch.ones(len(w), 1, dtype=w.dtype), torch.ones(1, w.shape[1], dtype=w.dtype)),
]
X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
LAYERS = [
    lambda w: F.linear(X, w),
    lambda w: w @ X[0],
    lambda w: F.linear(X, torch.cat([w, w])),
    lambda w: X @ w.t().contiguous(),
    lambda w: X @ torch.stack([w, w]).mT,
    lambda w: torch.einsum("bij,oji->bo", X.view(3, 16, 8), w.view(-1, 8, 16)),
    lambda w: torch.bmm(w.view(4, 8, 128)[torch.tensor([3, 0, 3])], X[..., None]),
    lambda w: F.linear(X, w[torch.tensor([3, 0])]),
    lambda w: F.embedding(torch.tensor([5, 1]), w),
    lambda w: F.embedding_bag(torch.tensor([[5, 1]]), w),
    lambda w: F.conv1d(X.view(3, 64, 2), w.view(32, 64, 2)),
    lambda w: F.bilinear(X[:, :32], X, w[None]),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_layers_see_the_served_value_and_all_else_the_exact_one(mode):
    weight = trained_weight(SHAPE)
    with mode():
        for functions, shadow in ((READS, exact(weight)), (LAYERS, weight.dequantize())):
            for number, function in enumerate(functions):
                torch.testing.assert_close(function(weight), function(shadow), msg=f"function {number}")


@pytest.mark.parametrize("format", WEIGHT_FORMATS + PUBLISHED_FORMATS)
@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda weight, values: setattr(weight, "data", values)])
@torch.no_grad()
def test_a_weight_is_what_was_assigned_however_near_that_was(format, write):
    weight = trained_weight(SHAPE, format)
    held = exact(weight)
    for distance in (1e-2, 0.2, 0.3, 3.0):
        write(weight, wanted := weight.dequantize() + distance * torch.randn(SHAPE))
        assert relative_error(exact(weight), wanted) < RESIDUAL_ERROR.get(format, 0.0015)
    if format in WEIGHT_FORMATS:  # their scales can be found again
        write(weight, held)
        assert_same(exact(weight), held)


def trained_layer(format, bits=None, steps=2, rate=RATE):
    torch.manual_seed(0)
    layer = lowbit.quantize_(nn.Linear(256, 16, bias=False), format, preserve_init=bool(bits and steps))
    return layer, train(lowbit.optim.AdamW8bit(layer.parameters(), lr=rate, master_weight_bits=bits), steps)


@pytest.mark.parametrize("format", ["nf4", "int4", "nvfp4", "q4_k"])
def test_plain_values_bring_the_residual_back_after_most_scales_have_changed(format):
    layer, _ = trained_layer(format, steps=8, rate=1e-2)
    saved = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    (resumed := trained_layer(format, steps=0)[0]).load_state_dict(saved)
    assert relative_error(exact(resumed.weight), exact(layer.weight)) < 1e-3


def test_a_frozen_weight_loads_plain_values_without_a_residual():
    layer = trained_layer("int4", steps=0)[0].requires_grad_(False)
    size = layer.weight.stored_bytes
    layer.load_state_dict({"weight": torch.randn(16, 256)})
    assert layer.weight.stored_bytes == size
    layer.requires_grad_().load_state_dict({"weight": torch.randn(16, 256)})
    with pytest.warns(UserWarning, match="frozen weight that holds a master or a residual"):
        layer.requires_grad_(False)(torch.ones(256, requires_grad=True))
    notices.forget_warnings()
    trained_layer("int4")[0].requires_grad_(False)(torch.ones(256, requires_grad=True))  # as in a GAN, with no warning


@pytest.mark.parametrize("format", ["int8", "q4_k"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_master_from_another_moment_leaves_the_weight_as_it_was_loaded(format, order):
    layer, optimizer = trained_layer(format, 32)
    best, expected = through_file(layer.state_dict()), exact(layer.weight)
    last = through_file(train(optimizer, 2, 2).state_dict())
    layer, optimizer = trained_layer(format, 32, steps=0)
    for owner, state in [(layer, best), (optimizer, last)][::order]:
        owner.load_state_dict(state)
    assert_same(exact(layer.weight), expected)
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, 1)
    assert_same(exact(layer.weight), expected)


def test_a_master_that_is_loaded_first_waits_for_codes_that_come_without_one():
    layer, optimizer = trained_layer("int8", 32)
    codes, expected = lowbit.quantize(layer.weight.dequantize(), "int8"), exact(layer.weight)
    other, own = trained_layer("int8", 32, rate=5 * RATE)
    own.load_state_dict(through_file(optimizer.state_dict()))
    other.load_state_dict({"weight": codes})
    assert_same(exact(other.weight), expected)


def test_small_rows_get_a_finer_scale_than_the_one_that_their_blocks_shared():
    weight, rows = lowbit.quantize(torch.randn(16, 512), "int4", block_size="row"), 0.02 * torch.randn(4, 512)
    weight[-4:] = rows
    assert_same(weight[-4:].dequantize(), lowbit.quantize(rows, "int4", block_size="row").dequantize())


@pytest.mark.parametrize("format", ["int4", "q4_0", "q4_1", "q4_k", "q6_k"])
def test_a_trained_weight_that_shrinks_gets_finer_scales(format):
    layer, _ = trained_layer(format, 32)
    values = exact(layer.weight.data.mul_(0.02))
    found, fresh = (relative_error(x.dequantize(), values) for x in (layer.weight, lowbit.quantize(values, format)))
    assert found == pytest.approx(fresh, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_an_average_that_goes_through_load_state_dict_follows_the_weight(format, dtype):
    layer, optimizer = trained_layer(format)
    average, shadow = copy.deepcopy(layer.to(dtype)).requires_grad_(False), exact(layer.weight)
    for step in range(2, 8):
        train(optimizer, 1, step)
        mixed = 0.99 * average.state_dict()["weight"] + 0.01 * layer.state_dict()["weight"]
        average.load_state_dict({"weight": mixed})
        shadow.lerp_(exact(layer.weight), 0.01)
    assert relative_error(exact(average.weight), shadow) < 1e-6
    assert (average.weight.format, average.weight.dtype, type(through_file(mixed))) == (format, dtype, torch.Tensor)
    assert_same(safetensors.torch.load(safetensors.torch.save({"weight": mixed}))["weight"], exact(average.weight))
    average.weight.data = mixed * 2
    assert_same(exact(average.weight), 2 * through_file(mixed))
    assert type(mixed.mean(1, keepdim=True)) is torch.Tensor
    (plain := nn.Linear(256, 16, False)).load_state_dict({"weight": mixed.half()}, assign=True)
    assert (type(plain.weight), through_file(mixed.half()).dtype) == (nn.Parameter, torch.half)


def test_a_weight_can_be_saved_from_a_module_that_was_never_converted():
    layer, assigned, loaded = trained_layer("nf4")[0], nn.Linear(256, 16, False), nn.Linear(256, 16, False)
    assigned.weight = layer.weight
    loaded.load_state_dict(through_file(layer.state_dict()), assign=True)
    for each in (assigned, loaded):
        assert_same(safetensors.torch.load(safetensors.torch.save(each.state_dict()))["weight"], exact(layer.weight))
