"""The first-use check accepts every vendor's correct kernel, and no broken one."""

import functools
import operator
import sys

import pytest
import torch
from devices import EXACT, VENDORS, launcher_with
from programs import BF16, FP16, FP32, PROGRAMS, adamw

from lowbit.formats.catalog import weight_encoding
from lowbit.ir import Op, in_order
from lowbit.kernels import cpu, reference, trial

CPU = torch.device("cpu")
ALL = PROGRAMS | {
    "FP32 state": adamw("fp32", FP32, FP32),
    "FP32 state, split masters": adamw("fp32", BF16, BF16, torch.int16),
    **{f"AMSGrad, {name}": adamw(name, FP32, FP32, amsgrad=True) for name in ("fp32", "8bit")},
    "FP16": adamw("8bit", FP16, FP16),
    **{name: adamw("8bit", weight_encoding(name), BF16, FP32) for name in ("fp8", "int8", "fp4")},
}


def flushed(x):
    return torch.where(x.abs() < 2.0**-126, x * 0, x) if x.is_floating_point() else x


FAULTS = {
    "a wrong division": {Op.DIV: lambda x, y: x / y * 2},
    "an approximate division": {Op.DIV: lambda x, y: x * (1 / y).nextafter(torch.zeros(()))},
    "a root that is a last bit off": {Op.SQRT: lambda x: EXACT[Op.SQRT](x).nextafter(torch.zeros(()))},
    "a root that flushes": {Op.SQRT: lambda x: EXACT[Op.SQRT](flushed(x))},
    "a product that flushes": {Op.MUL: lambda x, y: flushed(x * y)},
    "an fma that rounds twice": {Op.FMA: lambda x, y, z: x * y + z},
}


def passes(launch, program):
    layouts = trial.layouts_for(256, 1024), trial.layouts_for(1, 1024)
    return [trial.agrees_with_reference(launch, program, CPU, each) for each in layouts]


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("name", ALL)
def test_each_vendors_rules_pass(name, vendor):
    assert passes(launcher_with(VENDORS[vendor], ALL[name]), ALL[name]) == [True, True]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["adamw", "FP32 state", "split masters"])
def test_broken_arithmetic_fails(name, fault):
    assert passes(launcher_with(FAULTS[fault], ALL[name]), ALL[name]) == [False, False]


def test_a_kernel_that_does_nothing_fails():
    assert not any(verdict for program in ALL.values() for verdict in passes(lambda jobs: None, program))


def test_flushing_on_the_host_fails_no_kernel_and_stays_on():
    program = ALL["adamw"]

    def on_a_gpu(jobs):
        was_flushing = sys.float_info.min / 2 == 0
        torch.set_flush_denormal(False)
        launcher_with({}, program)(jobs)
        torch.set_flush_denormal(was_flushing)

    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush")
    try:
        assert passes(on_a_gpu, program) == [True, True]
        assert torch.tensor(1e-40) * 1.5 == 0
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cpus_shortcuts_pass(name):
    def launch(jobs):
        for job in jobs:
            cpu.launch(ALL[name], job, job.addresses())

    assert passes(launch, ALL[name]) == [True, True]


@pytest.mark.parametrize("name", [name for name in ALL if ALL[name].speculative.guards])
def test_it_has_jobs_that_take_the_shortcuts_and_jobs_that_do_not(name):
    program, outcomes = ALL[name], []
    holds = functools.reduce(operator.and_, program.speculative.guards)

    def launch(jobs):
        for job in jobs:
            grid, values = reference._Grid(program, job), {}
            for node in in_order([holds]):
                values[node] = grid.evaluate(node, [values[arg] for arg in node.args])
            outcomes.append(bool(grid._elements(values[holds]).all()))

    trial.agrees_with_reference(launch, program, CPU, trial.layouts_for(256, 1024))
    assert set(outcomes) == {False, True}
