"""Lets any number of savers and loaders use one path at once, beside the user's own files.

Each saver fills a data folder of its own, so nobody waits. The danger is in deleting old folders. Whoever uses a
folder holds a lease on it: a locked file inside it, which the operating system unlocks when the process dies.
A folder is deleted only if it is lowbit's, nobody has a lease on it, and the manifest does not name it.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lowbit.checkpoint import manifest
from lowbit.checkpoint.manifest import MANIFEST

_LEASE = re.compile(r"lease-[0-9a-f]{16}")
_OWN_FILE = re.compile(rf"rank\d+\.bin|{_LEASE.pattern}")
_CANNOT_LOCK = (OSError, NotImplementedError)  # the folder is read-only, or its file system has no locks


@contextmanager
def saving(root: Path) -> Iterator[str]:
    """Yields the name of a new data folder that holds an empty draft of the manifest. Afterwards, tidies up."""
    root.mkdir(parents=True, exist_ok=True)
    replaced = _folders_to_replace(root)
    name = signed(secrets.token_hex(8))
    try:
        with lease(root / name):
            (root / name).mkdir(exist_ok=True)
            (root / name / MANIFEST).touch()
            yield name
    except BaseException:
        _delete_if_unused(root / name)
        raise
    for each in {*replaced, *_signed_folders(root)}:
        _delete_if_unused(root / each)


@contextmanager
def loading(root: Path) -> Iterator[bytes]:
    """Yields the manifest, and keeps savers from deleting the data that it names."""
    while True:
        data = manifest.read_bytes(root)
        folders = [root / name for name in _folders_in(data)]
        try:
            with ExitStack() as leases:
                for folder in filter(Path.is_dir, folders):
                    leases.enter_context(lease(folder))
                if manifest.read_bytes(root) == data:  # or a save got in before the lease
                    yield data
                    return
        finally:
            for folder in folders if (root / MANIFEST).exists() else ():
                if is_signed(folder.name):  # a save that finished meanwhile had to leave it
                    _delete_if_unused(folder)


def signed(stem: str) -> str:
    """A name that ends in a hash of its start, which shows that lowbit chose it."""
    return f"data-{stem}{hashlib.sha256(b'lowbit' + stem.encode(errors='replace')).hexdigest()[:16]}"


def is_signed(name: str) -> bool:
    return name == signed(name.removeprefix("data-")[:16])


def _signed_folders(root: Path) -> list[str]:
    return [path.name for path in root.glob("data-*") if is_signed(path.name)]


def _folders_in(data: bytes) -> set[str]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return {match[1] for match in map(manifest.DATA_FILE.fullmatch, json.loads(data)["contents"]["files"]) if match}
    return set()


def _folders_to_replace(root: Path) -> set[str]:
    """Those of the present checkpoint, which an older release did not sign. Raises if the manifest is not lowbit's."""
    path = root / MANIFEST
    if not path.exists():
        return set()
    data = path.read_bytes()
    if manifest.OPENING.match(data):
        return _folders_in(data)
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        if _signed_folders(root):  # most likely lowbit's own, and damaged. That must not stop a run from saving
            path.with_name(f"{MANIFEST}.damaged-{secrets.token_hex(4)}").write_bytes(data)
            return set()
    raise FileExistsError(f"{path} is not a lowbit checkpoint's, and saving would replace it. Save to another folder.")


@contextmanager
def lease(folder: Path) -> Iterator[None]:
    """Where no lease can be had, the checkpoint is still safe, but a save or load may be refused halfway."""
    path = folder / f"lease-{secrets.token_hex(8)}"
    lock = FileLock(path)
    try:
        with suppress(*_CANNOT_LOCK):
            # Until it is locked, the file looks like a dead process's, and another saver may delete it.
            while not (lock.is_locked and path.exists()):
                lock.release()
                with suppress(FileNotFoundError):
                    folder.mkdir(exist_ok=True)
                    lock.acquire()
                folder.parent.stat()  # gives up if the whole checkpoint is gone
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


def is_leased(folder: Path) -> bool:
    for path in folder.iterdir():
        if _LEASE.fullmatch(path.name):
            try:
                with FileLock(path, timeout=0):
                    path.unlink()
            except Timeout:
                return True
            except _CANNOT_LOCK:
                continue
    return False


def _is_current(folder: Path) -> bool:
    path = folder.parent / MANIFEST
    return path.exists() and f'"{folder.name}/'.encode() in path.read_bytes()


def _delete_if_unused(folder: Path) -> None:
    with suppress(OSError):  # someone else is deleting it too. What stays behind goes with the next save
        if folder.is_symlink() or _is_current(folder) or is_leased(folder):
            return
        files = [path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)]
        # A saver commits by moving its draft. So once the draft is gone, the folder either is the checkpoint
        # already or never will be, even on a file system whose locks do not reach other machines.
        (folder / MANIFEST).unlink(missing_ok=True)
        if not _is_current(folder) and not is_leased(folder):
            for path in files:
                path.unlink(missing_ok=True)
            folder.rmdir()
