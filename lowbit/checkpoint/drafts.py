"""Writes files beside their place and then moves them there, so that a failure leaves the earlier ones whole."""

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
        for each, target in zip(files, targets):
            each.replace(target)
        for each in outdated:
            each.unlink(missing_ok=True)
    for place in places:
        folder.flush_folder(place)


def _delete_if_abandoned(home: Path) -> None:
    """A writer that was killed has left it, and its lease has ended with it."""
    with suppress(OSError):
        if leases.is_signed(home.name.removeprefix(_PREFIX)) and not home.is_symlink() and not leases.is_leased(home):
            shutil.rmtree(home)
