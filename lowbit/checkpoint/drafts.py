"""Writes files beside their place and then moves them there. A kill at any point leaves the old ones or the new ones.

A rename replaces only one file. So for a moment each name is a symbolic link through one other link, `current`, which
one rename then turns from the old files to the new.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lowbit.checkpoint import folder, leases
from lowbit.interrupts import deferring_interrupts

_PREFIX = ".lowbit-"


@contextmanager
def drafting(root: Path, is_outdated: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yields an empty folder whose files then replace those in `root`. Outdated ones go too, unless replaced."""
    for earlier in root.glob(f"{_PREFIX}*"):
        _delete_if_abandoned(earlier)
    home = root / f"{_PREFIX}{leases.signed(secrets.token_hex(8))}"
    try:
        with leases.lease(home):
            (draft := home / "draft").mkdir(parents=True)
            yield draft
            _commit(draft, root, is_outdated)
    finally:
        _settle(home)
        shutil.rmtree(home, ignore_errors=True)


def _commit(draft: Path, root: Path, is_outdated: Callable[[Path], bool]) -> None:
    """The largest files go first. The small ones, such as a config, describe them."""
    files = sorted((each for each in draft.rglob("*") if each.is_file()), key=lambda each: -each.stat().st_size)
    targets = [root / each.relative_to(draft) for each in files]
    for each, target in zip(files, targets):
        with each.open("r+b") as file:
            os.fsync(file.fileno())
        target.parent.mkdir(parents=True, exist_ok=True)
    places = {root, *(target.parent for target in targets)}
    outdated = [each for place in places for each in place.iterdir() if each not in targets and is_outdated(each)]
    with deferring_interrupts():
        if len(targets) + len(outdated) > 1 and not _switch(draft, root, [*targets, *outdated]):
            for each in (each for each in (*targets, *outdated) if each.name == "config.json"):
                each.unlink(missing_ok=True)  # without links, at least a mix of both does not load
            files.sort(key=lambda each: each.name == "config.json")
            targets = [root / each.relative_to(draft) for each in files]
        for each, target in zip(files, targets):
            each.replace(target)
        for each in outdated:
            each.unlink(missing_ok=True)
    for place in places:
        folder.flush_folder(place)


def _switch(draft: Path, root: Path, names: list[Path]) -> bool:
    """Make each name lead to the draft's file, all at once. False if the file system has no links."""
    home = draft.parent
    try:
        for name in (name for name in names if name.exists()):
            (kept := home / "old" / name.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            os.link(name.resolve(), kept)
        (home / "current").symlink_to("old")
    except OSError:
        return False
    for name in names:
        (home / "link").symlink_to(os.path.relpath(home / "current" / name.relative_to(root), name.parent))
        (home / "link").replace(name)
    (home / "link").symlink_to(draft.name)
    (home / "link").replace(home / "current")
    return True


def _settle(home: Path) -> None:
    """Replace each link into `home` with the file that it leads to."""
    if not (current := home / "current").is_symlink():
        return
    inside = {path.relative_to(home / side) for side in ("old", "draft") for path in (home / side).rglob("*")}
    for name in (home.parent / each for each in inside):
        if name.is_symlink() and home.name in Path(os.readlink(name)).parts:
            source = current / name.relative_to(home.parent)
            source.replace(name) if source.exists() else name.unlink()


def _delete_if_abandoned(home: Path) -> None:
    """A writer that was killed has left it, and its lease has ended with it."""
    with suppress(OSError):
        if leases.is_signed(home.name.removeprefix(_PREFIX)) and not home.is_symlink() and not leases.is_leased(home):
            _settle(home)
            shutil.rmtree(home)
