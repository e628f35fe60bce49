import copy
import errno
import json
import math
import os
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import ROUNDING_ERROR, assert_same, flat, relative_error, run_python, train
from runs import RECIPES, Net, advance, build, snapshot
from torch import nn

import lowbit
from lowbit import load_checkpoint, save_checkpoint
from lowbit.checkpoint import folder


def data_file(path):
    (file,) = path.glob("data-*/*")
    return file


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_the_run_continues_as_the_unbroken_one(recipe, steps_before, tmp_path):
    options = {"lr": 0.01, "betas": (0.8, 0.9)}
    saved, unbroken = (advance(*build(recipe, **options), steps_before) for _ in range(2))
    save_checkpoint(tmp_path, *saved)
    resumed = advance(*build(recipe, seed=1), 1)
    load_checkpoint(tmp_path, *resumed)
    for step in range(steps_before, steps_before + 5):
        assert_same([snapshot(*resumed), snapshot(*saved)], [snapshot(*unbroken)] * 2)
        for run in (saved, unbroken, resumed):
            advance(*run, 1, step)


@pytest.mark.parametrize("source", ["stock", "bf16", "bf16+32", "fp8", "nf4+32"])
@pytest.mark.parametrize("target", RECIPES)
def test_it_loads_in_any_precision(source, target, tmp_path):
    saved, resumed = advance(*build(source), 3), build(target, seed=1)
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *resumed)
    dtype, weights, state, bits = RECIPES[target]
    expected, loaded = snapshot(*saved)[1]["up.weight"], snapshot(*resumed)[1]["up.weight"]
    if bits == 24:
        torch.testing.assert_close(loaded, expected, rtol=2**-16, atol=0)
    elif bits is None and weights:  # in 12 bits, and exactly if it was in this format
        assert relative_error(loaded, expected) <= (0 if RECIPES[source][1:4:2] == (weights, None) else 0.003)
    else:
        assert_same(loaded, expected if bits else expected.to(dtype).float())
    for key in ("exp_avg", "exp_avg_sq"):
        new, old = (optimizer.state[model.up.weight][key] for model, optimizer in (resumed, saved))
        assert getattr(new, "format", None) == state
        assert relative_error(new, old) <= 2 * ROUNDING_ERROR.get(state, 0)
    assert flat(advance(*resumed, 2)[0].parameters()).isfinite().all()


def test_weights_with_masters_are_stored_once(tmp_path):
    model = lowbit.quantize_(nn.Linear(1024, 256, bias=False), "fp8", preserve_init=True)
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), master_weight_bits=32)
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    save_checkpoint(tmp_path, model, optimizer)
    master, served, state = 4, 1 + 4 / 128, 2 + 12 / 256
    assert data_file(tmp_path).stat().st_size / model.weight.numel() == pytest.approx(master + served + state, abs=1e-3)


def test_extra_several_optimizers_and_module_state(tmp_path):
    class Noted(Net):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    def make():
        model = Noted()
        first, *rest = model.parameters()
        return model, [
            lowbit.quantize_optimizer_(torch.optim.NAdam([first]), "8bit"),
            lowbit.optim.SGD8bit(rest, momentum=0.9),
        ]

    (model, optimizers), (other, others) = make(), make()
    model.note = {"seen": torch.arange(3)}
    for optimizer in optimizers:
        advance(model, optimizer, 2)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [2, 2, 5])
    extra = {
        "scheduler": scheduler.state_dict(),
        3: (math.inf, None, {1}),
        "rng": [torch.get_rng_state(), random.getstate()],
    }
    save_checkpoint(tmp_path, model, optimizers, extra | {"array": np.arange(3, dtype=np.uint32)})
    loaded = load_checkpoint(tmp_path, torch.compile(other, backend="eager"), others)
    assert loaded.pop("array").dtype == np.uint32
    assert_same(loaded, extra)
    assert type(loaded["scheduler"]["milestones"]) is type(scheduler.milestones)
    assert_same([each.state_dict() for each in (other, *others)], [each.state_dict() for each in (model, *optimizers)])


