import copy
import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import (
    FORMATS,
    ROUNDING_ERROR,
    assert_same,
    drift,
    make_params,
    relative_error,
    run_python,
    through_file,
    train,
)
from hypothesis import given
from hypothesis import strategies as st

from lowbit import QuantizedState

quantize = QuantizedState.from_tensor
every_format = pytest.mark.parametrize("format", FORMATS)

VIEWS = {
    "rows": lambda x: x[3:7],
    "row": lambda x: x[5],
    "columns": lambda x: x[:, 7:250],
    "strided": lambda x: x[1::2, ::3],
    "transposed": lambda x: x.t(),
    "flat range": lambda x: x.view(-1)[290:1000],
    "element": lambda x: x[2, 3],
    "chunk": lambda x: x.chunk(3)[2],
    "diagonal": lambda x: x.diagonal(),
    "empty": lambda x: x[4:4],
    "data": lambda x: x.data,
}
MUTATIONS = {
    "lerp_": lambda x, y: x.lerp_(y, 0.3),
    "mul_ by a scalar": lambda x, y: x.mul_(0.7),
    "mul_ by a negative": lambda x, y: x.mul_(-2),
    "mul_": lambda x, y: x.mul_(y),
    "add_": lambda x, y: x.add_(y, alpha=0.5),
    "addcmul_": lambda x, y: x.addcmul_(y, y, value=0.5),
    "addcdiv_": lambda x, y: x.addcdiv_(y, y.abs() + 1, value=-2),
    "clamp_": lambda x, y: x.clamp_(-0.5, 0.5),
    "itself": lambda x, y: x.add_(x),
    "out": lambda x, y: torch.maximum(x, y, out=x),
    "index_put_": lambda x, y: x.index_put_((y > 0,), torch.tensor(2.0)),
    "setitem": lambda x, y: x.__setitem__(slice(2, 6), y[:4]),
    "foreach": lambda x, y: torch._foreach_addcmul_([y.clone(), x], [y, y], [y, y], [0.0, 0.5]),
    "foreach mul": lambda x, y: torch._foreach_mul_([y.clone(), x], [0.1, 0.5]),
}


