"""Quantized tensors against plain ones, over PyTorch's own database of operators and their sample inputs."""

import itertools
import warnings

import pytest
import torch
from helpers import FORMATS, assert_same, values
from torch.utils._pytree import tree_leaves

import lowbit
from lowbit import QuantizedState, QuantizedTensor

SAMPLES = 2
SHARES = 4
# Their results are not a function of their inputs' values.
UNCOMPARABLE = ("empty", "new_empty", "resize", "as_strided", "jiterator")
REFUSED = "it raises where a plain tensor does not"
# The operators that may do so: complex views, changes of shape in place, and what would blow up rounded values.
REFUSALS = {"view_as_complex", "squeeze", "unsqueeze", "t", "transpose", "nn.functional.dropout3d", "erfinv"}

pytestmark = pytest.mark.xdist_group("operators")  # the database takes a while to import


def database():
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db


def is_candidate(tensor):
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.is_contiguous()
    return is_dense and tensor.dtype == torch.float32 and bool(tensor.isfinite().all())


def quantized(tensor, number):
    return lowbit.quantize(tensor, "int8") if number % 2 else QuantizedState.from_tensor(tensor, "8bit")


def outcome(function, *args, **kwargs):
    """The result, or None if the call raises."""
    torch.manual_seed(0)
    try:
        return [function(*args, **kwargs)]
    except Exception:
        return None


def holds(tensor, expected):
    """Within two levels of the block, and not finite in the same places."""
    expected = values(expected)
    scale = expected.nan_to_num(0, 0, 0).abs().max() if expected.numel() else 0
    actual = values(tensor)
    if actual.shape != expected.shape or not actual.isfinite().equal(expected.isfinite()):
        return False
    return bool(((actual - expected).nan_to_num(0, 0, 0).abs() <= scale * 4 / 127 + 1e-30).all())


def faults_in(op, sample, number):
    first, rest, options = sample.input, sample.args, sample.kwargs

    def pair():
        ours = quantized(first, number)
        return ours, ours.dequantize()

    ours, plain = pair()
    expected, actual = (outcome(op.op, tensor, *rest, **options) for tensor in (plain, ours))
    if expected is None:
        return
    if actual is None:
        yield REFUSED
        return
    if not holds(ours, plain):
        yield "a hidden write"
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected)):
        if is_candidate(wanted) and not holds(found, wanted):
            yield "its result"
        is_alias = isinstance(wanted, torch.Tensor) and wanted.layout == torch.strided and wanted.numel()
        is_alias = is_alias and wanted.untyped_storage().data_ptr() == plain.untyped_storage().data_ptr()
        if is_alias and outcome(wanted.fill_, 3) and outcome(found.fill_, 3) and not holds(ours, plain):
            yield "a write through its result"

    ours, plain = pair()
    written = [outcome(op.inplace_variant, tensor, *rest, **options) for tensor in (plain, ours)]
    if all(written) and not holds(ours, plain):
        yield "its in-place form"
    if written[0] and not written[1]:
        yield REFUSED

    crashes = op.name == "nanmean" and torch.__version__ < "2.4"  # it writes to `out` without asking any subclass
    if op.supports_out and not crashes and is_candidate(expected[0]):
        plain = torch.ones(expected[0].shape)
        ours = quantized(plain, number)
        written = [outcome(op.op, first.clone(), *rest, **options, out=tensor) for tensor in (plain, ours)]
        if all(written) and not holds(ours, plain):
            yield "out="
    yield None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", range(SHARES))
def test_every_read_agrees_and_every_write_reaches_the_codes_or_raises(share):
    faults, checked, refused = set(), set(), set()
    for op in database()[share::SHARES]:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(UNCOMPARABLE):
            continue
        torch.manual_seed(0)
        samples = (sample for sample in op.sample_inputs("cpu", torch.float32) if is_candidate(sample.input))
        for number, sample in enumerate(
            itertools.islice((each for each in samples if each.input.numel() > 1), SAMPLES)
        ):
            for fault in faults_in(op, sample, number):
                if fault is REFUSED:
                    refused.add(op.name)
                else:
                    faults.add(f"{op.name}: {fault}") if fault else checked.add(op.name)
    assert sorted(refused - REFUSALS) == [] or torch.__version__ < "2.13"  # older releases decompose differently
    assert sorted(faults) == []
    assert len(checked) > 400 / SHARES


@pytest.mark.parametrize("format", [*FORMATS, "int8"])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: setattr(x, "data", torch.zeros_like(x)),
        lambda x: setattr(x, "data", torch.zeros(x.shape)),
        lambda x: setattr(x, "data", lowbit.quantize(torch.zeros(x.shape), "nf4")),
        lambda x: setattr(x, "data", QuantizedState.from_tensor(torch.zeros(x.shape), "4bit")),
        lambda x: setattr(x, "real", torch.zeros(x.shape)),
        lambda x: x.set_(torch.zeros(x.shape)),
        lambda x: x.numpy().fill(0),
        lambda x: x.apply_(lambda _: 0),
        lambda x: x.untyped_storage().fill_(0),
        lambda x: x.untyped_storage().copy_(torch.zeros(x.shape).untyped_storage()),
        lambda x: x.storage().fill_(0),
        lambda x: torch.from_dlpack(x).zero_(),
        lambda x: torch.empty(0).set_(x).zero_(),
        lambda x: [part.zero_() for part in x.unsafe_chunk(2)],
        lambda x: torch.nn.functional.batch_norm(
            torch.zeros(2, 8 * 130), x.view(-1), torch.ones(8 * 130), training=True, momentum=1
        ),
    ],
)
def test_the_ways_around_the_operators(format, write):
    start = torch.rand(8, 130) + 1
    tensor = lowbit.quantize(start, format) if format == "int8" else QuantizedState.from_tensor(start, format)
    before = values(tensor)
    assert_same(values(tensor), before) if outcome(write, tensor) is None else assert_same(values(tensor), 0 * before)
    assert isinstance(tensor, QuantizedTensor)
