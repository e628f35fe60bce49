import contextlib
import copy
import math
import pickle
import weakref

import pytest
import torch
from helpers import ROUNDING_ERROR, WEIGHT_FORMATS, assert_same, flat, relative_error, through_file, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit import QuantizedWeight, dequantize_, quantize_

every_format = pytest.mark.parametrize("format", WEIGHT_FORMATS)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 132), nn.Linear(132, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.convolution, self.attention = nn.Conv1d(132, 33, 3, padding=1), nn.MultiheadAttention(33, 3)
        self.odd, self.frozen = nn.Linear(33, 15), nn.Linear(15, 132).requires_grad_(False)

    def forward(self, tokens):
        x = self.convolution(self.embedding(tokens).t()).t()
        return self.head(self.frozen(self.odd(self.attention(x, x, x)[0]).relu()))


TOKENS = torch.arange(7) * 3 % 10


def everything(module, name):
    return True


def quantized_names(model):
    return [name for name, param in model.named_parameters() if isinstance(param, QuantizedWeight)]


def outputs_and_gradients(model, call=lambda model, tokens: model(tokens), tokens=TOKENS):
    model.zero_grad()
    output = call(model, tokens)
    output.float().square().mean().backward()
    return [output.detach(), *(param.grad for param in model.parameters() if param.requires_grad)]


def assert_close(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        assert (type(one), one.dtype) == (torch.Tensor, other.dtype)
        assert (one - other).double().norm() <= tolerance * other.double().norm()


@every_format
def test_the_model_keeps_its_classes_keys_ties_and_flags(format):
    model = Model()
    before, params = copy.deepcopy(model), list(model.parameters())
    assert quantize_(model, format) is model
    assert quantized_names(model) == [
        *("convolution.weight", "attention.in_proj_weight", "attention.out_proj.weight", "odd.weight", "frozen.weight")
    ]
    assert [type(module) for module in model.modules()] == [type(module) for module in before.modules()]
    assert list(model.state_dict()) == list(before.state_dict())
    assert all(new is old for new, old in zip(model.parameters(), params, strict=True))
    assert [param.requires_grad for param in params] == [param.requires_grad for param in before.parameters()]
    assert relative_error(flat(params), flat(before.parameters())) < ROUNDING_ERROR[format]

    rounded = lowbit.dequantize_state_dict(model.state_dict())
    assert_same(dequantize_(model).state_dict(), rounded)
    assert {type(param) for param in params} == {nn.Parameter}
    assert model.head.weight is model.embedding.weight
    assert b"lowbit" not in pickle.dumps(model.odd)


@pytest.mark.parametrize("chosen", [{"embedding"}, {"head"}, {"embedding", "head"}])
def test_a_tie_survives_with_summed_gradients_and_one_state(chosen):
    model = quantize_(Model(), "fp8", lambda module, name: name in chosen)
    assert model.head.weight is model.embedding.weight
    assert quantized_names(model) == ["embedding.weight"]
    untied = dequantize_(copy.deepcopy(model))
    untied.head.weight = nn.Parameter(untied.head.weight.detach().clone())
    outputs_and_gradients(model), outputs_and_gradients(untied)
    assert_close([model.head.weight.grad], [untied.head.weight.grad + untied.embedding.weight.grad], 1e-6)
    optimizer = lowbit.optim.AdamW8bit(model.parameters())
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values() if state["exp_avg"].shape == (50, 132)] == [1]


def test_hugging_face_conv1d_is_taken_by_default():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(15, 33)
    assert quantized_names(quantize_(layer, "fp8")) == ["weight"]


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [TOKENS, TOKENS[:1]])
def test_forward_and_backward_are_those_of_the_rounded_weights(format, dtype, tokens):
    model = quantize_(Model().to(dtype), format, everything)
    expected = outputs_and_gradients(dequantize_(copy.deepcopy(model)), tokens=tokens)
    assert_close(outputs_and_gradients(model, tokens=tokens), expected, 1e-6)  # a bias may be added in another order


def under_autocast(model, tokens):
    with torch.autocast("cpu", torch.bfloat16):
        return model(tokens)


@every_format
@pytest.mark.parametrize(
    "call",
    [under_autocast, lambda model, tokens: checkpoint(model, tokens, use_reentrant=False)],
    ids=["autocast", "checkpoint"],
)
def test_other_ways_to_run(format, call):
    model = quantize_(Model(), format, everything)
    assert_same(outputs_and_gradients(model, call), outputs_and_gradients(dequantize_(copy.deepcopy(model)), call))


@every_format
def test_inference_mode(format):
    model = quantize_(Model(), format, everything).eval()
    expected = dequantize_(copy.deepcopy(model))(TOKENS)
    with torch.inference_mode():
        assert_close([model(TOKENS), quantize_(Model(), format)(TOKENS) * 0 + expected], [expected] * 2, 1e-6)
    assert outputs_and_gradients(model)[1].any()