@every_format
@given(st.lists(st.integers(0, 14), max_size=4))
def test_any_shape_round_trips(format, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    state = quantize(values, format)
    assert state.shape == state.dequantize().shape == values.shape
    assert (state.dequantize() - values).norm() <= 2 * ROUNDING_ERROR[format] * values.norm()


@every_format
@pytest.mark.parametrize("name", MUTATIONS)
def test_mutations_reach_the_codes(format, name):
    state, other = quantize(torch.randn(11, 301), format), torch.randn(11, 301)
    expected, version = state.dequantize(), state._version
    MUTATIONS[name](expected, other)
    MUTATIONS[name](state, other)
    assert relative_error(state, expected) < 2 * ROUNDING_ERROR[format]
    assert state._version > version


@every_format
@pytest.mark.parametrize("shape", [(11, 301), (40, 37)])
@pytest.mark.parametrize("name", VIEWS)
def test_views_read_exactly_and_write_through(format, shape, name):
    state = quantize(torch.randn(shape), format)
    expected, view = state.dequantize(), VIEWS[name](state)
    assert isinstance(view, QuantizedState)
    for read in (view, view.clone(), view.contiguous(), view.to(torch.bfloat16).float(), through_file(view)):
        assert relative_error(read + 9, VIEWS[name](expected) + 9) < 1e-3 or not view.numel()
    assert_same(view.dequantize(), VIEWS[name](expected))

    view.fill_(0)
    VIEWS[name](expected).fill_(0)
    assert view.dequantize().count_nonzero() == 0
    assert (state.dequantize() - expected).norm() <= ROUNDING_ERROR[format] * expected.norm()


def test_what_cannot_write_through_raises():
    state = quantize(torch.randn(4, 300), "8bit")
    for attempt in (lambda: state.view(torch.int32), state.t_, lambda: state.resize_(3), lambda: state.unsqueeze_(0)):
        with pytest.raises(NotImplementedError, match="quantized tensor"):
            attempt()
    assert state.shape == (4, 300)


def test_negative_values_are_refused_by_non_negative_state():
    state = quantize(torch.rand(4, 300), "8bit", signed=False)
    before = state.clone()
    for attempt in (lambda: state.sub_(0.5), lambda: state.copy_(quantize(torch.randn(4, 300), "8bit"))):
        with pytest.raises(ValueError, match="signed=True"):
            attempt()
    assert_same(state, before)


@every_format
@pytest.mark.parametrize("signed", [True, False])
def test_an_update_that_changes_nothing_rounds_nothing(format, signed):
    state = quantize(torch.rand(300, 1000), format, signed=signed)
    before = state.clone()
    state.add_(0).mul_(1).copy_(state.dequantize())
    assert_same(state, before)


@every_format
def test_updates_far_below_one_level_add_up(format):
    state = quantize(torch.rand(64, 256) + 1, format)
    start = state.dequantize().mean()
    for _ in range(300):
        state.add_(1e-3)
    assert (state.dequantize().mean() - start).item() == pytest.approx(0.3, rel=0.05)


def test_math_is_in_fp32_whatever_the_appearance():
    state = quantize(torch.ones(256), "8bit").bfloat16()
    state.add_(torch.full((256,), 2**-12, dtype=torch.bfloat16))
    assert state.dequantize(torch.float32)[0].item() == pytest.approx(1 + 2**-12, rel=1e-6)
    assert_same(torch.lerp(state, torch.zeros(256), 0.5), state.dequantize(torch.float32) / 2)


@pytest.mark.parametrize("source_format", [*FORMATS, None])
@pytest.mark.parametrize("target_format", [*FORMATS, None])
def test_copy_in_every_pairing(source_format, target_format):
    source, target = torch.randn(9, 301), torch.ones(9, 301)
    source = quantize(source, source_format) if source_format else source
    target = quantize(target, target_format) if target_format else target
    values = source.dequantize() if source_format else source
    assert target.copy_(source) is target
    assert_same(target, quantize(values, target_format) if target_format else values)


def test_copy_broadcasts_and_converts():
    state = quantize(torch.zeros(9, 301), "8bit")
    assert relative_error(state.copy_(torch.arange(301)), torch.arange(301).expand(9, -1)) < ROUNDING_ERROR["8bit"]
    assert_same(torch.empty(2, 9, 301, dtype=torch.float64).copy_(state)[1], state.dequantize().double())
    assert_same(torch.empty(301, 9).t().copy_(state), state.dequantize())


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_to_moves_the_bytes_and_never_casts_them(format, dtype, second_device):
    state = quantize(torch.randn(9, 301), format)
    for device in (second_device, torch.device("meta")):
        for moved in (state.to(device, dtype), state.to(device=device, dtype=dtype), state.to(dtype).to(device)):
            assert (moved.dtype, moved.codes.dtype, moved.scales.dtype) == (dtype, torch.uint8, torch.float32)
            assert moved.device == moved.codes.device == moved.scales.device == device
    assert_same(state.to(second_device, dtype).to("cpu", dtype), state)
    assert state.to("cpu", torch.float32) is state


@every_format
@pytest.mark.parametrize(
    "duplicate", [torch.clone, copy.deepcopy, through_file, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_duplicates_are_equal_independent_and_round_alike(format, duplicate):
    state = quantize(torch.randn(9, 301), format, seed=3).add_(0.1)
    twin = duplicate(state)
    assert_same(twin, state)
    twin.add_(0.1)
    assert not torch.equal(twin, state)
    assert_same(twin, state.add_(0.1))


def test_map_location_moves_everything():
    loaded = through_file(quantize(torch.randn(9, 301), "4bit"), map_location="meta")
    assert loaded.is_meta
    assert loaded.codes.is_meta


def test_a_new_process_loads_it_once_lowbit_is_imported(tmp_path):
    torch.save(quantize(torch.ones(300), "fp8"), tmp_path / "state.pt")
    code = """
        import pickle, sys, torch
        try:
            torch.load(sys.argv[1], weights_only=True)
        except pickle.UnpicklingError as error:
            print("lowbit.tensor.rebuild" in str(error) or torch.__version__ < "2.4")
        import lowbit
        print(round(torch.load(sys.argv[1], weights_only=True).sum().item()))
    """
    assert run_python(code, tmp_path / "state.pt").split() == ["True", "300"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"format_version": 99}, "version 99.*Upgrade lowbit"),
        ({"codes": torch.zeros(9, 300, dtype=torch.uint8)}, r"damaged: its codes are torch.uint8 \(9, 300\)"),
        ({"scales": torch.zeros(9, 2, 1).half()}, "damaged: its scales are torch.float16"),
        ({"shape": (10, 301)}, "damaged: a view of shape"),
        ({"codec": "other"}, "damaged: 'other'"),
    ],
)
def test_a_damaged_pickle_is_refused(damage, message):
    rebuild, (fields,) = quantize(torch.randn(9, 301), "8bit").__reduce_ex__(2)
    with pytest.raises(ValueError, match=message):
        rebuild(fields | damage)


def test_flatten_round_trips():
    view = quantize(torch.randn(9, 301), "4bit")[2:5].t()
    names, context = view.__tensor_flatten__()
    inner = {name: getattr(view, name) for name in names}
    assert_same(type(view).__tensor_unflatten__(inner, context, view.shape, view.stride()) + 0, view + 0)


def test_repr():
    assert_expected_inline(
        repr(quantize(torch.rand(9, 301), "4bit", signed=False)),
        """QuantizedState(format='4bit', signed=False, block_size=128, shape=(9, 301), dtype=torch.float32, device='cpu')""",  # noqa: E501
    )


@pytest.mark.parametrize(("format", "bound"), [("8bit", 0.03), ("fp8", 0.07), ("4bit", 0.35)])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"amsgrad": True}])
def test_stock_adamw_trains_on_replaced_state(format, bound, options):
    shapes = [(17, 301), (700, 9)]
    expected, params = make_params(shapes), make_params(shapes)
    train(torch.optim.AdamW(expected, **options), 60)
    optimizer = train(torch.optim.AdamW(params, **options), 1)
    for state in optimizer.state.values():
        state.update({key: quantize(state[key], format, signed=key == "exp_avg") for key in state if key != "step"})
    train(optimizer, 59, start=1)
    assert all(isinstance(state["exp_avg_sq"], QuantizedState) for state in optimizer.state.values())
    assert drift(params, expected, make_params(shapes)) < bound
