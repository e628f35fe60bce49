"""Warnings that are given once in a process, since most would otherwise come at every step."""

import warnings

_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(message, stacklevel=1)


def forget_warnings() -> None:
    _given.clear()
