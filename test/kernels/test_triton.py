import os
import subprocess
import sys

import pytest
from helpers import ROOT, run_python

pytest.importorskip("triton", minversion="3.6")

from benchmarks.gpu.compiled_kernels import MAIN_KERNELS, machine_code_of  # noqa: E402
from benchmarks.gpu.machine_code import ordinary_path  # noqa: E402
from benchmarks.gpu.product_traffic import traffic_of  # noqa: E402
from lowbit.ir import Op  # noqa: E402

INTERPRETED = {"TRITON_INTERPRET": "1", "LOWBIT_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.gpu_code
def test_the_contract_holds_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test/kernels/test_backends.py"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | INTERPRETED, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.gpu_code
@pytest.mark.parametrize("name", [name for name in MAIN_KERNELS if "FP32" not in name or "8bit" in name])
def test_main_kernels_spill_nothing_and_read_floats_128_bits_at_a_time(name):
    program, code = MAIN_KERNELS[name], machine_code_of(name)
    loaded = {node.detail for node in program.general.nodes if node.op is Op.LOAD}
    assert code.spilled_bytes == 0
    wide_bits = sum(field.bits for field in loaded if field.span == 1 and field.bits >= 16)
    assert 128 * code.executed["LDG.E.128"] >= wide_bits * code.elements


def test_the_ordinary_path_takes_no_early_exit_slow_routine_or_second_try():
    lines = ["LDG", "@P0 EXIT", "@P2 BRA 0xa0", "@P3 BRA 0x50", "CALL 0xd0", "FMUL", "STG", "@P4 EXIT", "STG", "EXIT"]
    lines += ["STG", "@P5 BRA 0xa0", "EXIT", "RET"]
    assert ordinary_path(lines) == ["LDG", "EXIT", "BRA", "BRA", "FMUL", "STG", "EXIT", "STG", "EXIT"]


@pytest.mark.parametrize(
    ("key", "fault", "message"),
    [
        ("'add'", '"{0} - {1}"', "gives wrong results"),
        ("'sqrt', 'in range'", '"tl.sqrt_rn({0}) * 1.0000002"', "gives wrong results"),  # only a shortcut has it
        ("'add'", '"tl.no({0})"', "does not compile"),
    ],
)
def test_a_faulty_kernel_is_replaced_before_it_touches_a_weight(key, fault, message):
    code = f"""
        from helpers import *
        from lowbit.kernels.triton import dialects
        dialects.INTERPRETED.templates[{key}] = {fault}
        ours, expected = (train(AdamW8bit(make_params([(17, 301)]), fused=fused), 3) for fused in (None, False))
        assert_same(params_of(ours), params_of(expected))
    """
    assert run_python(code, **INTERPRETED).count(message) == 1


def test_while_capturing_no_host_memory_is_read():
    code = """
        import pytest
        from helpers import *
        from lowbit.kernels import triton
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


def test_a_faulty_spelling_gives_way_to_the_next_fused_one():
    code = """
        from helpers import *
        from lowbit.kernels import reference
        from lowbit.kernels.triton import jit, dialects, ptx
        jit.dialects_on = lambda device: [ptx.PTX, dialects.INTERPRETED]
        ours, expected = (train(AdamW8bit(make_params([(17, 301)]), fused=fused), 1) for fused in (None, False))
        train(expected, 2, 1)
        reference.launch = None
        assert_same(params_of(train(ours, 2, 1)), params_of(expected))
    """
    output = run_python(code, **INTERPRETED)
    assert output.count("(PTX) does not compile or run") == 1
    assert "Plain PyTorch" not in output


@pytest.mark.parametrize("matmul", ["int8", "fp8"])
def test_a_layer_reads_its_input_and_its_gradient_twice_and_writes_each_layout_once(matmul):
    tokens, width = 4096, 256
    assert 12 * tokens * width < sum(traffic_of(matmul, width, tokens)) < 12 * tokens * width + 14 * width**2
