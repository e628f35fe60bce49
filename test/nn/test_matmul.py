"""Linear layers whose products run on 8-bit operands."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from helpers import WEIGHT_FORMATS, assert_same, largest_tensor_made, relative_error, through_file, values
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit import compat
from lowbit.kernels.backends import use_backend
from lowbit.kernels.library import eight_bit_product, eight_bit_speed
from lowbit.kernels.library.row_rounding import CODE_DTYPES, round_rows
from lowbit.tensor import access

pytestmark = pytest.mark.filterwarnings("ignore:lowbit has no fast")
each_matmul = pytest.mark.parametrize("matmul", ["int8", "fp8"])
needs_products = pytest.mark.skipif(torch.__version__ < "2.6", reason="a CPU has these products from PyTorch 2.6")
LIMIT = {"int8": 0.015, "fp8": 0.04}


@pytest.fixture(autouse=True)
def _choose_anew():
    eight_bit_product._product_for.cache_clear()
    yield
    eight_bit_product._product_for.cache_clear()


def layers(matmul, format="int12", sizes=(300, 200), kind=nn.Linear):
    """A layer with 8-bit products, and one in FP64 with the same weights."""
    layer = lowbit.quantize_(kind(*sizes), format, matmul=matmul)
    return layer, lowbit.dequantize_(copy.deepcopy(layer)).double()


def results(layer, inputs, call=None):
    inputs = inputs.detach().requires_grad_()
    output = (call or layer)(inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return [output, *torch.autograd.grad(output, [inputs, *layer.parameters()], upstream)]


def conv1d(inputs, outputs):
    return pytest.importorskip("transformers").Conv1D(outputs, inputs)


@each_matmul
@pytest.mark.parametrize(("format", "kind"), [*((format, nn.Linear) for format in WEIGHT_FORMATS), ("int8", conv1d)])
def test_three_products_are_rounded_and_the_gradient_of_the_bias_is_not(matmul, format, kind):
    (layer, exact), inputs = layers(matmul, format, kind=kind), torch.randn(4, 19, 300)
    errors = list(map(relative_error, results(layer, inputs), results(exact, inputs.double())))
    assert all(LIMIT[matmul] / 4 < error < LIMIT[matmul] for error in errors[:3])
    assert errors[3] < 1e-6


@each_matmul
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16, "int12", "nf4"])
def test_rows_are_rounded_to_nearest_on_every_back_end(matmul, source):
    matrix = torch.randn(5, 4500) * torch.tensor([1, 0, 1e-3, 50, 1])[:, None]
    matrix = lowbit.quantize(matrix, source) if isinstance(source, str) else matrix.to(source)
    codes, scales = round_rows(access.operand_of(matrix), matmul)
    exact = values(matrix).float()
    torch.testing.assert_close(scales, exact.abs().amax(1) / {"int8": 127, "fp8": 448}[matmul], rtol=1e-6, atol=0)
    scaled = (exact * (1 / scales[:, None])).nan_to_num()
    assert_same(codes.float(), scaled.round() if matmul == "int8" else scaled.to(codes.dtype).float())
    with use_backend("reference"):
        assert_same(round_rows(access.operand_of(matrix), matmul).codes.float(), codes.float())


@needs_products
@each_matmul
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 130, 7), (33, 17, 250), (64, 128, 32), (0, 128, 32)])
def test_pytorchs_products_take_any_shape_and_give_what_fp32_does(matmul, sizes, monkeypatch):
    (layer, _), inputs = layers(matmul, sizes=sizes[1:]), torch.randn(sizes[1], sizes[0]).t()
    found = []
    for product in (eight_bit_product.in_8_bits, eight_bit_product.in_fp32):
        monkeypatch.setattr(eight_bit_product, "_product_for", lambda *_, product=product: product)
        found.append(results(layer, inputs))
    monkeypatch.undo()
    torch.testing.assert_close(*found)


@needs_products
def test_a_long_sum_does_not_overflow():
    ones = round_rows(torch.ones(1, 140_000), "int8")
    assert eight_bit_product.in_8_bits(ones, ones, torch.float32).item() == pytest.approx(140_000)


@needs_products
@each_matmul
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 130, 7), (64, 128, 32)])
def test_the_calls_are_what_cuda_takes(matmul, sizes, monkeypatch):
    """PyTorch's meta function holds a meta tensor to CUDA's rules for FP8. For int8 they are in its CUDA source."""
    calls, int8_product, fp8_product = [], compat.INT8_PRODUCT, compat.fp8_product

    def checked(left, right, *rest):
        assert len(left) > 16
        assert left.shape[1] % 16 == right.shape[1] % 16 == 0
        assert left.is_contiguous()
        assert right.t().is_contiguous()
        calls.append((left.dtype, right.dtype, *rest[2:]))
        return (fp8_product if rest else int8_product)(left, right, *rest)

    monkeypatch.setattr(compat, "INT8_PRODUCT", checked)
    monkeypatch.setattr(compat, "fp8_product", checked)

    def on_meta(left, right, dtype):
        eight_bit_product.in_8_bits(*(type(each)(*(part.to("meta") for part in each)) for each in (left, right)), dtype)
        return eight_bit_product.in_fp32(left, right, dtype)

    monkeypatch.setattr(eight_bit_product, "_product_for", lambda *_: on_meta)
    results(layers(matmul, sizes=sizes[1:])[0], torch.randn(sizes[:2]))
    monkeypatch.undo()
    assert calls == [(CODE_DTYPES[matmul],) * 2 + (torch.bfloat16,) * (matmul == "fp8")] * 3
    if matmul == "fp8":  # so the meta function does check
        left, scales = torch.empty(32, 32, dtype=CODE_DTYPES["fp8"], device="meta"), torch.empty(32, 1, device="meta")
        with pytest.raises(RuntimeError, match="col_major"):
            fp8_product(left, left, scales, scales.t(), torch.bfloat16)


@needs_products
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(None, None), ("slow", "on cpu. It"), ("wrong", "wrong results"), ("raises", "says: no kernel")],
)
def test_a_slow_or_faulty_product_is_replaced_and_warns_once(fault, cause, monkeypatch, recwarn):
    calls, product = [], compat.INT8_PRODUCT

    def faulty(left, right):
        calls.append(len(left))
        if fault == "raises":
            raise RuntimeError("no kernel")
        return product(left, right) + 100 * (fault == "wrong")

    monkeypatch.setattr(compat, "INT8_PRODUCT", faulty)
    monkeypatch.setattr(compat, "has_fast_product", lambda *_: fault != "slow")
    (layer, exact), inputs = layers("int8"), torch.randn(77, 300)
    assert relative_error(results(layer, inputs)[0], exact(inputs.double())) < LIMIT["int8"]
    assert [cause in str(each.message) for each in recwarn] == [True] * bool(fault)
    assert (77 in calls) == (fault is None)


@each_matmul
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_nothing_that_is_not_finite_is_hidden(matmul, value):
    (layer, _), inputs = layers(matmul, "int8"), torch.randn(3, 300)
    inputs[1, 290] = value
    assert layer(inputs).isfinite().all(1).tolist() == [True, False, True]
    layer.weight.data[5, 7] = value
    assert (~layer(inputs)[0].isfinite()).nonzero().tolist() == [[5]]


@each_matmul
def test_small_rows_of_the_weight_and_of_the_input_keep_their_precision(matmul):
    layer, inputs = nn.Linear(256, 64, bias=False), torch.randn(8, 256) * torch.logspace(-20, 0, 8)[:, None]
    layer.weight.data *= torch.logspace(-8, 0, 64)[:, None]
    output, exact = lowbit.quantize_(layer, "int12", matmul=matmul)(inputs), inputs.double() @ values(layer.weight).t()
    assert relative_error(output[0], exact[0]) < 2 * LIMIT[matmul]
    assert relative_error(output[:, 0], exact[:, 0]) < 3 * LIMIT[matmul]


@each_matmul
@pytest.mark.parametrize("how", ["autocast", torch.bfloat16, torch.float16])
def test_dtypes_are_those_of_the_ordinary_layer(matmul, how):
    (layer, exact), inputs = layers(matmul), torch.randn(9, 300)
    dtype = torch.float32 if how == "autocast" else how
    with torch.autocast("cpu", enabled=how == "autocast"):
        found = results(layer.to(dtype), inputs.to(dtype))
    assert [each.dtype for each in found] == [torch.bfloat16 if how == "autocast" else dtype, *[dtype] * 3]
    assert max(map(relative_error, found, results(exact, inputs.double()))) < LIMIT[matmul]
    with pytest.raises(RuntimeError):
        layer(inputs.double())


@pytest.mark.parametrize("trains", [False, True])
def test_the_weight_is_never_decoded_and_the_input_is_kept_in_8_bits_if_at_all(trains, monkeypatch):
    monkeypatch.setattr(
        eight_bit_product, "_product_for", lambda *_: lambda a, b, dtype: torch.ones(len(a.codes), len(b.codes))
    )
    layer, saved = layers("int8", "nf4", (1024, 512))[0].requires_grad_(trains), []
    inputs = torch.randn(4, 1024, requires_grad=True)
    monkeypatch.setattr(lowbit.QuantizedTensor, "dequantize", None)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append((x.shape, x.dtype)) or x, lambda x: x):
        layer(inputs).sum().backward()
    assert saved[1:] == [(inputs.shape, torch.int8), ((4,), torch.float32)] * trains
    with largest_tensor_made() as made:
        round_rows(access.operand_of(layer.weight), "int8")
    assert made.nbytes == layer.weight.numel()
    monkeypatch.undo()


def network(matmul, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(inplace=True), nn.Linear(256, 128), nn.Linear(128, 8))
    return lowbit.quantize_(model, "int12", matmul=matmul, matmul_filter_fn=lambda _, name: name != "3")


@each_matmul
@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "aot_eager", "inductor"])
def test_checkpointing_and_compiling_change_nothing(matmul, how):
    if how in ("aot_eager", "inductor") and torch.__version__ < "2.6":
        pytest.skip("PyTorch is too old")
    model, inputs = network(matmul), torch.randn(2, 9, 128, requires_grad=True)

    def gradients(call):
        model.zero_grad()
        call(inputs).square().sum().backward()
        return [param.grad for param in model.parameters()]

    torch.compiler.reset()
    call = (
        torch.compile(model, backend=how, fullgraph=True)
        if how in ("aot_eager", "inductor")
        else lambda x: checkpoint(model, x, use_reentrant=how == "reentrant")
    )
    for _ in range(2):
        torch.testing.assert_close(gradients(call), gradients(model))
        model[0].weight.data.add_(0.01)


@each_matmul
def test_it_trains_as_the_ordinary_product_does_and_resumes_exactly(matmul):
    inputs = torch.randn(64, 128)

    def advance(model, steps, saved=None):
        optimizer = lowbit.optim.AdamW8bit(lowbit.quantize_gradients_(model) and model.parameters())
        if saved:
            model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        for _ in range(steps):
            loss = (model(inputs) - inputs[:, :8]).square().mean()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        return loss.item(), through_file([model.state_dict(), optimizer.state_dict()])

    whole = advance(network(matmul), 10)
    assert whole[0] == pytest.approx(advance(lowbit.quantize_(network(matmul), "int12"), 10)[0], rel=0.02)
    assert_same(advance(network(matmul, seed=1), 6, advance(network(matmul), 4)[1]), whole)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_trains_on_a_base_that_is_loaded_with_it(kind, tmp_path):
    peft = pytest.importorskip("peft")
    from pretrained_models import TOKENS, load, published

    from lowbit.integrations.transformers import LowbitConfig

    def gradients(base):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
        model = peft.get_peft_model(base, config).eval()
        model(TOKENS, labels=TOKENS).loss.backward()
        return torch.cat([param.grad.flatten() for param in model.parameters() if param.requires_grad])

    source = published(tmp_path, kind)
    load(source, LowbitConfig("nf4", matmul="int8")).save_pretrained(tmp_path / "packed")
    base = load(tmp_path / "packed")
    assert not hasattr(base.lm_head, "matmul")
    assert 0 < relative_error(gradients(base), gradients(load(source, LowbitConfig("nf4")))) < 0.03


def test_layers_can_be_left_out_copied_and_made_ordinary_again():
    model, inputs = network("fp8"), torch.randn(3, 128)
    assert [getattr(layer, "matmul", None) for layer in model] == ["fp8", None, "fp8", None]
    assert "Linear(in_features=128, out_features=256, bias=True, matmul='fp8', weight=int12" in repr(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin(inputs), model(inputs))
    assert type(lowbit.quantize_(copy.deepcopy(model), "int8")[0]) is type(lowbit.dequantize_(model)[0]) is nn.Linear


def test_what_cannot_act_raises_or_warns():
    model = nn.TransformerEncoderLayer(128, 2, 128)
    for options, message in [
        ({"matmul": "nf4"}, "Choose 'int8' or 'fp8'"),
        ({"matmul_filter_fn": lambda *_: True}, "Pass matmul"),
        ({"matmul": "int8", "matmul_filter_fn": lambda *_: False}, "No layer is left"),
    ]:
        with pytest.raises(ValueError, match=message):
            lowbit.quantize_(model, "int8", **options)
    assert type(model.linear1.weight) is nn.Parameter
    with pytest.warns(UserWarning, match="2 modules, such as 'self_attn', keep the ordinary"):
        lowbit.quantize_(model, "int8", matmul="int8")
    assert model.linear1.matmul == "int8"


def test_a_second_derivative_raises_where_it_would_be_zero():
    layer, inputs = layers("int8")[0], torch.randn(4, 300, requires_grad=True)
    for loss in (layer(inputs).sum(), lowbit.linear_cross_entropy(inputs, layer.weight, torch.arange(4))):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(loss, inputs, create_graph=True)


@pytest.mark.parametrize("wrapping", ["hook", "parametrization"])
def test_what_has_wrapped_a_layer_keeps_working_when_matmul_changes(wrapping):
    (layer, exact), inputs = layers("int8"), torch.randn(4, 300)
    if wrapping == "hook":  # as accelerate's do
        layer.forward = functools.partial(layer.forward)
    else:
        nn.utils.parametrize.register_parametrization(layer, "bias", nn.Identity())
    assert relative_error(lowbit.quantize_(layer, "int12")(inputs), exact(inputs.double())) < 1e-6
    assert relative_error(lowbit.quantize_(layer, "int12", matmul="fp8")(inputs), exact(inputs.double())) > 0.02
    assert relative_error(lowbit.dequantize_(layer)(inputs), exact(inputs.double())) < 1e-6


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older releases cannot export a tensor subclass")
@each_matmul
def test_an_exported_program_runs_forward(matmul):
    model, inputs = network(matmul), torch.randn(3, 128)
    torch.testing.assert_close(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))


def test_a_packed_folder_records_the_products_that_the_model_has_now(tmp_path):
    transformers = pytest.importorskip("transformers")
    from pretrained_models import published

    from lowbit.integrations.transformers import LowbitConfig

    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(published(tmp_path)).save_pretrained(tmp_path / "plain")
    model = kind.from_pretrained(tmp_path / "plain", quantization_config=LowbitConfig("int8", matmul="int8"))
    assert not hasattr(model.score, "matmul")
    for matmul in ("fp8", None):
        lowbit.quantize_(model, "int8", matmul=matmul).save_pretrained(tmp_path / "packed")
        layer = kind.from_pretrained(tmp_path / "packed").model.layers[0].mlp.up_proj
        assert getattr(layer, "matmul", None) == matmul


@needs_products
@pytest.mark.parametrize("is_slower", [False, True])
def test_a_product_that_is_slower_than_the_ordinary_one_says_so_once(is_slower, monkeypatch, recwarn):
    times = itertools.cycle([2.0 if is_slower else 0.5, 1.0])
    monkeypatch.setattr(eight_bit_speed, "_seconds", lambda call, _: (call(), next(times))[1])
    monkeypatch.setattr(eight_bit_speed, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(eight_bit_speed, "_settled", set())
    monkeypatch.setattr(compat, "has_fast_product", lambda *_: True)
    layer, inputs = layers("int8")[0], torch.randn(77, 300)
    random_state = torch.get_rng_state()
    results(layer, inputs), results(layer, inputs)
    assert ["takes 2.0 times as long" in str(each.message) for each in recwarn] == [True] * is_slower
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("block_size", ["row", "tensor"])
def test_codes_with_a_scale_for_each_row_are_not_rounded_again(format, block_size):
    weight = lowbit.quantize(torch.randn(8, 256) * torch.logspace(-2, 0, 8)[:, None], format, block_size=block_size)
    codes, scales = torch.ops.lowbit.round_rows(weight, format)
    assert codes.data_ptr() == weight.codes.data_ptr()
    assert_same(codes.float() * scales[:, None], weight.dequantize())
