"""Products that read a weight's codes. With TRITON_INTERPRET=1 and LOWBIT_BACKEND=triton this tests the GPU's."""

import pytest
import torch
from helpers import PUBLISHED_FORMATS, WEIGHT_FORMATS, assert_same, relative_error, run_python
from torch.nn.functional import linear

import lowbit
from lowbit.kernels.backends import backend_for
from lowbit.kernels.library import few_rows
from lowbit.tensor.transposed import swapped

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = [(name, {}) for name in dict.fromkeys([*WEIGHT_FORMATS, *PUBLISHED_FORMATS])]
CASES += [("int4", {"zero_point": True}), ("fp8", {"block_size": (4, 128)}), ("int8", {"block_size": 4096})]
CASES += [(name, {}) for name in ("q5_1", "q2_k", "q4_k", "q6_k")]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The results of the kernel, which here takes weights of any size."""
    results, multiply = [], few_rows.multiply
    monkeypatch.setattr(few_rows, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(few_rows, "multiply", lambda *args: results.append(multiply(*args)) or results[-1])
    return results


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_near(found, inputs, weight, bias=0):
    """To a few roundings of FP32's sums, and one of the output."""
    values = weight.dequantize(torch.float32).double()
    expected, size = inputs.double() @ values.mT + bias, inputs.double().abs() @ values.abs().mT
    assert ((found - expected).abs() <= 2e-7 * size + torch.finfo(found.dtype).eps * expected.abs()).all()


@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
def test_every_format_multiplies_its_served_values(format, options, launches):
    columns = 1280 if format.startswith("q") else 1168
    weight, inputs = lowbit.quantize(random(6, columns), format, **options), random(1, columns)
    lowbit.tensor.access.start_residual(weight)
    assert_near(found := linear(inputs, weight), inputs, weight)
    assert found.data_ptr() == launches[0].data_ptr()


@pytest.mark.parametrize(
    ("rows", "dtype", "format"),
    [(2, torch.bfloat16, "nvfp4"), (3, torch.float16, "int12"), (11, torch.float32, "nf4")],
)
def test_any_number_of_rows_with_a_bias_in_any_dtype(rows, dtype, format, launches):
    shape = (
        (7, 208) if backend_for(torch.device(DEVICE)).name == "triton" else (131, 8400)
    )  # panels and tiles end early
    weight, bias = lowbit.quantize(random(*shape, dtype=dtype), format), random(shape[0], dtype=dtype)
    inputs = random(shape[1], rows, dtype=dtype).t()
    for found in (linear(inputs[None], weight, bias)[0], torch.addmm(bias, inputs, weight.t())):
        assert_near(found, inputs, weight, bias)
    assert [each is not None for each in launches] == [True, True]


@pytest.mark.parametrize("is_stored_transposed", [False, True])
def test_experts_take_their_own_tokens(is_stored_transposed, launches):
    stored, tokens = lowbit.quantize(random(4, 8, 64), "mxfp4"), random(4, 64)
    experts, chosen = swapped(stored) if is_stored_transposed else stored.mT, torch.tensor([0, 0, 0, 3], device=DEVICE)
    picked = experts[chosen] if is_stored_transposed else stored[chosen].mT
    results = [torch.bmm(tokens[:, None], picked)[:, 0], torch.bmm(picked.mT, tokens[..., None])[..., 0]]
    if hasattr(torch, "_grouped_mm"):
        results.append(torch._grouped_mm(tokens, experts, torch.tensor([3, 3, 3, 4], dtype=torch.int32, device=DEVICE)))
    for found in results:
        assert_near(found[:3], tokens[:3], stored[0])
        assert_near(found[3:], tokens[3:], stored[3])
    assert sum(each is not None for each in launches) == len(results)


@pytest.mark.parametrize("format", ["int12", "fp8", "nf4"])
def test_a_nan_reaches_its_own_output_only(format):
    weight, inputs = lowbit.quantize(random(6, 128), format), random(1, 128)
    lowbit.tensor.access.load(weight[2], torch.full((128,), torch.nan, device=DEVICE))
    assert linear(inputs, weight)[0].isnan().tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize(("rows", "columns"), [(17, 128), (1, 136), (1, 48)])
def test_other_shapes_are_decoded_first(rows, columns, launches):
    weight, inputs = lowbit.quantize(random(8, columns), "int8"), random(rows, columns)
    assert_same(linear(inputs, weight), linear(inputs, weight.dequantize()))
    assert launches == [None]


def test_a_rollout_is_as_close_to_the_training_pass_as_bf16_is_to_fp32():
    weight, inputs = (
        lowbit.quantize(random(8, 256, dtype=torch.bfloat16), "nvfp4"),
        random(32, 256, dtype=torch.bfloat16),
    )
    training, exact = linear(inputs, weight)[:2], linear(inputs[:2].float(), weight.dequantize(torch.float32))
    rollout = linear(inputs[:2], weight)
    assert relative_error(rollout, exact) <= relative_error(training, exact) < 2**-7


def test_a_kernel_that_fails_its_check_gives_way(monkeypatch):
    wrong = backend_for(torch.device(DEVICE))._replace(name="other", product_launch=lambda *_: lambda *_: None)
    monkeypatch.setattr(few_rows, "backend_for", lambda _: wrong)
    weight, inputs = lowbit.quantize(random(8, 128), "int8"), random(1, 128)
    with pytest.warns(UserWarning, match="gives wrong results"):
        assert_same(linear(inputs, weight), linear(inputs, weight.dequantize()))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs AVX2")
def test_the_narrower_vectors_of_avx2(monkeypatch):
    for name, value in {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "", "LOWBIT_BACKEND": "cpu"}.items():
        monkeypatch.setenv(name, value)
    code = """
        import torch, lowbit
        for format, rows in [("nf4", 1), ("nvfp4", 8), ("int12", 3)]:
            weight, inputs = lowbit.quantize(torch.randn(67, 4112), format), torch.randn(rows, 4112)
            print((inputs @ weight.t()).allclose(inputs @ weight.dequantize().t(), atol=1e-3))
    """
    assert run_python(code).split() == ["True"] * 3
