"""The codecs of GGUF's types, beside the `gguf` package's decoder."""

import pytest
import torch
from helpers import assert_same, relative_error, through_file
from torch import nn

gguf = pytest.importorskip("gguf")

from gguf_files import KINDS, random_blocks  # noqa: E402

import lowbit  # noqa: E402
from lowbit.kernels.backends import use_backend  # noqa: E402
from lowbit.pretrained.calibrated import add_calibrated  # noqa: E402
from lowbit.pretrained.gguf import blocks  # noqa: E402
from lowbit.tensor import access  # noqa: E402

SHAPE = 6, 512


def weight_of(kind):
    data = torch.from_numpy(random_blocks(kind, SHAPE))
    return access.weight_over(blocks.from_blocks(data, kind, SHAPE), SHAPE, torch.float32), data


def as_gguf_reads(weight, kind):
    data = blocks.to_blocks(access.stored_blocks(weight), kind).view(len(weight), -1)
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("kind", KINDS)
def test_the_values_are_the_packages_and_the_bytes_go_back(kind):
    weight, data = weight_of(kind)
    expected = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))
    assert weight.dequantize().equal(expected)
    assert blocks.to_blocks(access.stored_blocks(weight), kind).flatten().equal(data.flatten())
    assert weight.stored_bytes <= 1.04 * data.numel()
    assert through_file(weight).dequantize().equal(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_keeps_scales_that_fit_and_grows_the_others(kind):
    def stepped(backend):
        weight = nn.Parameter(weight_of(kind)[0])
        access.start_residual(weight)
        start, weight.grad = weight.detach() + 0, torch.zeros(SHAPE)
        weight.grad[1, 5], weight.grad[2] = -1.0, torch.randn(512, generator=torch.Generator().manual_seed(0))
        with use_backend(backend):
            lowbit.optim.SGD8bit([weight], lr=1.0).step()
        return weight, start - weight.grad

    (weight, expected), untouched = stepped(None), [0, 3, 4, 5]
    assert_same(weight.dequantize()[untouched], weight_of(kind)[0].dequantize()[untouched])
    assert relative_error(weight.detach()[1:3] + 0, expected[1:3]) < 0.004
    assert as_gguf_reads(weight, kind).equal(weight.dequantize())
    assert_same(through_file(weight), stepped("reference")[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:lowbit's master weights start")
def test_masters_follow_plain_adamw_while_scales_grow(kind):
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(lowbit.quantize(torch.randn(SHAPE, generator=generator), kind.lower()))
    optimizer = lowbit.optim.AdamW8bit([weight], lr=0, min_8bit_size=10**6, master_weight_bits=32)
    weight.grad = torch.zeros(SHAPE)
    optimizer.step()  # the master starts at random within each level
    plain, scales = nn.Parameter(access.exact_values(weight)), weight.scales.clone()
    stock = torch.optim.AdamW([plain], lr=0)
    plain.grad = torch.zeros(SHAPE)
    stock.step()
    drift = torch.randn(SHAPE, generator=generator)
    for step in range(40):
        weight.grad = plain.grad = drift + torch.randn(SHAPE, generator=generator)
        for each in (optimizer, stock):
            each.param_groups[0] |= {"lr": 0.1 if step % 4 else 1e-3, "weight_decay": 0}
            each.step()
        torch.testing.assert_close(access.exact_values(weight), plain.detach(), rtol=1e-5, atol=1e-5)
    assert not weight.scales.equal(scales)
    assert_same(as_gguf_reads(weight, kind), weight.dequantize())


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_keeps_the_updates_effect(kind):
    weight, inputs = weight_of(kind)[0], torch.randn(32, SHAPE[1])
    start = weight.dequantize()
    update = torch.randn(SHAPE) * start.std() * 0.1
    add_calibrated(weight, update, inputs.T @ inputs, seed=0)
    assert relative_error((weight.dequantize() - start) @ inputs.T, update @ inputs.T) < 0.3


@pytest.mark.parametrize("format", ["q4_1", "q3_k"])
def test_zeros_stay_zeros_and_a_nan_is_not_hidden(format):
    values = torch.randn(SHAPE)
    values[0] = 0
    weight = lowbit.quantize(values, format)
    assert not weight.dequantize()[0].any()
    assert relative_error(weight.dequantize(), values) < 0.2
    values[1, 0] = torch.nan
    access.load(weight, values)
    assert weight.dequantize().isnan().any(1).tolist() == [False, True, False, False, False, False]
    with pytest.raises(ValueError, match="needs a multiple of"):
        lowbit.quantize(values[2:, :48], format)
