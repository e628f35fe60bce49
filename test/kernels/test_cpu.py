import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import ROOT, assert_same, make_params, params_of, run_python, train

from lowbit import compat
from lowbit.kernels import cpu
from lowbit.kernels.cpu.compiler import tile_function
from lowbit.optim import AdamW8bit

LARGE = [(1000, 700), (300_001,)]
FINGERPRINT = """
    import lowbit, torch
    param = torch.nn.Parameter(torch.linspace(-1, 1, 5001))
    param.grad = param.detach() * param.detach()
    optimizer = lowbit.optim.AdamW8bit([param])
    optimizer.step(), optimizer.step()
    print("weights", param.detach().view(torch.int32).sum().item())
"""


def trained():
    return params_of(train(AdamW8bit(make_params(LARGE, torch.bfloat16)), 3))


def fingerprint(output):
    return next(line for line in output.splitlines() if line.startswith("weights"))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("has_openmp", [True, False])
def test_thread_count_is_honoured_and_changes_no_bit(threads, has_openmp, set_threads, monkeypatch):
    set_threads(1)
    expected, spy = trained(), mock.Mock(wraps=cpu.run_on_threads)
    monkeypatch.setattr(cpu, "run_on_threads", spy)
    if not has_openmp:
        monkeypatch.setattr(compat, "openmp_parallel", lambda: None)
    set_threads(threads)
    assert_same(trained(), expected)
    assert [call.args[2] for call in spy.call_args_list] == [threads] * 3


def test_two_optimizers_step_in_two_threads(set_threads):
    set_threads(2)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: trained(), range(2)))
    assert_same(results, [trained()] * 2)


def test_forked_workers_can_step_too():
    run_python("""
        import torch
        from helpers import *
        torch.set_num_threads(2)

        def trained(_=None):
            return params_of(train(AdamW8bit(make_params([(1000, 700)])), 2))[0].detach()

        expected = trained()
        for result in torch.utils.data.DataLoader(range(2), collate_fn=trained, num_workers=2, timeout=100):
            assert_same(result, expected)
            assert_same(trained(), expected)
    """)


def test_changing_hyperparameters_and_shapes_compiles_nothing():
    train(AdamW8bit(make_params()), 1)
    compiled = tile_function.cache_info().misses
    optimizer = AdamW8bit(make_params([(size, 300) for size in range(5, 25)]))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=50)
    for step in range(49):
        train(optimizer, 1, step)
        scheduler.step()
    assert tile_function.cache_info().misses == compiled


def test_the_disk_cache_is_used_and_never_stale(tmp_path):
    shutil.copytree(ROOT / "lowbit", tmp_path / "lowbit", ignore=shutil.ignore_patterns("__pycache__"))

    def run():
        return run_python(FINGERPRINT, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache", NUMBA_DEBUG_CACHE=1)

    def edit(file, old, new):
        path = tmp_path / "lowbit" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    cold, warm = run(), run()
    assert "data saved" in cold
    assert "data saved" not in warm
    assert fingerprint(cold) == fingerprint(warm)
    edit("optim/adam.py", "grad * scalars.one_minus_beta2", "grad * scalars.one_minus_beta2 * 2.0")
    edited = run()
    assert fingerprint(edited) != fingerprint(cold)
    edit("kernels/cpu/lanes.py", 'Op.LESS: "<"', 'Op.LESS: ">"')
    assert fingerprint(run()) != fingerprint(edited)


def test_it_runs_with_no_writable_cache_no_compiler_and_a_generic_cpu(tmp_path):
    shutil.copytree(ROOT / "lowbit", tmp_path / "lowbit", ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind root, but nobody can make a directory where a file is.
    blocked = tmp_path / "lowbit/kernels/cpu/__pycache__"
    blocked.touch()
    environment = {"NUMBA_CACHE_DIR": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_CPU_NAME": "generic", "PATH": ""}
    output = run_python(FINGERPRINT, cwd=tmp_path, **environment)
    assert output.count("cannot use its kernel cache") == 1
    assert fingerprint(output) == fingerprint(run_python(FINGERPRINT))


def test_without_numba_or_triton_every_optimizer_warns_once_and_trains_the_same():
    code = """
        from helpers import *
        builders = [getattr(lowbit.optim, name) for name in lowbit.optim.__all__]
        builders.append(lambda params: lowbit.quantize_optimizer_(torch.optim.RMSprop(params), "8bit"))
        print("weights", [flat(params_of(train(build(make_params()), 2))).sum().item() for build in builders])
    """
    output = run_python(f"\n        import sys; sys.modules['numba'] = sys.modules['triton'] = None{code}", PATH="")
    assert output.count("much slower") == 1
    assert fingerprint(output) == fingerprint(run_python(code))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks, to start each trial with no kernel loaded")
def test_a_damaged_disk_cache_is_rebuilt(tmp_path):
    code = """
        import os, pathlib, sys, torch, lowbit, lowbit.kernels.cpu
        torch.set_num_threads(1)

        def decodes_right():
            if (child := os.fork()) == 0:
                values = torch.arange(-127.0, 1)
                os._exit(not lowbit.quantize(values, "int8", block_size=128).dequantize().equal(values))
            return os.waitpid(child, 0)[1] == 0

        def files(ending):
            return sorted(pathlib.Path(sys.argv[1]).rglob("*" + ending))

        assert decodes_right()
        damage = [
            (".nbc", lambda path, data: data[:2048] + bytes(1024) + data[3072:]),
            (".nbc", lambda path, data: files(".nbc")[files(".nbc").index(path) - 1].read_bytes()),
            (".nbi", lambda path, data: data[: len(data) // 2]),
        ]
        for ending, spoil in damage:
            spoilt = {path: spoil(path, path.read_bytes()) for path in files(ending)}
            for path, data in spoilt.items():
                path.write_bytes(data)
            assert decodes_right()
            assert len(spoilt) == 3 and all(path.read_bytes() != data for path, data in spoilt.items())
    """
    assert run_python(code, tmp_path, NUMBA_CACHE_DIR=tmp_path) == ""
