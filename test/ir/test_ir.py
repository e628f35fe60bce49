import operator

import pytest
import torch
from expecttest import assert_expected_inline

from lowbit.formats.layout import Layout
from lowbit.ir import Expr, Op, as_float, as_int, block_max, fma, in_order, lookup, shortcut, sqrt, where
from lowbit.ir.operations import SIGNATURES
from lowbit.ir.verifier import verify
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job
from lowbit.kernels.program import record

NUMBER, INTEGER = Expr(Op.SCALAR, "float", 1 << 62, detail="x"), Expr(Op.INDEX, "int", 1)


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt])
def test_comparisons_mean_what_they_do_on_tensors(compare):
    def kernel(trace, result, x):
        result.store(where(compare(x.value, 1.0), 1.0, 0.0) + where(compare(1.0, x.value), 2.0, 0.0))

    x, result = torch.tensor([0, 1, 2, torch.nan, torch.inf]), torch.empty(5)
    run(kernel, Job(Layout(1, 5), {"result": result, "x": x}))
    assert result.tolist() == (compare(x, 1.0) + 2 * compare(1.0, x)).tolist()


@pytest.mark.parametrize(
    "misuse",
    [lambda: bool(NUMBER == 0.0), lambda: NUMBER in [NUMBER + 1.0], lambda: NUMBER == "x", lambda: NUMBER + INTEGER],
)
def test_what_cannot_be_recorded_raises(misuse):
    with pytest.raises(TypeError, match="Expr|Cannot mix"):
        misuse()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (sqrt(INTEGER), "sqrt is `int -> float`, and has to be `float -> float`"),
        (INTEGER / 2, "div is `int int -> int`"),
        (NUMBER & NUMBER, "and is `float float -> float`"),
        (where(INTEGER, 1, 2), "where is `int int int -> int`"),
        (INTEGER << 32, "constant from 0 to 31"),
        (block_max(INTEGER, 48), "power of two"),
        (block_max(as_int(NUMBER), 16), "a value for each element"),
        (lookup([1.0, 2.0, 3.0], INTEGER), "power of two"),
    ],
)
def test_the_verifier_names_the_mistake(node, message):
    with pytest.raises(TypeError, match=message):
        verify([node])


def test_every_operation_has_a_signature():
    assert set(SIGNATURES) == set(Op)


def test_a_deep_graph_needs_no_deep_stack():
    node = NUMBER
    for _ in range(5000):
        node = node * NUMBER
    assert len(in_order([node])) == 5001


def test_rewrites_resolve_shortcuts_and_merge_repeats_and_the_printer_shows_the_rest():
    def kernel(trace, y, x):
        square = shortcut(x.value > 0.0, x.value * x.value, abs(x.value) * abs(x.value))
        y.store(fma(as_float(as_int(square)), trace.scalars.lr, 0.5))

    program = record(kernel, y=torch.float32, x=torch.float32)
    assert_expected_inline(
        str(program),
        """\
v0: int = load(x)
v1: int = and(v0, 2147483647)
v2: float = as_float(v1)
v3: float = mul(v2, v2)
v4: float per tensor = scalar(lr)
v5: float = fma(v3, v4, 0.500000000)
v6: int = as_int(v5)
y <- v6""",
    )
    assert len(program.speculative.guards) == 1
    with pytest.raises(KeyError, match="reads the scalar 'lr'"):
        program.ordered({"rate": 1.0})