def saved_for_backward(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        call(torch.randn(2, 300, requires_grad=True)).sum().backward()
    return [tensor for tensor in saved if tensor.is_floating_point() and tensor.numel() >= 300 * 200]


@every_format
def test_autograd_keeps_no_decoded_weight(format):
    layer = quantize_(nn.Linear(300, 200), format)
    for call in (layer, lambda x: under_autocast(layer, x)):
        assert {type(tensor) for tensor in saved_for_backward(call)} <= {QuantizedWeight}


needs_compiler = pytest.mark.skipif(torch.__version__ < "2.7", reason="compiling weight subclasses needs PyTorch 2.7")


@needs_compiler
@pytest.mark.parametrize(
    ("format", "backend"), [*((format, "aot_eager") for format in [*WEIGHT_FORMATS, "nvfp4"]), ("nf4", "inductor")]
)
def test_compile_follows_the_live_weights(format, backend):
    torch.compiler.reset()
    model = quantize_(Model(), format, everything)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(2):
            assert_close(outputs_and_gradients(compiled), outputs_and_gradients(model), 1e-5)
            optimizer.step()


@needs_compiler
def test_compiled_graphs_keep_no_decoded_weight():
    torch.compiler.reset()
    assert not saved_for_backward(
        torch.compile(quantize_(nn.Linear(300, 200), "fp8"), fullgraph=True, backend="aot_eager")
    )


@needs_compiler
@every_format
def test_export(format):
    model = quantize_(Model(), format, everything).eval()
    trainable = torch.export.export(model, (TOKENS,))
    lowered = torch.export.export(model.requires_grad_(False), (TOKENS,)).run_decompositions()
    assert_close([program.module()(TOKENS + 1) for program in (trainable, lowered)], [model(TOKENS + 1)] * 2, 1e-5)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, lowbit.optim.AdamW8bit])
def test_an_earlier_optimizer_hooks_and_gradients_carry_over(optimizer_class):
    layer, calls = nn.Linear(300, 200), []
    optimizer = train(optimizer_class(layer.parameters(), lr=0.1), 1)
    layer.weight.register_hook(lambda grad: calls.append("gradient"))
    layer.weight.register_post_accumulate_grad_hook(lambda param: calls.append("accumulated"))
    grad = layer.weight.grad
    before = quantize_(layer, "int8").weight.dequantize()
    assert layer.weight.grad is grad
    layer(torch.ones(300)).sum().backward()
    optimizer.step()
    assert calls == ["gradient", "accumulated"]
    assert (layer.weight - before).mean() < -0.05


@every_format
def test_a_meta_model_is_materialised_and_then_initialised_or_loaded(format):
    def build():
        with torch.device("meta"):
            return quantize_(nn.Linear(300, 20), format)

    torch.manual_seed(1)
    plain = nn.Linear(300, 20)
    expected = quantize_(copy.deepcopy(plain), format).state_dict()
    initialised, loaded, assigned = build().to_empty(device="cpu"), build().to_empty(device="cpu"), build()
    torch.manual_seed(1)
    initialised.reset_parameters()
    loaded.load_state_dict(plain.state_dict())
    assigned.load_state_dict(plain.state_dict(), assign=True)
    assert_same([model.state_dict() for model in (initialised, loaded, assigned)], [expected] * 3)


@pytest.mark.parametrize("source_format", [*WEIGHT_FORMATS, None])
@pytest.mark.parametrize("target_format", [*WEIGHT_FORMATS, None])
@pytest.mark.parametrize(("dtype", "assign"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)])
def test_state_dicts_load_in_every_direction(source_format, target_format, dtype, assign):
    source, target = Model(), Model().to(dtype)
    for model, format in ((source, source_format), (target, target_format)):
        if format:
            quantize_(model, format, everything)
    target.load_state_dict(through_file(source.state_dict()), strict=True, assign=assign)
    expected = dequantize_(copy.deepcopy(source))
    if target_format:
        assert_same(
            target.odd.weight.dequantize(torch.float32), quantize_(expected, target_format).odd.weight.dequantize()
        )
        assert target.head.weight is target.embedding.weight
    else:
        assert_same(target.odd.weight + 0, expected.odd.weight.to(dtype))
    assert target.odd.weight.dtype == dtype
    assert not target.frozen.weight.requires_grad