def flip_a_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    r"rank0.bin is damaged: it has \d+ bytes": lambda path: os.truncate(data_file(path), 1000),
    "rank0.bin is damaged: the checksum of the tensor at byte 0": lambda path: flip_a_bit(data_file(path), 5),
    "rank0.bin is damaged: the checksum": lambda path: flip_a_bit(data_file(path), -1),
    "rank0.bin is missing": lambda path: data_file(path).unlink(),
    "manifest.json is missing": lambda path: (path / "manifest.json").unlink(),
    "manifest.json is damaged: it is no whole": lambda path: os.truncate(path / "manifest.json", 500),
    "manifest.json is damaged: its checksum": lambda path: flip_a_bit(
        path / "manifest.json", (path / "manifest.json").read_text().index("0.999") + 4
    ),
    "manifest.json has format version 99": lambda path: (path / "manifest.json").write_text(
        json.dumps(json.loads((path / "manifest.json").read_text()) | {"format_version": 99})
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_nothing_is_loaded(message, tmp_path):
    save_checkpoint(tmp_path, *advance(*build("fp8+32"), 2))
    DAMAGE[message](tmp_path)
    model, optimizer = advance(*build("fp8+32", seed=1), 1)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_checkpoint(tmp_path, model, optimizer)
    assert_same([model.state_dict(), optimizer.state_dict()], before)


@pytest.mark.parametrize(
    ("change", "optimizer_class", "message"),
    [
        (
            lambda model: setattr(model, "up", nn.Linear(33, 131)),
            torch.optim.AdamW,
            r"'up.weight' has the shape \(130, 33\)",
        ),
        (lambda model: model.register_buffer("new", torch.ones(1)), torch.optim.AdamW, r"only the model has \['new'\]"),
        (lambda model: model.up.to("meta"), torch.optim.AdamW, "to_empty"),
        (lambda model: None, torch.optim.RMSprop, "its optimizer is Adam, not RMSprop"),
        (lambda model: None, lambda params: torch.optim.AdamW(list(params)[1:]), "groups the parameters differently"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_loaded(change, optimizer_class, message, tmp_path):
    save_checkpoint(tmp_path, *advance(*build("fp32"), 1))
    model = Net()
    change(model)
    before, optimizer = model.down.weight.clone(), optimizer_class(model.parameters())
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path, model, optimizer)
    assert_same(model.down.weight, before)
    assert not optimizer.state


def test_nothing_is_pickled_or_unpickled(tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    run = advance(*build("fp8+32"), 1)
    with pytest.raises(TypeError, match="Cannot save extra/thing, which is a Payload"):
        save_checkpoint(tmp_path, *run, {"thing": Payload()})
    save_checkpoint(tmp_path, *run)
    for name in (".metadata", "manifest.json"):
        (tmp_path / name).write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ValueError, match="manifest.json is damaged"):
        load_checkpoint(tmp_path, *run)
    save_checkpoint(tmp_path, *run, "fine")
    load_checkpoint(tmp_path, *run)  # Numba reads its own cache of kernels with pickle
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    assert load_checkpoint(tmp_path, *run) == "fine"
    monkeypatch.undo()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("failing_call", [0, 1])
def test_a_full_disk_spares_the_previous_checkpoint(failing_call, tmp_path, monkeypatch):
    run = advance(*build("fp32"), 1)
    save_checkpoint(tmp_path, *run, "old")
    calls = iter(range(9))

    def flush(file):
        if next(calls) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "flush", flush)
    with pytest.raises(OSError, match="No space left"):
        save_checkpoint(tmp_path, *run, "new")
    assert load_checkpoint(tmp_path, *run) == "old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills forked savers")
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    code = """
        import os, random, signal, sys, time, torch, lowbit
        torch.set_num_threads(1)
        model, seen = torch.nn.Linear(700, 700), set()

        def save(number):
            for param in model.parameters():
                param.data.fill_(number)
            lowbit.save_checkpoint(sys.argv[1], model, extra=number)

        save(0)
        start = time.perf_counter()
        save(0)
        duration = time.perf_counter() - start
        for attempt in range(40):
            if (child := os.fork()) == 0:
                for number in range(1, 1000):
                    save(1000 * attempt + number)
                os._exit(0)
            time.sleep(random.Random(attempt).uniform(0, 6 * duration + 0.02))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            number = lowbit.load_checkpoint(sys.argv[1], model)
            assert all((param == number).all() for param in model.parameters())
            seen.add(number)
        save(0)
        print(len(seen) > 1, len(os.listdir(sys.argv[1])))
    """
    assert run_python(code, tmp_path).split()[:2] == ["True", "2"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stock_optimizer_gets_state_with_its_parameters_strides_and_dtype(dtype, tmp_path):
    models = [nn.Conv2d(32, 32, 3).to(dtype=dtype, memory_format=torch.channels_last) for _ in range(2)]
    saved, resumed = (torch.optim.AdamW(model.parameters()) for model in models)
    save_checkpoint(tmp_path, models[0], train(saved, 2))
    load_checkpoint(tmp_path, models[1], resumed)
    assert resumed.state[models[1].weight]["exp_avg"].stride() == models[1].weight.stride()
    assert_same(resumed.state_dict()["state"], saved.state_dict()["state"])


def test_exact_weights_reach_frozen_parameters_and_models_loaded_alone(tmp_path):
    saved, frozen, (alone, _) = advance(*build("fp8+32"), 3), build("fp8+32", seed=1), build("fp8+32", seed=2)
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, frozen[0].requires_grad_(False), frozen[1])
    load_checkpoint(tmp_path, alone)
    assert_same([snapshot(*frozen), snapshot(alone, None)], [snapshot(*saved)] * 2)


def test_a_learning_rate_on_a_device_stays_there(second_device, tmp_path):
    model = nn.Linear(2, 2)
    lowbit.save_checkpoint(tmp_path / "run", model, lowbit.optim.AdamW8bit(model.parameters(), lr=torch.tensor(0.25)))
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), lr=torch.tensor(0.5, device=second_device))
    lowbit.load_checkpoint(tmp_path / "run", model, optimizer)
    lr = optimizer.param_groups[0]["lr"]
    assert (lr.device, lr.item()) == (second_device, 0.25)
