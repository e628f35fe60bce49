"""`linear_cross_entropy`, against the plain head and loss in FP64."""

import pytest
import torch
from helpers import largest_tensor_made, relative_error, values
from torch import nn
from torch.nn import functional

import lowbit


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr("lowbit.kernels.chunks.CPU_CHUNK_SIZE", 4096)


def operands(dtype=torch.float32, format=None):
    weight, targets = (torch.randn(1100, 130) * 0.2).to(dtype), torch.randint(1100, (3, 50))
    targets[0, :5] = torch.tensor([-100, 0, 255, 256, 1099])
    tensors = torch.randn(3, 50, 130).to(dtype), lowbit.quantize(weight, format) if format else weight
    return [*map(nn.Parameter, tensors), targets, nn.Parameter(torch.randn(1100).to(dtype))]


def stock(hidden, weight, targets, bias=None, **options):
    logits = functional.linear(hidden, weight, bias)
    return functional.cross_entropy(
        logits.movedim(-1, 1).to(torch.promote_types(logits.dtype, torch.float32)), targets, **options
    )


def results(loss_of, hidden, weight, targets, bias, **options):
    loss = loss_of(hidden, weight, targets, bias, **options)
    upstream = torch.linspace(1, 2, loss.numel()).view(loss.shape).to(loss)
    return [loss, *torch.autograd.grad(loss, [hidden, weight, bias], upstream)]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("format", [None, "int12"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
def test_it_is_as_exact_as_the_plain_loss(reduction, format, precision):
    given = operands(torch.bfloat16 if precision == "bf16" else torch.float32, format)
    wide = [values(each).requires_grad_() if each.is_floating_point() else each for each in given]
    with torch.autocast("cpu", enabled=precision == "autocast"):
        ours, plain = (results(each, *given, reduction=reduction) for each in (lowbit.linear_cross_entropy, stock))
    for actual, usual, exact in zip(ours, plain, results(stock, *wide, reduction=reduction), strict=True):
        assert (actual.dtype, actual.shape) == (usual.dtype, usual.shape)
        floor = torch.finfo(torch.float32).eps if precision == "fp32" else 2**-10  # one number's error may be lucky
        assert relative_error(actual, exact) < 2 * max(relative_error(usual, exact), floor)


def test_a_frozen_head_needs_no_tensor_of_its_size_or_of_the_logits():
    hidden, weight, targets, _ = operands(format="nf4")
    with largest_tensor_made() as made:
        lowbit.linear_cross_entropy(
            hidden, weight.requires_grad_(False), targets.clamp(min=0), ignore_index=0
        ).backward()
    assert made.nbytes <= 4 * targets.numel() * 256
    expected = torch.autograd.grad(stock(hidden, weight, targets.clamp(min=0), ignore_index=0), hidden)
    torch.testing.assert_close(hidden.grad, expected[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "max"}, ValueError, "Unknown reduction"),
        ({"targets": torch.zeros(150).long()}, ValueError, "Expected the shapes"),
        ({"bias": torch.zeros(3)}, ValueError, "Expected the shapes"),
        ({"targets": torch.zeros(3, 50)}, TypeError, "not probabilities"),
        ({"targets": torch.full((3, 50), 1100)}, IndexError, "outside the head's 1100 classes"),
        ({"ignore_index": -1}, IndexError, "outside"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        lowbit.linear_cross_entropy(**dict(zip(["hidden", "weight", "targets", "bias"], operands())) | change)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("classes", [200, 256, 70_000])
@pytest.mark.parametrize("ignore_index", [-100, 3, 65_539])
def test_targets_of_every_integer_dtype(dtype, classes, ignore_index):
    targets = torch.tensor([156, 127, 3, 0]).clamp(max=torch.iinfo(dtype).max).to(dtype)
    hidden, weight = torch.randn(4, 8), torch.randn(classes, 8)
    expected = nn.functional.cross_entropy(hidden @ weight.t(), targets.long(), ignore_index=ignore_index)
    torch.testing.assert_close(
        lowbit.linear_cross_entropy(hidden, weight, targets, ignore_index=ignore_index), expected
    )


def test_it_sees_the_served_value_of_a_trained_head():
    head, hidden = lowbit.quantize_(torch.nn.Linear(128, 64, bias=False), "nf4"), torch.randn(8, 128)
    head(hidden).sum().backward()
    torch.optim.SGD(head.parameters()).step()
    targets = torch.arange(8)
    expected = torch.nn.functional.cross_entropy(head(hidden), targets)
    torch.testing.assert_close(lowbit.linear_cross_entropy(hidden, head.weight, targets), expected)


def test_on_a_gpu_it_makes_few_launches_and_moves_few_bytes(monkeypatch):
    from benchmarks.gpu.loss_traffic import loss_traffic

    monkeypatch.undo()
    launches, bytes_per_logit = loss_traffic()
    assert launches <= 400
    assert bytes_per_logit <= 20
