"""However a weight is touched between steps, it makes the progress that a plain FP32 twin makes."""

import copy
import random

import pytest
import torch
from helpers import PUBLISHED_FORMATS, WEIGHT_FORMATS, assert_same, exact, relative_error, through_file
from torch import nn

import lowbit
from lowbit.formats.affine import GGUF_FORMATS

SHAPE, RATE = (64, 256), 2e-5  # a step is about a hundredth of the gap between two of FP8's levels
SIGN = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).sign()
MASK = torch.rand(SHAPE, generator=torch.Generator().manual_seed(1)) < 0.9
ALL_FORMATS = [*WEIGHT_FORMATS, *PUBLISHED_FORMATS, *GGUF_FORMATS]


class Run:
    def __init__(self, format, dtype=torch.float32, optimizer="lowbit", start=None):
        torch.manual_seed(0)
        self.layer = nn.Linear(*SHAPE[::-1], bias=False, dtype=dtype)
        if format:
            lowbit.quantize_(self.layer, format, preserve_init=optimizer == "masters")
        else:
            self.weight.data.copy_(start)
        if optimizer == "stock":
            self.optimizer = torch.optim.SGD([self.weight], lr=RATE)
        else:
            bits = 32 if optimizer == "masters" else None
            self.optimizer = lowbit.optim.SGD8bit([self.weight], lr=RATE, master_weight_bits=bits)

    @property
    def weight(self):
        return self.layer.weight

    def step(self, count=1):
        for _ in range(count):
            self.weight.grad = SIGN.to(self.weight.dtype)
            self.optimizer.step()


def clamp_data(run):
    run.weight.data = run.weight.data.clamp(-1, 1)


def by_hand(run):
    if run.weight.dtype == torch.float32:  # in BF16 the difference itself would be rounded away
        run.weight.copy_(run.weight - RATE * SIGN)
        run.weight.copy_(run.weight + -RATE * SIGN)
        run.weight.data = run.weight.data - RATE * SIGN
    else:
        run.weight.sub_(3 * RATE * SIGN)


def perturb(restore):
    def action(run):
        before = run.weight.clone()
        run.weight.add_(SIGN, alpha=50 * RATE)
        restore(run.weight, before)

    return action


def slow_weights(make, update):
    def action(run):
        slow = make(run.weight)
        run.step(4)
        update(run.weight, slow)

    return action


def go_back(take):
    def action(run):
        snapshot = take(run.layer.state_dict())
        run.step(5)
        run.layer.load_state_dict(snapshot)

    return action


def move(run):
    dtype = run.weight.dtype
    run.weight.grad = None
    run.layer.double().to(dtype)


def restore_from_vector(run):
    if run.weight.dtype == torch.float32:
        before = nn.utils.parameters_to_vector([run.weight])
        run.weight.add_(SIGN, alpha=50 * RATE)
        nn.utils.vector_to_parameters(before, [run.weight])


ACTIONS = {
    "copy_(decay)": lambda run: run.weight.copy_(run.weight * (1 - 1e-5)),
    "renorm": lambda run: setattr(run.weight, "data", run.weight.data.renorm(2, 0, 10)),
    "restore from a vector": restore_from_vector,
    "data = clamp": clamp_data,
    "copy_(clamp)": lambda run: run.weight.copy_(run.weight.clamp(-1, 1)),
    "clamp_": lambda run: run.weight.clamp_(-1, 1),
    "copy_(mask)": lambda run: run.weight.copy_(run.weight * MASK),
    "mul_(mask)": lambda run: run.weight.mul_(MASK),
    "by hand": by_hand,
    "restore by data": perturb(lambda weight, before: setattr(weight, "data", before)),
    "restore by copy_": perturb(torch.Tensor.copy_),
    "slow clone": slow_weights(lambda p: p.detach().clone(), lambda p, slow: p.copy_(slow.add_(p - slow, alpha=0.5))),
    "slow plain": slow_weights(exact, lambda p, slow: p.copy_(slow.add_(p - slow, alpha=0.5))),
    "slow blend": slow_weights(exact, lambda p, slow: p.mul_(0.5).add_(slow, alpha=0.5)),
    "deep copy": go_back(copy.deepcopy),
    "clones": go_back(lambda state: {name: value.cpu().clone() for name, value in state.items()}),
    "file": go_back(through_file),
    "move": move,
}


@torch.no_grad()
def compare(names, *arguments):
    """The progress over the twin's, and the distance from the twin over the distance that it moved."""
    run = Run(*arguments)
    run.step()
    start = exact(run.weight)
    twin = Run(None, start=start)
    for name in names:
        for each in (run, twin):
            each.step()
            ACTIONS[name](each)
    moved, expected = ((exact(each.weight) - start)[MASK] for each in (run, twin))
    assert (run.weight.format, run.weight.dtype) == arguments[:2]
    return float(moved @ expected / (expected @ expected)), relative_error(moved, expected)


