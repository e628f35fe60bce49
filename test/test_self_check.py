import pytest
from helpers import run_python

RUN = "import sys; from lowbit.cli import main; print('exit', main())"


def test_a_sound_installation_passes():
    output = run_python(RUN, "--require-fused")
    assert "cpu back end on cpu" in output
    assert "fused AdamW" in output
    assert "All checks passed\nexit 0" in output


def test_triton_is_checked_under_the_interpreter_and_otherwise_reported_missing():
    pytest.importorskip("triton")
    assert "exit 0" in run_python(RUN, "--backend", "triton", TRITON_INTERPRET=1)
    assert "exit 2" in run_python(RUN, "--backend", "triton", CUDA_VISIBLE_DEVICES="")


def test_a_mismatch_fails():
    spoil = "from lowbit.kernels import reference as r; r._OPERATIONS['sqrt'] = lambda x: x.sqrt() * 1.001; "
    output = run_python(spoil + RUN, "--backend", "cpu")
    assert "MISMATCH" in output
    assert "exit 1" in output
