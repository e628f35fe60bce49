"""Products with a large weight, and the chunked losses that make them."""

import pytest
import torch
from helpers import largest_tensor_made, relative_error
from torch import nn
from torch.nn import functional

import lowbit

SLAB_BYTES = 4 * 4 * 4096


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr("lowbit.kernels.chunks.CPU_CHUNK_SIZE", 4096)


PRODUCTS = {
    "mm": lambda bias, left, right: left @ right,
    "addmm": lambda bias, left, right: torch.addmm(bias, left, right, beta=0.5, alpha=2),
    "row bias": lambda bias, left, right: torch.addmm(bias[0], left, right),
    "unused bias": lambda bias, left, right: torch.addmm(bias * torch.nan, left, right, beta=0),
    "addmm_": lambda bias, left, right: bias.clone().addmm_(left, right, alpha=-1),
    "out": lambda bias, left, right: torch.mm(left, right, out=torch.empty_like(bias)),
    "resized out": lambda bias, left, right: torch.mm(left, right, out=bias.new_empty(0)),
    "addmm out": lambda bias, left, right: torch.addmm(bias, left, right, out=torch.empty_like(bias)),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("shape", [(1001, 130), (9000, 12)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_is_as_exact_as_the_product_with_the_decoded_weight(name, shape, transposed, dtype):
    weight = lowbit.quantize(torch.randn(shape).to(dtype), "int12")[3:]
    right = weight.t() if transposed else weight
    operands = torch.randn(3, right.shape[1]).to(dtype), torch.randn(3, len(right)).to(dtype), right
    with largest_tensor_made() as made:
        actual = PRODUCTS[name](*operands)
    assert actual.dtype == dtype
    stock, exact = (PRODUCTS[name](*((each + 0).to(own) for each in operands)) for own in (dtype, torch.float64))
    assert relative_error(actual, exact) < 2 * relative_error(stock, exact)  # a slab's sum is rounded once more
    assert name == "resized out" or made.nbytes < weight.numel() * 2


def pytorchs_loss(hidden, head, targets):
    if not hasattr(functional, "linear_cross_entropy"):
        pytest.skip("needs a newer PyTorch")
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=4)
    return functional.linear_cross_entropy(hidden, head, targets, options=options)


def trls_loss(hidden, head, targets):
    pytest.importorskip("trl", minversion="1.20")
    from trl.kernels import ChunkedLogProbFunction

    return -ChunkedLogProbFunction.apply(hidden, head, None, targets, 1.0, 512)[0].mean()


@pytest.mark.parametrize("loss_of", [pytorchs_loss, trls_loss])
def test_a_tied_quantized_head_gives_the_plain_loss_without_a_copy_for_each_chunk(loss_of, monkeypatch):
    table = nn.Parameter(lowbit.quantize(torch.randn(1001, 128) * 0.1, "int12"))
    plain, tokens, decoded = nn.Parameter(table.dequantize()), torch.randint(1001, (33,)), []
    dequantize = lowbit.QuantizedTensor.dequantize
    monkeypatch.setattr(
        lowbit.QuantizedTensor, "dequantize", lambda x, *args: decoded.append(x.numel()) or dequantize(x, *args)
    )
    actual = loss_of(functional.embedding(tokens[:-1], table), table, tokens[1:])
    expected = functional.cross_entropy(functional.embedding(tokens[:-1], plain) @ plain.t(), tokens[1:])
    actual.backward(), expected.backward()
    torch.testing.assert_close((actual, table.grad), (expected, plain.grad))
    assert sum(4 * count > SLAB_BYTES for count in decoded) <= 1 <= len(decoded)
