"""Savers, loaders and the user's own files at one path."""

import errno
import hashlib
import os
import shutil
import stat

import pytest
import torch
from helpers import ROOT, run_python
from torch import nn

from lowbit import load_checkpoint, save_checkpoint
from lowbit.checkpoint import folder, leases


def filled(number):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    for param in model.parameters():
        param.data.fill_(number)
    return model


def save(path, number):
    save_checkpoint(path, filled(number), extra=number)


def load(path):
    model = filled(-1)
    number = load_checkpoint(path, model)
    assert all((param == number).all() for param in model.parameters())
    return number


def interrupt(monkeypatch, name, action, call=0):
    """Run `action` just before one call of a function in `folder`, as another process might."""
    original, calls = getattr(folder, name), iter(range(1000))

    def wrapper(*args):
        if next(calls) == call:
            action()
        return original(*args)

    monkeypatch.setattr(folder, name, wrapper)


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(leases.FileLock, "acquire", refuse)


@pytest.mark.parametrize("moment", ["append", "flush", "check_sizes", "commit", "flush_folder"])
def test_a_save_during_a_save_fails_neither(moment, tmp_path, monkeypatch):
    save(tmp_path, 0)
    interrupt(monkeypatch, moment, lambda: save(tmp_path, 1))
    save(tmp_path, 2)
    assert load(tmp_path) == 2
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.usefixtures("no_locks")
@pytest.mark.parametrize("moment", ["append", "flush", "check_sizes", "commit", "flush_folder"])
def test_without_locks_the_overtaken_save_raises_and_the_other_stands(moment, tmp_path, monkeypatch):
    save(tmp_path, 0)
    interrupt(monkeypatch, moment, lambda: save(tmp_path, 1))
    with pytest.raises(FileNotFoundError):
        save(tmp_path, 2)
    assert load(tmp_path) == 1


@pytest.mark.parametrize(("moment", "call"), [("check_sizes", 0), ("verify", 0), ("verify", 2), ("read", 2)])
def test_a_save_during_a_load_fails_neither(moment, call, tmp_path, monkeypatch):
    save(tmp_path, 0)
    monkeypatch.setattr(folder, "_MOST_OPEN_FILES", 0)  # as on NFS, where an open file does not outlive its name
    interrupt(monkeypatch, moment, lambda: save(tmp_path, 1), call)
    assert [load(tmp_path), load(tmp_path)] == [0, 1]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.usefixtures("no_locks")
def test_without_locks_an_overtaken_load_finishes_or_changes_nothing(tmp_path, monkeypatch):
    save(tmp_path, 0)
    interrupt(monkeypatch, "read", lambda: save(tmp_path, 1), call=2)
    assert load(tmp_path) == 0
    model = filled(7)
    interrupt(monkeypatch, "check_sizes", lambda: save(tmp_path, 2))
    with pytest.raises(FileNotFoundError, match="load again"):
        load_checkpoint(tmp_path, model)
    assert all((param == 7).all() for param in model.parameters())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks savers and loaders")
def test_many_processes_save_and_load_at_once(tmp_path):
    code = """
        import os, sys, torch
        from checkpoint.test_sharing import load, save
        torch.set_num_threads(1)
        save(sys.argv[1], 0), load(sys.argv[1])
        children = []
        for process in range(5):
            if (child := os.fork()) == 0:
                for number in range(40):
                    save(sys.argv[1], 100 * process + number) if process < 3 else load(sys.argv[1])
                os._exit(0)
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 5
        assert load(sys.argv[1]) % 100 == 39
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize("text", ['{"my": "experiment"}', '{"format_version": 1}', "name: not JSON", ""])
def test_a_users_own_manifest_is_never_replaced(text, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(FileExistsError, match="not a lowbit checkpoint's.*another folder"):
        save(tmp_path, 0)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("manifest.json", text)]


@pytest.mark.parametrize("damaged", [b"", bytes(500)])
def test_a_damaged_manifest_does_not_stop_a_run_from_saving_and_is_kept(damaged, tmp_path):
    save(tmp_path, 0)
    (tmp_path / "manifest.json").write_bytes(damaged)
    save(tmp_path, 1)
    assert load(tmp_path) == 1
    assert [path.read_bytes() for path in tmp_path.glob("manifest.json.damaged*")] == [damaged]


def test_only_lowbits_own_files_are_deleted(tmp_path):
    save(tmp_path, 0)
    (own,) = tmp_path.glob("data-*")
    lookalike = tmp_path / f"data-{hashlib.md5(b'a data set').hexdigest()}"
    lookalike.mkdir()
    kept = [lookalike / "rank0.bin", lookalike / "manifest.json", own / "notes.txt", tmp_path / "rank0.bin"]
    for path in kept:
        path.write_text("mine")
    save(tmp_path, 1)
    assert [path.read_text() for path in kept] == ["mine"] * 4
    assert not (own / "rank0.bin").exists()


def test_a_checkpoint_of_the_first_release_is_replaced_whole(tmp_path):
    shutil.copytree(ROOT / "test/golden/v1/checkpoint", tmp_path, dirs_exist_ok=True)
    save(tmp_path, 1)
    assert load(tmp_path) == 1
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.skipif(os.name != "posix", reason="only POSIX syncs directories")
@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_directory_that_cannot_be_synced_fails_a_save_only_if_the_disk_did(code, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    save(tmp_path, 0)
    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            save(tmp_path, 1)
    else:
        save(tmp_path, 1)
    assert load(tmp_path) == (code != errno.EIO)


def test_an_interrupted_save_leaves_nothing_behind(tmp_path, monkeypatch):
    def press_control_c():
        raise KeyboardInterrupt

    save(tmp_path, 0)
    interrupt(monkeypatch, "append", press_control_c, call=2)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, 1)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8, device="cpu"), nn.Linear(8, 8, device="cpu"))
        assert load_checkpoint(tmp_path, model) == 0
    assert len(list(tmp_path.iterdir())) == 2
