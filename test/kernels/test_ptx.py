"""Runs the real PTX of every recipe. A kernel that fails its first-use check warns, and that fails these tests."""

import ctypes
import math

import pytest
import torch
from helpers import ADAMW, assert_same, gradient, make_params, params_of, train
from torch import nn

pytest.importorskip("triton", minversion="3.6")

from ptx import emulated_gpu  # noqa: E402
from ptx.machine import Machine  # noqa: E402
from ptx.memory import Fault, GlobalMemory  # noqa: E402
from ptx.parser import parse  # noqa: E402

import lowbit  # noqa: E402
from lowbit.kernels.backends import use_backend  # noqa: E402
from lowbit.optim import AdamW8bit  # noqa: E402
from lowbit.recipes import RECIPES, Recipe  # noqa: E402

pytestmark = pytest.mark.gpu_code

OTHERS = [
    Recipe("8-bit", "8bit"),
    Recipe("FP8 state", "fp8"),
    Recipe("FP8 weights", weights="fp8", gradients="8bit"),
    Recipe("MXFP4 weights", weights="mxfp4", gradients="8bit"),
]
WHOLE, ALIGNED, RAGGED = [(16, 512), (24, 256)], [(9, 576)], [(17, 301)]


def run(recipe, shapes):
    """Ordinary steps, one whose gradients fail every guard of a shortcut, and more after that."""
    model = nn.ParameterList(make_params(shapes, torch.bfloat16))
    if recipe.weights:
        lowbit.quantize_(model, recipe.weights, lambda *_: True)
    if recipe.gradients:
        lowbit.quantize_gradients_(model, recipe.gradients)
    optimizer = ADAMW[recipe.state](model.parameters(), master_weight_bits=recipe.master_weight_bits)
    for step in range(4):
        grads = [gradient(param.shape, step).bfloat16() for param in model]
        if step == 2:
            grads[0][0], grads[0][1, 3], grads[0][2, 5], grads[0][3] = 0, math.inf, math.nan, 2.0**-70
        torch.autograd.backward(list(model), grads)
        optimizer.step()
        optimizer.zero_grad()
    decoded = [param.dequantize() for param in model if recipe.weights]
    return [param.detach() for param in model], decoded, optimizer.state_dict()["state"]


def assert_matches_reference(arch, recipe, shapes):
    with use_backend("reference"):
        expected = run(recipe, shapes)
    with emulated_gpu(arch) as launches:
        assert_same(run(recipe, shapes), expected)
    assert len(launches) >= 4


@pytest.mark.parametrize("recipe", [*RECIPES.values(), *OTHERS], ids=lambda recipe: recipe.name)
@pytest.mark.parametrize("arch", [86, 90])
def test_recipes_give_the_references_bits(arch, recipe):
    assert_matches_reference(arch, recipe, WHOLE)


@pytest.mark.parametrize(("arch", "shapes"), [(90, ALIGNED), (86, RAGGED)], ids=["aligned", "ragged"])
def test_rows_that_end_in_part_of_a_block(arch, shapes):
    assert_matches_reference(arch, RECIPES["smallest"], shapes)


def test_one_wrong_instruction_is_noticed_before_it_touches_a_weight():
    def break_one_permutation(ptx):
        return ptx.replace(", 0, 17473;", ", 0, 17474;", 1)

    with use_backend("reference"):
        expected = train(AdamW8bit(make_params(WHOLE, torch.bfloat16)), 2)
    with emulated_gpu(90, break_one_permutation), pytest.warns(UserWarning, match=r"\(PTX\) gives wrong results"):
        found = train(AdamW8bit(make_params(WHOLE, torch.bfloat16)), 2)
    assert_same(params_of(found), params_of(expected))


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("ld.global.b32 %r1, [%rd1+2];", Fault, "misaligned"),
        ("st.global.b32 [%rd1+16], 0;", Fault, "outside every tensor"),
        ("setp.eq.s32 %p1, %laneid, 0; @%p1 shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;", Fault, "Only some threads"),
        ("add.rz.f32 %r1, %r1, %r1;", NotImplementedError, "rz"),
    ],
)
def test_the_emulator_refuses_what_it_cannot_vouch_for(code, error, message):
    data, memory = (ctypes.c_int64 * 2)(), GlobalMemory()
    memory.allow(ctypes.addressof(data), 16)
    kernel = parse(f".entry k(.param .u64 k_param_0)\n{{ ld.param.b64 %rd1, [k_param_0]; {code} }}")
    with pytest.raises(error, match=message):
        Machine(kernel, (1, 1, 1), 32, [ctypes.addressof(data)], memory).run()
