"""Compiles and launches through the installed Triton, without a GPU. CI repeats this file under older releases."""

import re

import pytest
import torch
from helpers import make_params, params_of, train
from programs import PROGRAMS
from torch import nn

triton = pytest.importorskip("triton", minversion="3.0")

from triton.backends.compiler import GPUTarget  # noqa: E402

import lowbit  # noqa: E402
from benchmarks.gpu.compiled_kernels import compile_program  # noqa: E402
from benchmarks.gpu.stub_driver import SM_90, HostWaits, stub_driver, stubbed_triton  # noqa: E402
from lowbit.kernels.library import cross_entropy_triton, eight_bit_triton  # noqa: E402
from lowbit.kernels.product import product_for  # noqa: E402
from lowbit.kernels.triton import jit  # noqa: E402
from lowbit.kernels.triton.dialects import PORTABLE  # noqa: E402
from lowbit.kernels.triton.jit import VERSION  # noqa: E402
from lowbit.kernels.triton.product import PRODUCT_OPTIONS, product_source  # noqa: E402
from lowbit.kernels.triton.tiling import Rows  # noqa: E402
from lowbit.optim import AdamW4bit, AdamW8bit  # noqa: E402

pytestmark = pytest.mark.gpu_code

TARGETS = [*(GPUTarget("cuda", arch, 32) for arch in (75, 80, 90, 100)), GPUTarget("hip", "gfx942", 64)]
# Every program is compiled for one target of each vendor, and the one that users run most for all.
CASES = [(name, each) for name in PROGRAMS for each in TARGETS if name == "int12" or each.arch in (90, "gfx942")]

ROWS = {"sgd": Rows.RAGGED, "encode": Rows.RAGGED, "adamw": Rows.ALIGNED, "lion": Rows.ALIGNED}


@pytest.fixture(autouse=True)
def _without_rocms_linker(tmp_path, monkeypatch):
    """Older releases call ROCm's own. Its input has all the machine code, so a copy does, in a cache of its own."""
    if VERSION < (3, 5):
        linker = tmp_path / "ld.lld"
        linker.write_text('#!/bin/sh\n[ "$1" = --version ] || cp "$4" "$6"\n')
        linker.chmod(0o755)
        monkeypatch.setenv("TRITON_HIP_LLD_PATH", str(linker))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def assert_exact_ptx(compiled, is_ptx=True):
    # Estimates may only start the PTX dialect's own sequences, or be a rough root.
    ptx = re.sub(r"(?:rsqrt|rcp)\.approx\.ftz\.f32 y,|sqrt\.approx\.ftz" if is_ptx else "$^", "", compiled.asm["ptx"])
    # The assembler may fuse a product and a sum unless they name their rounding.
    assert not re.findall(r"\.approx|\.ftz|div\.full|\b(?:add|sub|mul)\.f32", ptx)
    assert compiled.asm["cubin"]


@pytest.mark.parametrize(("name", "target"), CASES, ids=lambda each: str(getattr(each, "arch", each)))
def test_kernels_compile_to_exact_arithmetic(name, target):
    if target.arch == 100 and VERSION < (3, 3):
        pytest.skip("PyTorch and Triton know sm_100 from 2.7 and 3.3")
    compiled = compile_program(PROGRAMS[name], target, ROWS.get(name, Rows.WHOLE), has_table=name != "decode")
    if target.backend == "cuda":
        assert_exact_ptx(compiled)
    else:
        assert compiled.asm["hsaco"]
        assert ".amdhsa_float_denorm_mode_32 3" in compiled.asm["amdgcn"]


def test_no_thread_repeats_the_whole_tiles_work_where_block_sizes_differ():
    assert compile_program(PROGRAMS["int12"], SM_90, Rows.RAGGED).asm["ptx"].count("\n") < 20_000


@pytest.mark.skipif(VERSION < (3, 6), reason="older releases flush subnormals, and the first-use check sees that")
def test_the_portable_spelling_is_exact_on_nvidia_too():
    assert_exact_ptx(compile_program(PROGRAMS["adamw"], SM_90, dialect=PORTABLE), is_ptx=False)


def test_triton_debug_does_not_trap_the_noises_overflow(monkeypatch):
    monkeypatch.setenv("TRITON_DEBUG", "1")
    if hasattr(triton, "knobs") and hasattr(triton.knobs.runtime, "debug"):
        monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    compiled = compile_program(PROGRAMS["accumulate"], SM_90)
    assert "__assertfail" not in compiled.asm["ptx"]


@pytest.fixture
def driver():
    with stubbed_triton() as driver:
        yield driver


