"""Whole recipes on the GPU, or on the CPU where there is none. A kernel that fails its first-use check fails these."""

import copy

import pytest
import torch
from helpers import WEIGHT_FORMATS, assert_same, make_params, params_of, relative_error, train
from torch import nn

import lowbit
from lowbit.kernels.backends import backend_for, use_backend
from lowbit.optim import AdamW4bit, AdamW8bit, AdamWFp8, Lion8bit

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [(16, 512), (32, 256), (17, 301)]  # the last needs a kernel of its own, so only two recipes compile it
RECIPES = {  # the class, the dtype, the weights' format, the masters' bits
    "8-bit": (AdamW8bit, torch.bfloat16, None, None),
    "FP8": (AdamWFp8, torch.float32, None, None),
    "masters": (AdamW8bit, torch.bfloat16, None, 32),
    "int12": (AdamW4bit, torch.bfloat16, "int12", None),
    "Lion": (Lion8bit, torch.float16, None, None),
}


def start(recipe, device=DEVICE, **options):
    cls, dtype, format, bits = RECIPES[recipe]
    model = nn.ParameterList(make_params(SHAPES[: 3 if recipe in ("8-bit", "int12") else 2], dtype, device))
    if format:
        lowbit.quantize_(model, format, lambda *_: True)
    return model, cls(model.parameters(), master_weight_bits=bits, **options)


def snapshot(optimizer):
    return [param.detach() for param in params_of(optimizer)], optimizer.state_dict()["state"]


def test_the_device_has_fused_kernels():
    assert backend_for(DEVICE).is_fused


@pytest.mark.parametrize("recipe", RECIPES)
def test_steps_give_the_references_bits(recipe):
    def run(device):
        optimizer = train(start(recipe, device)[1], 2)
        grad = params_of(optimizer)[0].grad
        grad[0], grad[1, 3], grad[2, 5], grad[3] = 0, torch.inf, torch.nan, 2.0**-70
        optimizer.step()
        return snapshot(train(optimizer, 2, 3))

    with use_backend("reference"):
        expected = run("cpu")
    assert_same(run(DEVICE), expected)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_weights_encode_and_decode_to_the_references_bits(format):
    values = torch.randn(16, 512).bfloat16()
    with use_backend("reference"):
        expected = [weight := lowbit.quantize(values, format), weight.dequantize()]
    assert_same([weight := lowbit.quantize(values.to(DEVICE), format), weight.dequantize()], expected)


@pytest.mark.parametrize("target", {DEVICE.type, "cpu"})
@pytest.mark.parametrize("recipe", ["masters", "int12"])
def test_a_resume_is_exact_on_either_device(recipe, target, tmp_path):
    saved, resumed = start(recipe), start(recipe, target)
    train(saved[1], 2)
    lowbit.save_checkpoint(tmp_path / "run", *saved)
    lowbit.load_checkpoint(tmp_path / "run", *resumed)
    assert_same(snapshot(train(resumed[1], 3, 2)), snapshot(train(saved[1], 3, 2)))


@pytest.mark.filterwarnings("ignore:.*offload")
@pytest.mark.parametrize("recipe", ["masters", "int12"])
def test_offloading_changes_no_bit(recipe):
    offloaded = train(start(recipe, offload=True)[1], 3)
    assert all(state["exp_avg"].is_cpu for state in offloaded.state.values())
    assert_same(snapshot(offloaded), snapshot(train(start(recipe)[1], 3)))


def test_quantized_gradients_accumulate_and_clip_as_plain_ones_do():
    plain = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).to(DEVICE)
    quantized, inputs = copy.deepcopy(plain), torch.randn(3, 8, 256, device=DEVICE)
    lowbit.quantize_gradients_(quantized, "8bit")
    for model in (plain, quantized):
        for batch in inputs:
            model(batch).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert relative_error(quantized[0].weight.grad, plain[0].weight.grad) < 0.025
    on_cpu = nn.Parameter(quantized[0].weight.detach().to("cpu", copy=True))
    on_cpu.grad = quantized[0].weight.grad.dequantize().cpu()
    for param in (quantized[0].weight, on_cpu):
        AdamW8bit([param]).step()
    assert_same(quantized[0].weight, on_cpu)


@pytest.mark.filterwarnings("ignore:lowbit has no fast [^(]*It emulates")  # a fault has its cause in brackets
@pytest.mark.parametrize(("matmul", "limit"), [("int8", 0.015), ("fp8", 0.04)])
@pytest.mark.parametrize("tokens", [13, 256])
@pytest.mark.filterwarnings("ignore:lowbit has no fast fp8 product on cpu.*Could not run")  # as on PyTorch 2.3
def test_products_in_8_bits_are_near_the_exact_ones(matmul, limit, tokens):
    layer = lowbit.quantize_(nn.Linear(384, 200, bias=False, device=DEVICE), "int12", matmul=matmul)
    inputs = torch.randn(tokens, 384, device=DEVICE, requires_grad=True)
    upstream, weight = torch.randn(tokens, 200, device=DEVICE), layer.weight.dequantize().double()
    output = layer(inputs)
    output.backward(upstream)
    assert relative_error(output, inputs.double() @ weight.t()) < limit
    assert relative_error(inputs.grad, upstream.double() @ weight) < limit