@pytest.mark.parametrize("name", [name for name in ACTIONS if name != "file"])
@pytest.mark.parametrize(
    "arguments",
    [("nf4", torch.float32, "lowbit"), ("fp8", torch.bfloat16, "stock"), ("int12", torch.bfloat16, "masters")],
    ids=lambda arguments: arguments[0],
)
def test_each_action_after_every_step(name, arguments):
    progress, distance = compare([name] * 30, *arguments)
    assert 0.95 < progress < 1.05
    assert distance < 1


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", ["lowbit", "masters", "stock"])
def test_random_sequences_of_actions(format, dtype, optimizer):
    names = random.Random(f"{format} {dtype} {optimizer}").choices(list(ACTIONS), k=50)
    if (format, optimizer) == (
        "mxfp8",
        "masters",
    ):  # a file cuts a master to 12 bits, whose levels are several steps apart
        names = [name for name in names if name != "file"]
    progress, distance = compare(names, format, dtype, optimizer)
    assert 0.95 < progress < 1.05
    assert distance < 0.6


@pytest.mark.parametrize("format", WEIGHT_FORMATS + PUBLISHED_FORMATS)
@pytest.mark.parametrize("optimizer", ["lowbit", "masters"])
@pytest.mark.parametrize("mask", [MASK, torch.arange(64)[:, None] % 2 == 0, torch.tensor(False)])
@torch.no_grad()
def test_a_masked_weight_shows_exactly_zero(format, optimizer, mask):
    run = Run(format, optimizer=optimizer)
    for _ in range(3):
        run.step(20)
        run.weight.copy_(run.weight * mask)
        assert not (run.weight.dequantize() * ~mask).any()


@pytest.mark.parametrize("optimizer", ["lowbit", "masters", "stock"])
@pytest.mark.parametrize("steps", [0, 3])
def test_going_back_to_a_snapshot_repeats_the_run(optimizer, steps):
    run = Run("nf4", optimizer=optimizer)
    run.step(steps)
    snapshot, before = copy.deepcopy([run.layer.state_dict(), run.optimizer.state_dict()]), exact(run.weight)
    run.step(5)
    expected = exact(run.weight)
    run.layer.load_state_dict(snapshot[0])
    assert_same(exact(run.weight), before)
    run.optimizer.load_state_dict(snapshot[1])
    run.step(5)
    assert_same(exact(run.weight), expected)


@pytest.mark.parametrize("format", ["fp8", "nf4"])
def test_unrounded_values_survive_a_file_before_the_first_step(format):
    run, other = Run(format, optimizer="masters"), Run(format, optimizer="masters")
    nn.init.zeros_(other.weight)
    other.layer.load_state_dict(through_file(run.layer.state_dict()))
    run.step(), other.step()
    assert relative_error(exact(other.weight), exact(run.weight)) < 0.003


@pytest.mark.parametrize("optimizer", ["lowbit", "masters", "stock"])
@pytest.mark.parametrize("is_exact", [True, False])
def test_dequantizing_gives_the_exact_or_the_served_values(optimizer, is_exact):
    run = Run("nf4", optimizer=optimizer)
    run.step(3)
    known, served = lowbit.full_precision_state_dict(run.layer, run.optimizer)["weight"], run.weight.dequantize()
    assert not known.equal(served)
    lowbit.dequantize_(run.layer, **({} if is_exact else {"exact": False}))
    assert_same(run.weight.detach(), known if is_exact else served)


def with_grown_scales(format, optimizer):
    run = Run(format, optimizer=optimizer)
    for rate in (0.01, RATE):
        run.optimizer.param_groups[0]["lr"] = rate
        run.step(3)
    return run


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_checkpoint_with_masters_keeps_scales_that_have_grown(format, tmp_path):
    run, resumed, alone = with_grown_scales(format, "masters"), Run(format, optimizer="masters"), Run(format)
    lowbit.save_checkpoint(tmp_path, run.layer, run.optimizer)
    lowbit.load_checkpoint(tmp_path, resumed.layer, resumed.optimizer)
    lowbit.load_checkpoint(tmp_path, alone.layer)
    for other, steps in ((alone, 0), (resumed, 0), (resumed, 4)):
        run.step(steps), other.step(steps)
        assert_same(*([each.weight.dequantize(), exact(each.weight)] for each in (run, other)))


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("optimizer", [None, "lowbit", "masters"])
@pytest.mark.parametrize("size", [1e-3, 3])
@torch.no_grad()
def test_values_of_another_size_are_served_as_well_as_in_a_new_weight(format, optimizer, size):
    run = with_grown_scales(format, optimizer) if optimizer else Run(format)
    values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(2)) * size
    run.weight.copy_(values)
    errors = (relative_error(each.dequantize(), values) for each in (run.weight, lowbit.quantize(values, format)))
    assert next(errors) < 1.5 * next(errors)  # stochastic rounding of int12 has √2 times the error
    assert optimizer == "lowbit" or exact(run.weight).equal(values)