def counts_of(driver, action):
    """Launches, loads, uploads and waits."""
    driver.launches = driver.loads = driver.uploads = 0
    with HostWaits() as waits:
        action()
    return driver.launches, driver.loads, driver.uploads, waits.calls


def test_a_steady_step_is_one_launch_and_one_upload_for_any_number_of_tensors(driver):
    optimizer = train(AdamW8bit(make_params([(16, 512)] * 30)), 1)
    assert counts_of(driver, optimizer.step) == (1, 0, 1, [])
    for param in params_of(optimizer):
        param.grad = param.grad.clone()
    assert counts_of(driver, optimizer.step) == (1, 0, 2, [])  # the table follows the gradients


def test_tensors_of_about_one_size_share_a_launch(driver):
    optimizer = train(AdamW8bit(make_params([(16, 512), (1024, 512), (24, 512), (1000, 512), (300, 512)])), 1)
    assert counts_of(driver, optimizer.step)[0] == 3


@pytest.mark.parametrize("count", [1, 3])
def test_a_capture_loads_no_kernel_and_reads_no_host_memory(count, driver):
    optimizer = train(AdamW8bit(make_params([(16, 512)] * count), capturable=True), 1)
    driver.is_capturing = True
    assert counts_of(driver, optimizer.step) == (1 if count == 1 else 1 + count, 0, 0, [])


def test_a_whole_low_bit_iteration_never_waits_and_uploads_only_for_the_step(driver):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2)))
    lowbit.quantize_gradients_(lowbit.quantize_(model, "int12"), "8bit")
    optimizer, inputs = AdamW4bit(model.parameters()), torch.ones(2, 256)

    def passes():
        for _ in range(2):
            model(inputs).sum().backward()

    passes(), optimizer.step(), optimizer.zero_grad()
    # Each pass multiplies by both weights' codes, decodes one for backward, and rounds two gradients.
    assert counts_of(driver, passes) == (10, 0, 0, [])
    launches, loads, uploads, waits = counts_of(driver, optimizer.step)
    assert (launches, loads) == (1, 0)
    assert uploads <= 2
    assert set(waits) <= {"numpy"}  # of the step counts, which are on the host


@pytest.mark.parametrize("arch", [86, 90])
def test_the_kernels_of_8_bit_products_compile_to_tensor_core_instructions(arch, monkeypatch):
    compiled = []

    def launch(kernel, grid, *arguments, **options):
        compiled.append(kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **options))

    monkeypatch.setattr(eight_bit_triton, "launch", launch)
    matrix, factors = torch.empty(256, 256, dtype=torch.bfloat16), torch.empty(256)
    with stub_driver(GPUTarget("cuda", arch, 32)):
        eight_bit_triton.round_both(matrix, None, None, True, 448.0)
        codes = eight_bit_triton.round_both(matrix, factors, factors, True, 127.0)[0]
        eight_bit_triton.multiply(codes, factors, codes, factors, torch.bfloat16)
    assert all(each.asm["cubin"] for each in compiled)
    assert re.search(r"mma.*\.s32\.s8\.s8", compiled[-1].asm["ptx"])


@pytest.mark.parametrize("target", [SM_90, TARGETS[-1]], ids=lambda each: each.backend)
@pytest.mark.parametrize(("format", "rows"), [("nf4", 1), ("int12", 2), ("nvfp4", 1), ("fp8", 8)])
def test_products_with_few_rows_compile(format, rows, target):
    product = product_for(lowbit.quantize(torch.ones(1, 256), format)._encoding, torch.bfloat16, rows)
    with stub_driver(target):
        compiled = jit.compile_kernel(jit.from_source(product_source(product, PORTABLE)), PRODUCT_OPTIONS)
    assert compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]


@pytest.mark.parametrize("target", [SM_90, TARGETS[-1]], ids=lambda each: each.backend)
@pytest.mark.parametrize("has_options", [False, True])
def test_the_losss_kernels_compile(has_options, target, monkeypatch):
    compiled, products, numbers = [], torch.ones(4, 64, dtype=torch.bfloat16), torch.ones(5, 4)
    monkeypatch.setattr(
        cross_entropy_triton,
        "launch",
        lambda kernel, grid, *args: compiled.append(triton.jit(kernel.fn).warmup(*args, 1024, grid=grid)),
    )
    slab = (products, products[0] if has_options else None, torch.arange(4), 0, 1.0, 30.0 * has_options, numbers)
    with stub_driver(target):
        cross_entropy_triton.add_statistics(*slab, True)
        cross_entropy_triton.errors(*slab, numbers[0], numbers[1] if has_options else None)
    assert [bool(each.asm["cubin" if target.backend == "cuda" else "hsaco"]) for each in compiled] == [True, True]