@every_format
def test_moves_and_casts_carry_the_payload(format, second_device):
    layer = quantize_(nn.Linear(300, 20, bias=False), format)
    weight, before = layer.weight, copy.deepcopy(layer.weight)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        assert layer.to(dtype)(torch.ones(300, dtype=dtype)).dtype == dtype
    assert layer.weight is weight
    assert layer.to(second_device).weight.codes.device == layer.weight.device == second_device
    assert_same(layer.cpu().weight, before)


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (lambda model: None, {"format": "fp6"}, "Unknown format 'fp6'. Choose one of 'fp8', 'int8', 'nf4', 'fp4'"),
        (lambda model: None, {"block_size": 48}, "power of two"),
        (lambda model: None, {"filter_fn": lambda module, name: name == "typo"}, "No weight was chosen"),
        (lambda model: model.frozen.weight.data[2, 3].fill_(math.nan), {}, "'frozen.weight' holds NaN or infinity"),
        (lambda model: model.frozen.double(), {}, "'frozen.weight' is torch.strided torch.float64"),
        (lambda model: model.add_module("lazy", nn.LazyLinear(3)), {}, "'lazy.weight' is a UninitializedParameter"),
        (lambda model: model.odd.weight.t(), {}, "'odd.weight' is in use"),
        (lambda model: weakref.ref(model.odd.weight), {}, "'odd.weight' is in use"),
        (lambda model: model.register_parameter("twin", nn.Parameter(model.odd.weight.data)), {}, "would untie"),
    ],
)
def test_problems_are_reported_and_leave_the_model_untouched(prepare, options, message):
    model = Model()
    held = prepare(model)  # noqa: F841
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        quantize_(model, **{"format": "fp8"} | options)
    assert not quantized_names(model)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_convert_train_and_convert_back(cls):
    def call(layer, inputs):
        output = layer(inputs)
        return output[0] if isinstance(output, tuple) else output

    layer, inputs = cls(40, 48), torch.randn(5, 40)
    call(layer, inputs)
    quantize_(layer, "int8", everything)
    assert len(quantized_names(layer)) == 2
    for _ in range(2):
        expected = outputs_and_gradients(dequantize_(copy.deepcopy(layer), exact=False), call, inputs)
        assert_close(outputs_and_gradients(layer, call, inputs), expected, 1e-5)
        lowbit.optim.AdamW8bit(layer.parameters(), lr=0.1).step()


def properties(param):
    flags = param.requires_grad, param.is_inference(), param.is_shared(), isinstance(param, nn.Parameter)
    return param.shape, param.dtype, *flags, getattr(param, "grad_dtype", None), getattr(param, "tag", None)


def with_fp32_gradients(layer):
    if not hasattr(layer.weight, "grad_dtype"):
        pytest.skip("grad_dtype needs PyTorch 2.10")
    layer.bfloat16().weight.grad_dtype = torch.float32
    layer.weight.grad = torch.ones(layer.weight.shape)


def for_inference(layer):
    with torch.inference_mode():
        layer.weight = nn.Parameter(layer.weight + 0)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda layer: layer.requires_grad_(False),
        lambda layer: layer.share_memory(),
        lambda layer: layer.to(memory_format=torch.channels_last),
        lambda layer: setattr(layer.weight, "tag", "no decay"),
        with_fp32_gradients,
        for_inference,
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_parameter_keeps_its_properties_there_and_back(prepare, mode):
    layer = nn.Conv2d(8, 16, 3)
    prepare(layer)
    weight, inputs = layer.weight, torch.randn(2, 8, 5, 5, dtype=layer.weight.dtype)
    with torch.no_grad():
        before, attributes, grad = properties(weight), dict(vars(weight)), weight.grad
        strides = weight.stride(), layer(inputs).stride()
        with mode():
            quantize_(layer, "int8", everything)
        assert (properties(weight), layer(inputs).stride()) == (before, strides[1])
        with mode():
            dequantize_(layer)
    assert (properties(weight), vars(weight), weight.stride()) == (before, attributes, strides[0])
    assert weight.grad is grad


@pytest.mark.skipif(torch.__version__ < "2.4", reason="fused optimizers run on CPUs from PyTorch 2.4")
def test_a_stock_fused_optimizer_follows_a_channels_last_weight_into_its_codes():
    def run(format):
        torch.manual_seed(0)
        layer = nn.Conv2d(8, 16, 3, bias=False).to(memory_format=torch.channels_last)
        start, optimizer = flat([layer.weight]), torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()
        if format:
            quantize_(layer, format, everything)
        optimizer.step()
        return flat([layer.weight]) - start

    assert relative_error(run("int8"), run(None)) < 0.02


def test_device_moves_the_model_one_weight_at_a_time(stepping_device):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 128))
        model[2].weight = model[0].weight
        return model

    model = make()
    weight = model[0].weight
    lowbit.quantize_(model, "int8", device=stepping_device)
    assert model[0].weight is model[2].weight is weight
    assert {each.device for each in model.state_dict().values()} == {stepping_device}
    assert_same(model.state_dict(), lowbit.quantize_(make(), "int8").state_dict())

    used = make()
    used[0](torch.ones(128)).sum().backward()
    with pytest.raises(ValueError, match="call zero_grad"):
        lowbit.quantize_(used, "int8", device=stepping_device)
    assert type(used[0].weight) is nn.Parameter


@pytest.mark.parametrize(
    ("name", "format"),
    [("Int8WeightOnlyConfig", "int8"), ("Int4WeightOnlyConfig", "int4"), ("Float8WeightOnlyConfig", "fp8")],
)
def test_a_torchao_config_is_answered_with_the_format_to_use(name, format):
    config = getattr(pytest.importorskip("torchao.quantization"), name)()
    with pytest.raises(TypeError, match=f"{name} is torchao's config.*'{format}'"):
        lowbit.quantize_(nn.Linear(8, 8), config)
