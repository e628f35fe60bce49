import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_same, make_params, params_of, run_python, train

pytest.importorskip("triton", minversion="3.6")

from triton.backends.compiler import GPUTarget  # noqa: E402

from benchmarks.gpu_code import MAIN_KERNELS, SM_90, adamw, compile_for, compile_program, read_machine_code  # noqa: E402
from lowbit.formats.catalog import state_encoding, weight_encoding  # noqa: E402
from lowbit.kernels import convert  # noqa: E402
from lowbit.kernels.program import record  # noqa: E402
from lowbit.kernels.triton.compiler import entry_writer  # noqa: E402
from lowbit.optim import AdamW8bit  # noqa: E402
from lowbit.optim.fused.kernel import StepKernel  # noqa: E402
from lowbit.optim.lion import LionRule  # noqa: E402
from lowbit.optim.sgd import SGDRule  # noqa: E402

INTERPRETED = {"TRITON_INTERPRET": "1", "LOWBIT_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
TARGETS = [GPUTarget("cuda", 80, 32), SM_90, GPUTarget("cuda", 100, 32), GPUTarget("hip", "gfx942", 64)]
PROGRAMS = {
    "adamw": MAIN_KERNELS["AdamWFp8, FP32"],
    "masters": adamw("4bit", weight_encoding("nf4"), torch.float16, torch.float32),
    "sgd": record(
        StepKernel(SGDRule(True), can_skip=True),
        weight=torch.bfloat16,
        grad=torch.bfloat16,
        momentum_buffer=state_encoding("8bit", True),
        master_weight=torch.int8,
    ),
    "lion": record(
        StepKernel(LionRule(), True),
        weight=weight_encoding("fp4"),
        grad=torch.float32,
        exp_avg=state_encoding("fp8", True),
    ),
    "int12": adamw("4bit", weight_encoding("int12"), torch.bfloat16),
    "encode": record(convert._round_stochastically, target=state_encoding("4bit", None), source=torch.float32),
    "decode": record(convert._round_to_nearest, target=torch.bfloat16, source=weight_encoding("int8")),
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_contract_holds_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test/kernels/test_backends.py"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | INTERPRETED, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.arch))
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_compile_to_exact_arithmetic(name, target):
    compiled = compile_program(PROGRAMS[name], target, aligned=name != "sgd", has_table=name != "decode")
    assert compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]
    if target.backend == "cuda":
        # The assembler may fuse a product and a sum unless they name their rounding.
        assert not re.findall(r"\.approx|\.ftz|div\.full|\b(?:add|sub|mul)\.f32", compiled.asm["ptx"])
    else:
        assert ".amdhsa_float_denorm_mode_32 3" in compiled.asm["amdgcn"]


def test_the_table_writer_compiles():
    assert compile_for(entry_writer(2), SM_90).asm["cubin"]


@pytest.mark.parametrize("name", MAIN_KERNELS)
def test_main_kernels_spill_nothing_and_read_floats_128_bits_at_a_time(name):
    program = MAIN_KERNELS[name]
    code = read_machine_code(program)
    float_bits = sum(8 * storage.itemsize for storage in program.storages.values() if isinstance(storage, torch.dtype))
    assert code.spilled_bytes == 0
    assert 128 * code.loads[128] >= float_bits * code.elements_per_thread


@pytest.mark.parametrize(
    ("fault", "message"), [('"{0} - {1}"', "gives wrong results"), ('"tl.no({0})"', "does not compile")]
)
def test_a_faulty_kernel_is_replaced_before_it_touches_a_weight(fault, message):
    code = f"""
        from helpers import *
        from lowbit.kernels.triton import source
        source._TEMPLATES["add"] = {fault}
        ours, expected = (train(AdamW8bit(make_params([(17, 301)]), fused=fused), 3) for fused in (None, False))
        assert_same(params_of(ours), params_of(expected))
    """
    assert run_python(code, **INTERPRETED).count(message) == 1


def test_while_capturing_no_host_memory_is_read_and_large_tensors_launch_alone():
    code = """
        import pytest
        from helpers import *
        from lowbit.kernels import triton
        triton._OWN_LAUNCH_SIZE = 6000
        ours, expected = (train(AdamW8bit(make_params(), capturable=True, fused=fused), 1) for fused in (None, False))
        plain = train(AdamW8bit(make_params()), 1)
        triton._is_capturing, triton._upload = lambda device: True, None
        assert_same(params_of(train(ours, 1, 1)), params_of(train(expected, 1, 1)))
        with pytest.raises(RuntimeError, match="capturable=True"):
            plain.step()
        with pytest.raises(RuntimeError, match="Take one step before"):
            train(AdamW4bit(make_params(), capturable=True), 1)
    """
    run_python(code, **INTERPRETED)


@needs_gpu
def test_a_cuda_graph_replays_successive_steps():
    captured, eager = (train(AdamW8bit(make_params(device="cuda"), capturable=True), 1) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        graph.replay()
        eager.step()
    assert_same(params_of(captured), params_of(eager))


@needs_gpu
def test_a_step_never_waits_for_the_gpu_and_uses_each_tensors_own():
    params = [make_params([(64, 512)], device=f"cuda:{index}")[0] for index in range(torch.cuda.device_count())]
    optimizer, expected = train(AdamW8bit(params), 1), train(AdamW8bit(make_params([(64, 512)]) * 1), 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected.step()
    assert_same(params[0], params_of(expected)[0])
    assert all(optimizer.state[param]["exp_avg"].device == param.device for param in params)
